"""Forward for many queries. Each block of keys is copied once and serves a block of tiles."""

from typing import Any

from headwise.cpu.kernels.forward import blank_hidden_values, open_job, weigh
from headwise.cpu.kernels.jobs import worker
from headwise.cpu.kernels.masking import visible_keys
from headwise.cpu.kernels.matmul import matmul_transposed
from headwise.cpu.kernels.operands import all_finite, fill
from headwise.cpu.kernels.pointers import at
from headwise.cpu.kernels.routines import inlined
from headwise.cpu.kernels.scores import EMPTY, FULL, block_keys, score_tile
from headwise.cpu.kernels.simd import where
from headwise.cpu.kernels.softmax import close_rows, write_stats
from headwise.cpu.kernels.tiles import (
    Tile,
    Work,
    load_queries,
    open_work,
    padded,
    prefetch_keys,
    read_keys,
    scatter,
    tile_at,
)
from headwise.cpu.records import Call, Forward

RECORD = Forward


@inlined
def _open_scratch(args: Forward) -> Any:
    return open_work(args.call, padded(args.call.d_v), 0)  # tile.own: the output, transposed


@inlined
def _attend_block(call: Call, work: Work, n_tiles: int, first: int, count: int) -> None:
    pitch, d_v = work.value_pitch, call.d_v
    read_keys(call, tile_at(work, 0), work.keys, work.key_pitch, call.k, first, count, call.d_k)
    read_keys(call, tile_at(work, 0), work.values, pitch, call.v, first, count, d_v)
    checked, finite, share = False, True, (call.key_block + n_tiles - 1) // n_tiles
    for index in range(n_tiles):
        tile = tile_at(work, index)
        prefetch_keys(call, tile, first + count + index * share, share)
        key, n = visible_keys(call, tile, first, first + count)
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
        matmul_transposed(tile.own, work.keep, values, pitch, d_v, n, work.scores, tile.size)


@inlined
def _write_tile(args: Forward, work: Work, tile: Tile, split: int) -> None:
    call, out = args.call, tile.own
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
        load_queries(call, work, tile_at(work, index))
        fill(tile_at(work, index).own, call.d_v, 0.0)
    while start < stop:
        first, count = block_keys(call, work, n_tiles, start, min(start + call.key_block, stop))
        if count:
            _attend_block(call, work, n_tiles, first, count)
        start += call.key_block
    for index in range(n_tiles):
        _write_tile(args, work, tile_at(work, index), split)


kernel = worker(_open_scratch, _run_job)
