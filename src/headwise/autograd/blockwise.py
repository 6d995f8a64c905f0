"""Attention for one block of queries in torch operations, which autograd can differentiate at will.

A block holds whole rows of the scores, so its softmax needs nothing from another block.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
    sizes, options = block.sizes, block.options

    def take(x: Array) -> Tensor:
        return like(x, q).to(q.dtype)

    def grouped(x: Tensor) -> Tensor:
        """(..., heads, n_q, d) -> (..., kv_heads, group * n_q, d)."""
        x = x.expand(*sizes.rows, x.shape[-1])
        return x.reshape(*sizes.lead, sizes.kv_heads, sizes.group * sizes.n_q, x.shape[-1])

    def without_unseen(x: Tensor) -> Tensor:
        """Padding may hold NaN, and 0 * NaN is NaN."""
        if x.isfinite().all():
            return x
        return torch.where(grouped(visible).any(-2)[..., None], x, 0)

    keys = np.arange(sizes.n_k)
    on_host = not block.terms or isinstance(block.terms[0].start, np.ndarray)
    visible = like(spans.visible(block.terms, keys if on_host else like(keys, q)), q)
    if bias is not None:
        bias = spans.fit_rank(bias, sizes.scores)
        visible = visible & (bias != -math.inf)
    q = torch.where(visible.any(-1)[..., None], q * options.scale, 0)
    scores = (grouped(q) @ without_unseen(k).mT).reshape(sizes.scores)
    if options.score_mod is not None:
        scores = modified_scores(options.score_mod._replace(captured=captured), scores, visible)
        visible = visible & (scores != -math.inf)
        scores = torch.where(visible, scores, 0)
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if bias is not None:
        scores = scores + bias
    if options.alibi is not None:
        positions = like(np.arange(sizes.n_q)[:, None], q) + like(options.offset, q)
        scores = scores - take(options.alibi) * take(abs(positions - like(keys, q)))
    scores = torch.where(visible, scores, -math.inf)

    sink = q.new_full((1, 1), -math.inf) if sinks is None else sinks[..., None, None]
    row_max = sink = spans.fit_rank(sink, sizes.scores).expand(*sizes.rows, 1)
    if sizes.n_k:
        row_max = torch.maximum(scores.detach().amax(-1, keepdim=True), sink)
    empty = row_max == -math.inf
    row_max = torch.where(empty, 0, row_max.detach())
    exps = torch.exp(scores - row_max)
    row_sum = torch.where(empty, 1, exps.sum(-1, keepdim=True) + torch.exp(sink - row_max))
    if options.dropout:
        kept = dropout.kept(options.seed, options.dropout, sizes.scores, block.origin)
        exps = exps * (take(kept) * dropout.keep_scale(options.dropout))
    out = (grouped(exps) @ without_unseen(v)).reshape(sizes.out) / row_sum
    lse = torch.where(empty, -math.inf, row_max + row_sum.log())
    return torch.where(visible.any(-1)[..., None], out, 0), lse[..., 0]
