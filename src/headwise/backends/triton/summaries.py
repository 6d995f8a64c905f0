"""Weights and their statistics. A kernel writes the logits of some rows; torch does the rest."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from headwise.core import spans
from headwise.core.arrays import Space
from headwise.core.problem import Problem
from headwise.core.summary import Request, Summary

from . import checks, device, first_use, operands, tiles
from .operands import Call, Place, find_program, load_vectors, locate
from .scores import HIDDEN, score, visible
from .sums import pair_products

BLOCK_ELEMENTS = 2**24  # how many weights `summarize` holds at once, unless one row has more


@torch.no_grad()
def weights(problem: Problem, rows: Tensor) -> Tensor:
    return _softmax_in_place(_logits(problem, rows), problem.options.sinks)


@torch.no_grad()
def summarize(problem: Problem, request: Request) -> Summary:
    device.admit(problem)
    sizes, space = problem.sizes, Space(problem.q.device)
    rows, top_k, grid, targets = request
    batch_heads, n_k = sizes.rows[:-1], sizes.n_k

    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return problem.q.new_zeros((*batch_heads, *shape), dtype=dtype)

    entropy, distance, received = zeros(len(rows)), zeros(len(rows)), zeros(n_k)
    top_keys, top_weights = zeros(len(rows), top_k, dtype=torch.int64) - 1, zeros(len(rows), top_k)
    at_targets = zeros(len(rows), 0 if targets is None else targets.shape[-1])
    grid_sum, grid_max = zeros(*grid or (0, 0)), zeros(*grid or (0, 0))
    positions = spans.Frame(sizes.scores, problem.options.offset, space).positions()[..., rows, :]

    row_elements = math.prod(batch_heads) * n_k
    step = max(1, BLOCK_ELEMENTS // max(1, row_elements))
    for first in range(0, len(rows) if row_elements else 0, step):
        block = slice(first, first + step)
        logits = _logits(problem, rows[block])
        if top_k:
            top_keys[..., block, :n_k] = _largest(logits, min(top_k, n_k))
        dense = _softmax_in_place(logits, problem.options.sinks)
        entropy[..., block] = torch.special.entr(dense).sum(-1)
        distances = (positions[..., block, :] - space.arange(n_k)).abs()
        distance[..., block] = (dense * distances).sum(-1)
        received += dense.sum(-2)
        if top_k:
            top_weights[..., block, :] = _weights_at(dense, top_keys[..., block, :])
        if targets is not None:
            wanted = targets.expand(at_targets.shape)[..., block, :]
            at_targets[..., block, :] = _weights_at(dense, wanted)
        if grid:
            _pool(dense, rows[block] * grid[0] // sizes.n_q, grid_sum, grid_max)

    keys, largest = (top_keys, top_weights) if top_k else (None, None)
    sums, maxima = (grid_sum, grid_max) if grid else (None, None)
    picked = None if targets is None else at_targets
    return Summary(entropy, distance, received, keys, largest, picked, sums, maxima)


def _logits(problem: Problem, rows: Tensor) -> Tensor:
    """(..., heads, len(rows), n_k), with -inf where a key is hidden."""
    chip, sizes, call = device.admit(problem), problem.sizes, operands.describe(problem)
    logits = problem.q.new_empty((*sizes.rows[:-1], len(rows), sizes.n_k), dtype=torch.float32)

    def run(size: tiles.Tiles) -> None:
        row_tiles, key_tiles = math.ceil(len(rows) / size.queries), math.ceil(sizes.n_k / size.keys)
        programs = math.prod(sizes.rows[:-1]) * row_tiles * key_tiles
        arguments = call, rows.contiguous(), logits, len(rows), row_tiles, key_tiles
        device.launch(_write_logits, programs, *arguments, **size.settings)

    with first_use.checked(problem.q, lambda: checks.logits(problem, rows, logits)):
        tiles.fit(run, tiles.choose("scores", problem, chip))
    return logits


def _softmax_in_place(logits: Tensor, sinks: Tensor | None) -> Tensor:
    if logits.numel() == 0:
        return logits
    sink = logits.new_full((), -math.inf) if sinks is None else sinks.float()
    row_max = torch.maximum(logits.amax(-1, keepdim=True), sink)
    row_max.masked_fill_(row_max == -math.inf, 0)
    total = logits.sub_(row_max).exp_().sum(-1, keepdim=True) + (sink - row_max).exp()
    return logits.div_(total.masked_fill_(total == 0, 1))


def _largest(logits: Tensor, count: int) -> Tensor:
    """The keys of each row's largest logits; -1 once the visible ones run out."""
    # torch.topk breaks ties as it likes, so it gets integers that hold the logit and then the key.
    bits = (logits + 0.0).view(torch.int32)  # adding 0 turns -0 into 0
    ranks = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long().mul_(2**32)
    keys = ranks.sub_(torch.arange(logits.shape[-1], device=logits.device)).topk(count).indices
    return keys.masked_fill_(logits.gather(-1, keys) == -math.inf, -1)


def _weights_at(dense: Tensor, keys: Tensor) -> Tensor:
    return dense.gather(-1, keys.clamp(min=0)).masked_fill_(keys < 0, 0)


def _pool(dense: Tensor, cell_rows: Tensor, grid_sum: Tensor, grid_max: Tensor) -> None:
    """Add a block of rows to the grids."""
    n_k, columns = dense.shape[-1], grid_sum.shape[-1]
    bounds = (torch.arange(columns + 1, device=dense.device) * n_k + columns - 1) // columns
    keys = bounds[:-1, None] + torch.arange(math.ceil(n_k / columns), device=dense.device)
    cells = dense[..., keys.clamp(max=n_k - 1)].masked_fill_(keys >= bounds[1:, None], 0)
    # On a GPU index_put_ adds in a fixed order, which index_add_ does not.
    grid_sum.movedim(-2, 0).index_put_((cell_rows,), cells.sum(-1).movedim(-2, 0), accumulate=True)
    largest = cells.amax(-1)
    grid_max.scatter_reduce_(-2, cell_rows[:, None].expand_as(largest), largest, "amax")


@triton.jit(do_not_specialize=["n_rows", "row_tiles", "key_tiles"])
def _write_logits(
    call: Call,
    rows: tl.tensor,
    out: tl.tensor,
    n_rows: tl.tensor,
    row_tiles: tl.tensor,
    key_tiles: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    batch_head, row_tile, key_tile = find_program(key_tiles, row_tiles)
    entry, head = batch_head // call.heads, batch_head % call.heads
    slots = row_tile * QUERIES + tl.arange(0, QUERIES)[:, None]
    queries = tl.load(rows + slots, slots < n_rows, 0).to(tl.int32)
    keys = key_tile * KEYS + tl.arange(0, KEYS)
    at = Place(entry, head, queries, keys[None, :], key_tile * KEYS)
    q = load_vectors(call.q, locate(call.q, call, entry, head), queries, call.n_q)
    k_start = locate(call.k, call, entry, head // call.group)
    k = load_vectors(call.k, k_start, keys[:, None], call.n_k)
    logits, _slope = score(call, at, pair_products(q, k))
    cells = (batch_head.to(tl.int64) * n_rows + slots) * call.n_k + at.keys
    inside = (slots < n_rows) & (at.keys < call.n_k)
    tl.store(out + cells, tl.where(visible(call, at), logits, HIDDEN), inside)
