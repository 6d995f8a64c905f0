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


class ScoreTerms(NamedTuple):
    """The backward pass at each score, (..., heads, n_q, n_k)."""

    weights: np.ndarray
    kept: np.ndarray | float  # what dropout multiplies the weights by
    d_logits: np.ndarray
    slope: np.ndarray | float  # of a logit, by the product of its query and key


def gradients(problem: Problem, lse: np.ndarray, d_out: np.ndarray, delta: np.ndarray) -> Gradients:
    """What this block of scores adds to each, for float64 NumPy inputs.

    `lse` and `delta` are those of whole rows.
    """
    terms = score_terms(problem, lse, d_out, delta)
    return contract(problem, d_out, terms.weights * terms.kept, terms.d_logits, terms.slope)


def score_terms(
    problem: Problem, lse: np.ndarray, d_out: np.ndarray, delta: np.ndarray
) -> ScoreTerms:
    sizes, options, steps = problem.sizes, problem.options, reference.attention(problem)
    weights = np.where(steps.masked == -np.inf, 0, np.exp(steps.masked - lse[..., None]))
    kept: np.ndarray | float = 1.0
    if rate := options.dropout:
        pattern = dropout.kept(options.seed, rate, sizes.scores, problem.origin)
        kept = dropout.keep_scale(rate) * pattern
    d_weights = kept * (d_out @ problem.v.repeat(sizes.group, -3).swapaxes(-1, -2))
    slope = options.scale
    if options.softcap:
        slope = slope * (1 - np.tanh(steps.scaled / options.softcap) ** 2)
    return ScoreTerms(weights, kept, weights * (d_weights - delta[..., None]), slope)


def contract(
    problem: Problem,
    d_out: np.ndarray,
    weights: np.ndarray,
    d_logits: np.ndarray,
    slope: np.ndarray | float,
) -> Gradients:
    """From the scores to the inputs. `weights` are those after dropout."""
    sizes, d_scores = problem.sizes, d_logits * slope

    def sum_groups(x: np.ndarray) -> np.ndarray:
        return x.reshape(*x.shape[:-3], sizes.kv_heads, sizes.group, *x.shape[-2:]).sum(-3)

    return Gradients(
        dq=d_scores @ problem.k.repeat(sizes.group, -3),
        dk=sum_groups(d_scores.swapaxes(-1, -2) @ problem.q),
        dv=sum_groups(weights.swapaxes(-1, -2) @ d_out),
        d_bias=d_logits,
    )
