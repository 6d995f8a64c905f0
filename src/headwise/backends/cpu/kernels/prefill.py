"""Forward for many queries. Each block of keys is copied once and serves a block of tiles."""

from math import inf
from typing import Any

from ..abi import ForwardArgs, Params
from ..jit.bfloat16 import if_paired
from ..jit.elementary import exp
from ..jit.pointers import Rows, at, full
from ..jit.routines import inlined, routine
from ..jit.simd import fma, where
from . import paired_prefill, paired_scores, pairs
from .forward import (
    check_output,
    finalize_tile,
    init_job,
    locate_job,
    output_of,
    save_stats,
    separates_non_finite,
    softmax_and_dropout,
    with_retries,
)
from .gemm import gemm_transposed
from .jobs import worker
from .keys import enqueue_keys, prefetch_keys, read_keys
from .mask import visible_keys
from .non_finite import add_non_finite_values, read_finite_values
from .operands import fill, locate
from .prefetch import enqueue_rows
from .scores import EMPTY, block_keys, next_block, score_tile
from .softmax import safe_max
from .tiles import (
    Tile,
    Workspace,
    allocate_workspace,
    fold_period,
    load_queries,
    padded,
    prefetch_lanes,
    scatter,
    tile_at,
)

ARGS = ForwardArgs

# A tile is read at its first keys and written after its last, while others keep the core busy.
_WAITING, _STARTED, _FOLDED, _WRITTEN = range(4)

_load_queries = if_paired(paired_scores.load_queries, load_queries)
_read_keys = if_paired(pairs.read_head_pairs, read_keys)
_read_values = if_paired(pairs.read_key_pairs, read_keys)


@inlined
def _allocate(args: ForwardArgs) -> Any:
    # tile.extra holds the output, transposed; then its totals, with their row sum and maximum.
    params = args.params
    totals = padded(params.d_v + 2) if params.n_k > fold_period(params) else 0
    return allocate_workspace(params, padded(params.d_v) + totals, 0)


@routine
def _start_tile(params: Params, work: Workspace, tile: Tile) -> None:
    _load_queries(params, work, tile)
    fill(tile.extra, params.d_v, 0.0)
    tile.stage = _STARTED


@routine
def _fold(params: Params, tile: Tile) -> Rows:
    """Add the sums to the totals, which it returns, and start them again from zero."""
    d_v, sums, row_max = params.d_v, tile.extra, tile.row_max[0]
    totals = sums + padded(d_v)
    if tile.stage != _FOLDED:
        fill(totals, d_v + 1, 0.0)
        totals[d_v + 1], tile.stage = -inf, _FOLDED
    correction = exp(totals[d_v + 1] - safe_max(row_max))
    for i in range(d_v):
        totals[i] = fma(totals[i], correction, sums[i])
        sums[i] = 0
    totals[d_v], totals[d_v + 1] = fma(totals[d_v], correction, tile.row_sum[0]), row_max
    tile.row_sum[0] = 0
    return totals


@inlined
def _prefetch_next(
    args: ForwardArgs, work: Workspace, index: int, n_tiles: int, first: int, end: int
) -> None:
    """Queue what is needed right after tile `index` has processed keys [first, end)."""
    params, tile = args.params, tile_at(work, index)
    following = tile_at(work, (index + 1) % n_tiles)
    next_key = first if index + 1 < n_tiles else end
    if following.start < next_key + params.key_block and next_key < following.stop:
        if following.stage == _WAITING:
            prefetch_lanes(params, work, following, params.q, 0, params.d_k)
        if following.biased:
            prefetch_lanes(params, work, following, params.options.bias, next_key, params.key_block)
    if tile.stop <= end and args.splits == 1:
        prefetch_lanes(params, work, tile, args.out, 0, params.d_v)


@routine
def _prefetch_following_job(args: ForwardArgs, work: Workspace, share: int, shares: int) -> None:
    """Queue its first tile, and a share of its first keys, guessing that they start as ours do."""
    params, q = args.params, args.params.q
    entry, head, row, _ = locate_job(args, work.following_job)
    each = (params.key_block + shares - 1) // shares
    key = tile_at(work, 0).start + share * each
    enqueue_keys(params, work, params.k, entry, head, key, each, params.d_k)
    enqueue_keys(params, work, params.v, entry, head, key, each, params.d_v)
    if share + 1 == shares:
        first = locate(params, q, entry, head) + row // params.group * q.row_step
        enqueue_rows(work.prefetches, q, first, work.scores.lanes, params.d_k)


