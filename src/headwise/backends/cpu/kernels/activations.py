"""The feed-forward's activations on vectors, each to about an ulp of float32."""

import math

import numpy as np
from numpy.polynomial import Polynomial

from ..blocks.abi import GELU, GELU_TANH, RELU, SILU
from ..jit.elementary import exp
from ..jit.pointers import Rows, full
from ..jit.routines import inlined, separate
from ..jit.simd import Vec, absolute, fma, maximum, where

_TAIL_END = 6.0  # the normal distribution has 1e-9 beyond it
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)  # 1 + tanh(u) is 2 * sigmoid(2 * u)


def _fit_log_tail() -> list[float]:
    """log P(X > t) for a standard normal X, weighted by the error that GELU gets from it."""
    t = np.linspace(0, _TAIL_END, 1201)
    tail = np.array([math.erfc(x / math.sqrt(2)) / 2 for x in t])
    return np.real(Polynomial.fit(t, np.log(tail), 8, w=tail + 1e-7).convert().coef).tolist()


_C0, _C1, _C2, _C3, _C4, _C5, _C6, _C7, _C8 = _fit_log_tail()


@inlined
def _gelu(x: Vec) -> Vec:
    """x * P(X < x), which is relu(x) - |x| * P(X > |x|)."""
    t = absolute(x)
    log_tail = fma(fma(fma(fma(t, _C8, _C7), t, _C6), t, _C5), t, _C4)
    log_tail = fma(fma(fma(fma(log_tail, t, _C3), t, _C2), t, _C1), t, _C0)
    return maximum(0, x) - where(t < _TAIL_END, t * exp(log_tail), 0)


@inlined
def _sigmoid(x: Vec) -> Vec:
    small = exp(0 - absolute(x))
    return where(x < 0, small, 1) / (1 + small)


@separate
def activate(x: Rows, n: int, activation: int) -> None:
    """Apply one that is not IDENTITY to `n` vectors, in place."""
    if activation == RELU:
        for i in range(n):
            x[i] = maximum(0, x[i])
    elif activation == GELU:
        for i in range(n):
            x[i] = _gelu(x[i])
    else:  # the others are x * sigmoid(linear * x + cubic * x**3)
        slope = 1.0 if activation == SILU else _TANH_SLOPE if activation == GELU_TANH else 1.702
        linear, cubic = (
            full(x, slope),
            full(x, 0.044715 * slope if activation == GELU_TANH else 0.0),
        )
        for i in range(n):
            x[i] = x[i] * _sigmoid(x[i] * fma(cubic * x[i], x[i], linear))
