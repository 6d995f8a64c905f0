"""What both backends need to check a kernel on its first use: the right gradients, and the error.

The gradients are written out, because a check may run where autograd cannot: without torch, or
inside a custom op.
"""

from typing import NamedTuple

import numpy as np

from headwise import reference
from headwise.core import dropout
from headwise.core.errors import Unsupported
from headwise.core.problem import Problem


class WrongKernel(Unsupported):
    """A kernel disagreed with the reference on its first use."""

    def __init__(self, kernel: str, finding: str) -> None:
        super().__init__(kernel, finding)

    def __str__(self) -> str:
        return (
            "the {} is wrong on this machine, so it is not used: {}. Please report this, with the "
            "output of `headwise doctor`".format(*self.args)
        )


class Gradients(NamedTuple):
    dq: np.ndarray
    dk: np.ndarray
    dv: np.ndarray
    d_bias: np.ndarray  # of the scores' shape


def gradients(
    problem: Problem, lse: np.ndarray, d_out: np.ndarray, delta: np.ndarray, bound: bool = False
) -> Gradients:
    """The part of the gradients that this block of scores gives, in float64, for NumPy inputs.

    `lse` and `delta` are those of whole rows. With `bound`, every term counts by its magnitude,
    which is what rounding errors are proportional to.
    """
    sizes, options, steps = problem.sizes, problem.options, reference.attention(problem)
    q, k, v, d_out = (x.astype(np.float64) for x in (problem.q, problem.k, problem.v, d_out))
    if bound:
        q, k, v, d_out, delta = abs(q), abs(k), abs(v), abs(d_out), -abs(delta)
    k, v = (x.repeat(sizes.group, -3) for x in (k, v))

    weights = np.where(steps.masked == -np.inf, 0, np.exp(steps.masked - lse[..., None]))
    kept = np.float64(1)
    if rate := options.dropout:
        pattern = dropout.kept(options.seed, rate, sizes.scores, problem.origin)
        kept = dropout.keep_scale(rate) * pattern
    d_bias = weights * (kept * (d_out @ v.swapaxes(-1, -2)) - delta[..., None])
    d_scores = d_bias * options.scale
    if bound:
        d_scores = abs(d_scores)
    elif options.softcap:
        d_scores *= 1 - np.tanh(steps.scaled / options.softcap) ** 2

    def sum_groups(x: np.ndarray) -> np.ndarray:
        return x.reshape(*x.shape[:-3], sizes.kv_heads, sizes.group, *x.shape[-2:]).sum(-3)

    dk, dv = d_scores.swapaxes(-1, -2) @ q, (weights * kept).swapaxes(-1, -2) @ d_out
    return Gradients(d_scores @ k, sum_groups(dk), sum_groups(dv), d_bias)
