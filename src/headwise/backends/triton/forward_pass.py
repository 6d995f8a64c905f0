"""The output: an online softmax over tiles of keys.

With few queries, as in decoding, one tile holds a whole GQA group, so that each key is
read once. With few tiles, split-K spreads the keys over programs and a second kernel combines them.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from headwise.core import arrays
from headwise.core.options import Options
from headwise.core.problem import Problem, build

from . import checks, device, first_use, operands, runs, tiles
from .operands import (
    Call,
    Place,
    Vectors,
    View,
    find_program,
    load_vectors,
    locate,
    read,
    row_index,
    store_vectors,
)
from .runs import count_runs, count_tiles, key_run, nth_tile, planned_run, share_of
from .scores import HIDDEN, LOG2_E, any_along, kept, safe_max, score, visible
from .sums import add, add_product, pair_products, scaled, start_sum

FEW_QUERIES = 16
MAX_SPLITS = tl.constexpr(64)
MIN_TILES_PER_SPLIT = 4


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options) -> torch.Tensor:
    return forward(build(q, k, v, options, arrays.Space(q.device)))[0]


def forward(
    problem: Problem, *, wide: bool = False, with_stats: bool = True
) -> tuple[torch.Tensor, Any]:
    chip, q, sizes = device.admit(problem), problem.q, problem.sizes
    out = arrays.empty_heads(q, sizes.out, torch.float32 if wide else q.dtype)
    stats = q.new_empty((*sizes.rows, 2), dtype=torch.float32)  # cheaper than a second variant
    call, out_view = operands.describe(problem), operands.vectors(out, problem)
    decoding = sizes.n_q <= FEW_QUERIES
    pack = sizes.group if decoding else 1
    rows = sizes.n_q * pack

    def run(size: tiles.Tiles) -> None:
        plan = None if decoding else runs.make_plan(problem, call, size, by_keys=False)
        n_tiles = math.ceil(rows / size.queries)
        programs = math.prod(sizes.rows[:-1]) // pack * n_tiles
        splits = _count_splits(programs, sizes.n_k // size.keys, chip)
        target, target_stats = out_view, stats
        if splits > 1:
            parts = stats.new_empty((*sizes.rows[:-1], sizes.n_q * splits, sizes.d_v))
            target = operands.vectors(parts, problem)
            target_stats = stats.new_empty((*sizes.rows, splits, 2))
        device.launch(
            _attend,
            programs * splits,
            *(call, plan, target, target_stats, n_tiles, splits),
            PACKED=pack > 1,
            SPLIT=splits > 1,
            **size.settings,
        )
        if splits > 1:
            merged = call, target, target_stats, out_view, stats, splits
            device.launch(_combine_splits, math.prod(sizes.rows), *merged, num_warps=8)

    if stats.numel():
        size = tiles.choose("forward", problem, chip)
        if decoding:
            size = tiles.for_decoding(size, rows)
        with first_use.checked(q, lambda: checks.forward(problem, out, stats)):
            tiles.fit(run, size)
    return out, stats if with_stats else None


def _count_splits(programs: int, key_tiles: int, chip: device.Chip) -> int:
    """Enough to give each multiprocessor two programs, while each part is worth its merging."""
    wanted = 2 * chip.multiprocessors // programs
    return max(1, min(wanted, key_tiles // MIN_TILES_PER_SPLIT, MAX_SPLITS.value))


@triton.jit(do_not_specialize=["n_tiles", "splits"])
def _attend(
    call: Call,
    plan: View,
    out: Vectors,
    stats: tl.tensor,
    n_tiles: tl.tensor,
    splits: tl.tensor,
    PACKED: tl.constexpr,
    SPLIT: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    entry, head, part = find_program(
        n_tiles * splits, call.heads // call.group if PACKED else call.heads
    )
    tile = n_tiles - 1 - part // splits  # under a causal mask the longest loops start first
    queries = tile * QUERIES + tl.arange(0, QUERIES)[:, None]
    if PACKED:
        kv_head = head
        head = kv_head * call.group + queries % call.group
        queries = queries // call.group
    else:
        kv_head = head // call.group
    q = load_vectors(call.q, locate(call.q, call, entry, head), queries, call.n_q)
    k_start, v_start = locate(call.k, call, entry, kv_head), locate(call.v, call, entry, kv_head)

    row_max = tl.full([QUERIES], HIDDEN, tl.float32)
    row_sum = start_sum(tl.full([QUERIES], 0, tl.float32))
    acc = start_sum(tl.full([QUERIES, call.v.lanes], 0, tl.float32))
    for index in range(count_runs(plan, call, entry, head, tile)):
        if plan is None:
            run = key_run(call, entry, queries, KEYS)
        else:
            run = planned_run(plan, call, entry, head, tile, index)
        if SPLIT:
            run = share_of(run, part % splits, splits)
        for partial in tl.static_range(2):
            for step in range(count_tiles(run, partial)):
                first_key = nth_tile(run, step, partial) * KEYS
                keys = first_key + tl.arange(0, KEYS)
                at = Place(entry, head, queries, keys[None, :], first_key)
                k = load_vectors(call.k, k_start, keys[:, None], call.n_k)
                v = load_vectors(call.v, v_start, keys[:, None], call.n_k)
                logits, _slope = score(call, at, pair_products(q, k))
                if partial:
                    shown = visible(call, at)
                    logits = tl.where(shown, logits, HIDDEN)
                    v = tl.where(any_along(shown, 0)[:, None], v, 0.0)  # 0 * NaN is NaN

                new_max = tl.maximum(row_max, tl.max(logits, 1))
                shift = safe_max(new_max)
                # Subtract first: a bias of finfo.min times log2(e) would overflow.
                p = tl.exp2((logits - shift[:, None]) * LOG2_E)
                correction = tl.exp2((row_max - shift) * LOG2_E)
                row_max, row_sum = new_max, add(scaled(row_sum, correction), tl.sum(p, 1))
                if call.dropout is not None:
                    p = tl.where(kept(call.dropout, call, at), p, 0.0)
                acc = add_product(scaled(acc, correction[:, None]), p, v)

    acc, row_max, row_sum = acc.rounded, row_max[:, None], row_sum.rounded[:, None]
    if SPLIT:
        slots = queries * splits + part % splits
        store_vectors(out, locate(out, call, entry, head), slots, call.n_q * splits, acc)
        pairs = stats + 2 * (row_index(call, entry, head, queries) * splits + part % splits)
        tl.store(pairs, row_max, queries < call.n_q)
        tl.store(pairs + 1, row_sum, queries < call.n_q)
    else:
        _finish(call, out, stats, entry, head, queries, acc, row_max, row_sum)


@triton.jit(do_not_specialize=["splits"])
def _combine_splits(
    call: Call,
    parts: Vectors,
    part_stats: tl.tensor,
    out: Vectors,
    stats: tl.tensor,
    splits: tl.tensor,
) -> None:
    entry, head, query = find_program(call.n_q, call.heads)
    split = tl.arange(0, MAX_SPLITS)[:, None]
    pairs = part_stats + 2 * (row_index(call, entry, head, query) * splits + split)
    maxima, sums = tl.load(pairs, split < splits, HIDDEN), tl.load(pairs + 1, split < splits, 0.0)
    start = locate(parts, call, entry, head)
    acc = load_vectors(parts, start, query * splits + split, (query + 1) * splits)

    row_max = tl.max(maxima, 0, keep_dims=True)
    shares = tl.exp2((maxima - safe_max(row_max)) * LOG2_E)
    row_sum = tl.sum(sums * shares, 0, keep_dims=True)
    acc = tl.sum(tl.where(sums == 0, 0.0, acc * shares), 0, keep_dims=True)
    queries = query + tl.full([1, 1], 0, tl.int32)
    _finish(call, out, stats, entry, head, queries, acc, row_max, row_sum)


@triton.jit
def _finish(
    call: Call,
    out: Vectors,
    stats: tl.tensor,
    entry: tl.tensor,
    head: tl.tensor,
    queries: tl.tensor,
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
) -> None:
    """Add the sink, normalise and store. The last four arguments have a row for each query."""
    sees_nothing = row_sum == 0
    factor = tl.full(row_sum.shape, 1, tl.float32)
    if call.sinks is not None:
        sink = read(call.sinks, call, Place(entry, head, queries, queries, entry)).to(tl.float32)
        new_max = tl.maximum(row_max, sink)
        shift = safe_max(new_max)
        factor = tl.exp2((row_max - shift) * LOG2_E)
        row_max, row_sum = new_max, row_sum * factor + tl.exp2((sink - shift) * LOG2_E)
    if call.dropout is not None:
        factor *= call.dropout.keep_scale
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    values = tl.where(sees_nothing, 0.0, acc * tl.div_rn(factor, row_sum))
    store_vectors(out, locate(out, call, entry, head), queries, call.n_q, values)
    pairs = stats + 2 * row_index(call, entry, head, queries)
    # A maximum skips NaN, which would leave such a row looking empty.
    tl.store(pairs, tl.where(row_sum != row_sum, row_sum, row_max), queries < call.n_q)
    tl.store(pairs + 1, tl.log(row_sum), queries < call.n_q)
