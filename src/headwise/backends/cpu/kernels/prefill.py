"""Forward for many queries. Each block of keys is copied once and serves a block of tiles."""

from typing import Any

from headwise.backends.cpu.abi import Call, Forward
from headwise.backends.cpu.jit.pointers import at
from headwise.backends.cpu.jit.routines import inlined, routine
from headwise.backends.cpu.jit.simd import where
from headwise.backends.cpu.kernels.forward import blank_hidden_values, open_job, weigh
from headwise.backends.cpu.kernels.gemm import matmul_transposed
from headwise.backends.cpu.kernels.jobs import worker
from headwise.backends.cpu.kernels.mask import visible_keys
from headwise.backends.cpu.kernels.operands import all_finite, fill
from headwise.backends.cpu.kernels.scores import EMPTY, FULL, block_keys, score_tile
from headwise.backends.cpu.kernels.softmax import close_rows, write_stats
from headwise.backends.cpu.kernels.tiles import (
    Tile,
    Work,
    load_queries,
    open_work,
    padded,
    read_keys,
    scatter,
    tile_at,
    wish_keys,
    wish_lanes,
)

RECORD = Forward

# A tile is read at its first keys and written after its last, while others keep the core busy.
_WAITING, _STARTED, _WRITTEN = range(3)


@inlined
def _open_scratch(args: Forward) -> Any:
    return open_work(args.call, padded(args.call.d_v), 0)  # tile.own: the output, transposed


@routine
def _start_tile(call: Call, work: Work, tile: Tile) -> None:
    load_queries(call, work, tile)
    fill(tile.own, call.d_v, 0.0)
    tile.stage = _STARTED


@inlined
def _look_ahead(args: Forward, work: Work, index: int, n_tiles: int, first: int, end: int) -> None:
    """List what is needed right after tile `index` has met the keys from `first` to `end`."""
    call, tile, following = args.call, tile_at(work, index), tile_at(work, (index + 1) % n_tiles)
    next_key = first if index + 1 < n_tiles else end
    if following.start < next_key + call.key_block and next_key < following.stop:
        if following.stage == _WAITING:
            wish_lanes(call, work, following, call.q, 0, call.d_k)
        if following.biased:
            wish_lanes(call, work, following, call.bias, next_key, call.key_block)
    if tile.stop <= end and args.splits == 1:
        wish_lanes(call, work, tile, args.out, 0, call.d_v)


@inlined
def _attend_block(
    args: Forward, work: Work, split: int, n_tiles: int, first: int, count: int, last: bool
) -> None:
    call = args.call
    pitch, d_v, end = work.value_pitch, call.d_v, first + count
    read_keys(call, tile_at(work, 0), work.keys, work.key_pitch, call.k, first, count, call.d_k)
    read_keys(call, tile_at(work, 0), work.values, pitch, call.v, first, count, d_v)
    checked, finite = False, True
    for index in range(n_tiles):
        tile = tile_at(work, index)
        if not last:
            wish_keys(call, work, call.k, call.v, end, index, n_tiles)
        key, n = visible_keys(call, tile, first, end)
        if not n:
            continue
        if tile.stage == _WAITING:
            _start_tile(call, work, tile)
        _look_ahead(args, work, index, n_tiles, first, end)
        kind = score_tile(call, work, tile, first, key, n, at(tile.q, 0))
        if kind == EMPTY:
            continue
        if kind != FULL and not checked:
            checked, finite = True, all_finite(work.values, pitch, count, d_v)
        values = work.values.scalars + (key - first) * pitch
        if not finite:
            blank_hidden_values(call, work, tile, key, n)
            values = work.blanked.scalars
        weigh(call, work, tile, key, n)
        matmul_transposed(
            tile.own, work.keep, values, pitch, d_v, n, work.scores, tile.size, work.wishes
        )
        if tile.stop <= end:
            _write_tile(args, work, tile, split)


@routine
def _write_tile(args: Forward, work: Work, tile: Tile, split: int) -> None:
    call, out = args.call, tile.own
    tile.stage = _WRITTEN
    close_rows(call, work, tile, split == 0)
    factor = work.keep[0]
    for i in range(call.d_v):
        out[i] = where(factor == 0, 0, out[i] * factor)
    scatter(call, work, tile, args.out, split * args.out_split_step, out, call.d_v, False)
    if args.stats.address:
        write_stats(call, tile, args.stats, split * args.stats_split_step)


@inlined
def _run_job(args: Forward, work: Work, job: int) -> None:
    call = args.call
    split, n_tiles, start, stop = open_job(args, work, job)
    for index in range(n_tiles):
        tile_at(work, index).stage = _WAITING
    while start < stop:
        end = min(start + call.key_block, stop)
        first, count = block_keys(call, work, n_tiles, start, end)
        if count:
            _attend_block(args, work, split, n_tiles, first, count, end == stop)
        start = end
    for index in range(n_tiles):
        if tile_at(work, index).stage != _WRITTEN:  # one that never started saw no key, and gives 0
            _write_tile(args, work, tile_at(work, index), split)


kernel = worker(_open_scratch, _run_job)
