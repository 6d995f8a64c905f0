"""Attention for one block of queries in torch operations, which autograd can differentiate at will.

A block holds whole rows of the scores, so its softmax needs nothing from another block.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from headwise import dense
from headwise.core import dropout, spans
from headwise.core.arrays import Array, like, to_numpy
from headwise.core.expression.evaluator import modified_scores
from headwise.core.problem import Problem

_BLOCK_SCORES = 2**19
_GPU_BLOCK_SCORES = 2**24
_MIN_ROWS = 32  # each block makes gradients as large as k and v, which fewer rows would not repay


def blocks(problem: Problem) -> Iterator[tuple[slice, slice]]:
    """The queries of each block, and the keys that their spans reach."""
    sizes = problem.sizes
    budget = _BLOCK_SCORES if problem.q.is_cpu else _GPU_BLOCK_SCORES
    per_row = math.prod(sizes.lead) * sizes.heads * sizes.n_k
    step = max(_MIN_ROWS, budget // max(per_row, 1))
    bounds = [np.broadcast_arrays(to_numpy(t.start), to_numpy(t.stop)) for t in problem.terms]
    for first in range(0, 0 if 0 in sizes.rows else sizes.n_q, step):
        queries = slice(first, first + step)
        low, high = (sizes.n_k, 0) if bounds else (0, sizes.n_k)
        for start, stop in bounds:
            rows = (..., queries if start.shape[-2] > 1 else slice(None), 0)
            seeing = start[rows] < stop[rows]
            low = int(start[rows].min(initial=low, where=seeing))
            high = int(stop[rows].max(initial=high, where=seeing))
        yield queries, slice(low, high) if low < high else slice(0, 1)


def attention(
    block: Problem, q: Tensor, k: Tensor, v: Tensor, bias: Any, sinks: Any, *captured: Any
) -> tuple[Tensor, Tensor]:
    """(out, lse). The tensors, in the accumulation dtype, stand for those of `block`."""
    result = written_out(block, q, k, v, bias, sinks, *captured)
    return result.out, result.lse()


def written_out(
    block: Problem, q: Tensor, k: Tensor, v: Tensor, bias: Any, sinks: Any, *captured: Any
) -> dense.Result:
    sizes, options = block.sizes, block.options

    def take(x: Array) -> Tensor:
        return like(x, q).to(q.dtype)

    def score_mod(scores: Tensor, visible: Tensor | None) -> Tensor:
        return modified_scores(options.score_mod._replace(captured=captured), scores, visible)

    def drop(weights: Tensor) -> Tensor:
        kept = dropout.kept(options.seed, options.dropout, sizes.scores, block.origin)
        return weights * (take(kept) * dropout.keep_scale(options.dropout))

    keys = np.arange(sizes.n_k)
    on_host = not block.terms or isinstance(block.terms[0].start, np.ndarray)
    bias = None if bias is None else spans.fit_rank(bias, sizes.scores)
    if options.alibi is not None:
        positions = like(np.arange(sizes.n_q)[:, None], q) + like(options.offset, q)
        penalty = take(options.alibi) * take(abs(positions - like(keys, q)))
        bias = -penalty if bias is None else bias - penalty
    return dense.attention(
        q.expand(*sizes.rows, sizes.d_k),
        k if k.ndim > 2 else k[None],
        v if v.ndim > 2 else v[None],
        options.scale,
        visible=like(spans.visible(block.terms, keys if on_host else like(keys, q)), q),
        score_mod=None if options.score_mod is None else score_mod,
        softcap=options.softcap,
        bias=bias,
        sinks=None if sinks is None else spans.fit_rank(sinks[..., None, None], sizes.scores),
        dropout=drop if options.dropout else None,
        is_finite=all(bool(x.sum().isfinite()) for x in (q, k, v)),
    )