@inlined
def _add_floats(
    params: Params,
    work: Workspace,
    tile: Tile,
    first: int,
    count: int,
    key: int,
    n: int,
    only_finite: bool,
) -> None:
    """The softmax and P V for keys [key, key + n), of the block [first, first + count)."""
    pitch, d_v = work.value_pitch, params.d_v
    values = work.values.scalars + (key - first) * pitch
    if only_finite:
        values = read_finite_values(params, work, tile, params.v, key, n)
    softmax_and_dropout(params, work, tile, key, n)
    gemm_transposed(
        tile.extra, work.rescale, values, pitch, d_v, n, work.scores, tile.size, work.prefetches
    )


_add_values = if_paired(paired_prefill.add_values, _add_floats)


@inlined
def _attend_block(
    args: ForwardArgs, work: Workspace, split: int, n_tiles: int, first: int, count: int, last: bool
) -> None:
    params, period = args.params, fold_period(args.params)
    pitch, d_v, end = work.value_pitch, params.d_v, first + count
    _read_keys(
        params, tile_at(work, 0), work.keys, work.key_pitch, params.k, first, count, params.d_k
    )
    _read_values(params, tile_at(work, 0), work.values, pitch, params.v, first, count, d_v)
    for index in range(n_tiles):
        tile = tile_at(work, index)
        if not last:
            prefetch_keys(params, work, params.k, params.v, end, index, n_tiles)
        elif work.following_job < args.n_jobs:
            _prefetch_following_job(args, work, index, n_tiles)
        key, n = visible_keys(params, tile, first, end)
        if not n:
            continue
        if tile.stage == _WAITING:
            _start_tile(params, work, tile)
        elif tile.key // period != key // period:
            _fold(params, tile)
        tile.key = key
        _prefetch_next(args, work, index, n_tiles, first, end)
        kind = score_tile(params, work, tile, first, key, n, at(tile.q, 0))
        if kind == EMPTY:
            continue
        only_finite = separates_non_finite(work, kind)
        _add_values(params, work, tile, first, count, key, n, only_finite)
        if only_finite:
            add_non_finite_values(params, work, tile, params.v, key, n, work.additive, tile.extra)
        if tile.stop <= end:
            _write_tile(args, work, tile, split)


@routine
def _write_tile(args: ForwardArgs, work: Workspace, tile: Tile, split: int) -> None:
    params, out = args.params, tile.extra
    if tile.stage == _FOLDED:
        out = _fold(params, tile)
        tile.row_sum[0] = out[params.d_v]
    tile.stage = _WRITTEN
    finalize_tile(params, work, tile, split)
    factor, zeros = work.rescale[0], full(out, 0)
    for i in range(params.d_v):
        out[i] = result = where(factor == 0, 0, out[i] * factor)
        zeros = fma(result, 0, zeros)
    check_output(work, tile, zeros)
    scatter(params, work, tile, output_of(args), split * args.split_step, out, params.d_v, False)
    save_stats(args, tile, split)


@inlined
def _attempt_job(args: ForwardArgs, work: Workspace, job: int) -> None:
    params = args.params
    split, n_tiles, start, stop = init_job(args, work, job)
    for index in range(n_tiles):
        tile_at(work, index).stage = _WAITING
    while start < stop:
        end = min(start + params.key_block, stop)
        first, count = block_keys(params, work, n_tiles, start, end)
        if count:
            _attend_block(args, work, split, n_tiles, first, count, end == stop)
        start = next_block(params, work, n_tiles, end, stop, params.key_block)
    for index in range(n_tiles):
        if tile_at(work, index).stage != _WRITTEN:  # one that never started saw no key, and gives 0
            _write_tile(args, work, tile_at(work, index), split)


_run_job = with_retries(_attempt_job)
kernel = worker(_allocate, _run_job)
