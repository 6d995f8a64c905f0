"""Multi-head attention as the paper states it, in float64, with the dense n x n matrix.

    Attention(Q, K, V) = softmax(Q Kᵀ / sqrt(d_k)) V

Every kernel is tested against this file. It runs on NumPy arrays and, with autograd, on tensors.
In the shapes, h is the number of heads, and batch axes in front are left out.
"""

from typing import Any, NamedTuple

import numpy as np

from headwise.core import dropout, spans
from headwise.core.arrays import Array, cast, library, like
from headwise.core.problem import Problem


class Steps(NamedTuple):
    scores: Array  # (h, n_q, n_k)  every query times every key
    scaled: Array  # (h, n_q, n_k)
    masked: Array  # (h, n_q, n_k)  after score_mod, softcap, bias and ALiBi; -inf where hidden
    weights: Array  # (h, n_q, n_k)  the softmax along n_k, after dropout
    out: Array  # (h, n_q, d_v)
    lse: Array  # (h, n_q)  logsumexp: the log of the softmax's denominator


@np.errstate(all="ignore")  # a NaN in the input belongs in the output, not in a warning
def attention(problem: Problem, dtype: Any = None) -> Steps:
    """Every step of one call. A `dtype` gives the plain computation in that dtype instead."""
    xp, sizes, options = library(problem.q), problem.sizes, problem.options
    dtype = dtype or xp.float64

    def take(x: Array) -> Array:
        return cast(like(x, problem.q), dtype)

    # Grouped-query attention (GQA): query head i reads KV head i // group.
    kv_head = like(np.arange(sizes.heads) // sizes.group, problem.q)
    Q = take(problem.q)  # (h, n_q, d_k)
    K = take(problem.k)[..., kv_head, :, :]  # (h, n_k, d_k)
    V = take(problem.v)[..., kv_head, :, :]  # (h, n_k, d_v)

    # Padding may hold NaN, and 0 * NaN is NaN. So what takes no part is zeroed first.
    visible = _visible(problem)  # (h, n_q, n_k)
    Q, K = xp.where(visible.any(-1)[..., None], Q, 0), xp.where(visible.any(-2)[..., None], K, 0)

    scores = Q @ K.swapaxes(-1, -2)  # (h, n_q, n_k)
    scaled = logits = scores * options.scale  # (h, n_q, n_k)
    if options.score_mod is not None:
        from headwise.core.expression.evaluator import modified_scores

        logits = modified_scores(options.score_mod, logits, visible)
        visible = visible & (logits != -np.inf)
    if options.softcap:
        logits = options.softcap * xp.tanh(logits / options.softcap)
    if options.bias is not None:
        logits = logits + take(options.bias)
    if options.alibi is not None:
        logits = logits - take(options.alibi) * take(distances(problem))
    masked = xp.where(visible, logits, -np.inf)  # (h, n_q, n_k)

    sinks = take(np.full((1, 1), -np.inf) if options.sinks is None else options.sinks)  # (h, 1, 1)
    weights, lse = softmax(masked, sinks)  # (h, n_q, n_k), (h, n_q)
    if options.dropout:
        kept = dropout.kept(options.seed, options.dropout, sizes.scores, problem.origin)
        weights = weights * take(kept) * dropout.keep_scale(options.dropout)

    out = weights @ xp.where(xp.isfinite(V), V, 0)  # (h, n_q, d_v)
    out = xp.where(visible.any(-1)[..., None], out + _non_finite_part(V, masked), 0)
    return Steps(scores, scaled, masked, weights, out, lse)


def softmax(logits: Array, sinks: Array) -> tuple[Array, Array]:
    """Softmax along the keys. A sink is one more logit in the sum, which has no value."""
    xp = library(logits)
    sinks = xp.broadcast_to(sinks, (*logits.shape[:-1], 1))  # (h, n_q, 1)
    logits = xp.concatenate([logits, sinks], -1)  # (h, n_q, n_k + 1)
    row_max = xp.amax(logits, -1)[..., None]  # (h, n_q, 1)  subtracted, so that exp cannot overflow
    empty = row_max == -np.inf  # (h, n_q, 1)  a query that sees nothing gets weights of 0
    row_max = xp.where(empty, 0, row_max if xp is np else row_max.detach())
    exps = xp.exp(logits - row_max)  # (h, n_q, n_k + 1)
    row_sum = xp.where(empty, 1, exps.sum(-1)[..., None])  # (h, n_q, 1)
    lse = xp.where(empty, -np.inf, row_max + xp.log(row_sum))  # (h, n_q, 1)
    return (exps / row_sum)[..., :-1], lse[..., 0]


def distances(problem: Problem) -> np.ndarray:
    """abs(position - key): (n_q, n_k)."""
    positions = np.arange(problem.sizes.n_q)[:, None] + problem.options.offset
    return abs(positions - np.arange(problem.sizes.n_k))


def _non_finite_part(V: Array, logits: Array) -> Array:
    """What the infinities and NaNs in V add to each query that sees them: (h, n_q, d_v)."""
    xp = library(V)
    sees = cast(logits != -np.inf, V.dtype)  # (h, n_q, n_k)
    part = 0
    for infinity in np.inf, -np.inf:  # a NaN counts as both, whose sum is NaN
        count = sees @ cast((infinity == V) | xp.isnan(V), V.dtype)  # (h, n_q, d_v)
        part = part + xp.where(count > 0, infinity, count)
    return part


def _visible(problem: Problem) -> Array:
    visible = like(spans.visible(problem.terms, np.arange(problem.sizes.n_k)), problem.q)
    if (bias := problem.options.bias) is not None:
        visible = visible & (like(bias, problem.q) != -np.inf)
    return library(visible).broadcast_to(visible, problem.sizes.scores)
