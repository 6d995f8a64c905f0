"""The cases of the linear and rowwise kernels, for the table in ../checks.py.

They make their plans afresh, so that no cached plan holds a kernel that then fails.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from headwise.backends.cpu.blocks.steps import Product, linear_step, rowwise_step
from headwise.backends.cpu.operands import Buffer, address
from headwise.backends.cpu.plan import Plan, Step
from headwise.core.blocks import Linear, Norm

Comparison = tuple[str, np.ndarray, np.ndarray, str]


def _times_sigmoid(x: np.ndarray, logit: np.ndarray) -> np.ndarray:
    return x * (1 + np.tanh(logit / 2)) / 2


ACTIVATIONS: dict[Any, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda x: x.clip(0),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: _times_sigmoid(x, math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "silu": lambda x: _times_sigmoid(x, x),
    "quick_gelu": lambda x: _times_sigmoid(x, 1.702 * x),
}


def linear(dtype: str) -> Iterator[Comparison]:
    """Each micro-kernel, on weights of both layouts and widths, with each activation."""
    rng = np.random.default_rng(0)
    shapes = [(n, order, w) for n in (5, 11, 70) for order in "CF" for w in (dtype, "float16")]
    for index, (tokens, order, stored) in enumerate(shapes):
        name = list(ACTIVATIONS)[index % len(ACTIVATIONS)]
        x, residual = (rng.standard_normal((1, tokens, n)).astype(dtype) for n in (48, 112))
        weight = (rng.standard_normal((112, 48)) / 4).astype(stored)
        weight = np.asfortranarray(weight) if order == "F" else weight
        bias, out = rng.standard_normal(112).astype(stored), np.empty_like(residual)
        given = x, weight, bias, residual, out
        x_, weight_, bias_, residual_, out_ = _buffers(given)
        _run(linear_step(x_, [Product(Linear(weight_, bias_), out_, name, residual_)], None), given)
        wanted = ACTIVATIONS[name](x.astype(np.float64) @ weight.T + bias) + residual
        yield f"product with {name}", out, wanted, dtype


def rowwise(dtype: str) -> Iterator[Comparison]:
    rng = np.random.default_rng(0)
    x, residual = rng.standard_normal((2, 2, 3, 5, 44)).astype(dtype)
    weight, bias = rng.standard_normal((2, 44)).astype(dtype)
    cos, sin = rng.uniform(-1, 1, (2, 1, 5, 36)).astype(dtype)
    kind: Any
    for kind, stored in ("layer", dtype), ("rms", dtype), ("rms", "float16"):
        out = np.empty(x.shape, stored)
        given = x, out, weight, bias, cos, sin, residual
        x_, out_, weight_, bias_, cos_, sin_, residual_ = _buffers(given)
        norm = Norm(kind, weight_, bias_, 0.1, 1.0)
        _run(rowwise_step(x_, out_, None, norm, rope=(cos_, sin_), residual=residual_), given)
        y = x.astype(np.float64)
        y = y - y.mean(-1, keepdims=True) if kind == "layer" else y
        y = y / np.sqrt((y * y).mean(-1, keepdims=True) + 0.1) * (1 + weight) + bias
        y[..., :36] = y[..., :36] * cos + np.concatenate([-y[..., 18:36], y[..., :18]], -1) * sin
        yield f"{kind} norm with RoPE", out, y + residual, stored


def _buffers(arrays: tuple[np.ndarray, ...]) -> list[Buffer]:
    return [Buffer.like(x, slot) for slot, x in enumerate(arrays, 1)]


def _run(step: Step, arrays: tuple[np.ndarray, ...]) -> None:
    Plan([step]).run(*map(address, arrays))
