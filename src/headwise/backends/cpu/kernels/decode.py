"""Forward for few queries against many keys, which is bound by memory.

The products put the head size in the lanes and read K and V where they lie, in any storage type,
once for a whole group of heads. Between the products, tiles of four queries go through the same
score tile and softmax as everywhere.
"""

from typing import Any

from headwise.backends.cpu.abi import BFLOAT16, FLOAT16, Call, Forward, Operand
from headwise.backends.cpu.isa import DECODE_LANES
from headwise.backends.cpu.jit.pointers import Rows, at, load_many, prefetch, stored_as, zeros
from headwise.backends.cpu.jit.routines import inlined, routine, separate
from headwise.backends.cpu.jit.simd import add_outer, fma, sum_fours
from headwise.backends.cpu.kernels.forward import blank_hidden_values, open_job, weigh
from headwise.backends.cpu.kernels.jobs import worker
from headwise.backends.cpu.kernels.mask import visible_keys
from headwise.backends.cpu.kernels.operands import CACHE_LINE, fill, locate, prefetch_rows
from headwise.backends.cpu.kernels.scores import EMPTY, FULL, finish_scores, prepare_scores
from headwise.backends.cpu.kernels.softmax import close_rows, write_stats
from headwise.backends.cpu.kernels.tiles import (
    Tile,
    Work,
    key_address,
    open_work,
    padded,
    read_keys,
    read_lanes,
    tile_at,
    write_lanes,
)

RECORD = Forward
_LEAD = 8192  # bytes


def _dots(queries: int, keys: int) -> Any:
    """scores[j] = q · keys[j], for a register tile of keys x queries sums."""
    n_sums = queries * keys

    @inlined
    def dots(scores: Rows, q: Rows, d: int, k: Rows, step: int, n: int, ahead: int) -> None:
        q_step = padded(d) * q.scalars.row_bytes
        for group in range((n + keys - 1) // keys):
            j, sums = group * keys, zeros(q, n_sums)
            first = at(k, k.address + j * step)
            for i in range((d + q.lanes - 1) // q.lanes):
                ahead = _fetch(ahead, keys * k.row_bytes)
                key_parts = load_many(first + i, step, keys, n - j)
                sums = add_outer(sums, key_parts, load_many(q + i, q_step, queries, queries))
            totals = sum_fours(sums)
            if queries == 1:
                scores[j + 3] = totals[0]  # then spread, a key to a row
                for i in range(keys):
                    scores[j + i] = scores.scalars[(j + 3) * scores.lanes + i]
            else:
                for i in range(len(totals)):
                    scores[j + i] = totals[i]

    return dots


def _mix(queries: int, strips: int) -> Any:
    """out[r] = keep[r] * out[r] + sum of weights[j][r] * v[j], for strips of the head size."""
    n_sums = queries * strips

    @inlined
    def mix(
        out: Rows, keep: Rows, weights: Rows, d: int, v: Rows, step: int, n: int, ahead: int
    ) -> None:
        registers, size = (d + out.lanes - 1) // out.lanes, weights.scalars.row_bytes
        for group in range((registers + strips - 1) // strips):
            i, sums = group * strips, zeros(out, n_sums)
            for j in range(n):
                ahead = _fetch(ahead, strips * v.row_bytes)
                parts = load_many(
                    at(v, v.address + j * step) + i, v.row_bytes, strips, registers - i
                )
                sums = add_outer(
                    sums, load_many((weights + j).scalars, size, queries, queries), parts
                )
            for r in range(queries):
                row = at(out, out.scalars + r * padded(d)) + i
                for strip in range(strips):
                    if i + strip < registers:
                        row[strip] = fma(row[strip], keep.scalars[r], sums[r * strips + strip])

    return mix


@inlined
def _fetch(ahead: int, size: int) -> int:
    """Fetch the other operand's next block at the pace at which this one is used.

    Each line is asked for twice, two pages apart, which measures faster than asking once.
    """
    for line in range((size + CACHE_LINE - 1) // CACHE_LINE):
        prefetch(ahead + line * CACHE_LINE + _LEAD)
        prefetch(ahead + line * CACHE_LINE)
    return ahead + size


_dots_one, _dots_four = _dots(1, 4), _dots(DECODE_LANES, 2)
_mix_one, _mix_four = _mix(1, 4), _mix(DECODE_LANES, 2)


@separate
def _product(
    work: Work, tile: Tile, values: bool, d: int, x: Rows, step: int, n: int, ahead: int
) -> None:
    q, out, scores = tile.q.registers, tile.own.registers, work.scores
    if values and tile.size == 1:
        _mix_one(out, work.keep, scores, d, x, step, n, ahead)
    elif values:
        _mix_four(out, work.keep, scores, d, x, step, n, ahead)
    elif tile.size == 1:
        _dots_one(scores, q, d, x, step, n, ahead)
    else:
        _dots_four(scores, q, d, x, step, n, ahead)


@routine
def _multiply(
    call: Call, work: Work, tile: Tile, values: bool, key: int, n: int, ahead: int
) -> None:
    """The product with K or with V: in place if its rows are whole registers, or from a copy."""
    x, d = (call.v, call.d_v) if values else (call.k, call.d_k)
    rows = work.scores.registers
    size = 2 if x.kind == FLOAT16 or x.kind == BFLOAT16 else rows.scalars.row_bytes
    first = at(rows, key_address(call, tile, x, key))
    if x.column_step != size or d % rows.lanes:
        copy, pitch = work.blanked.registers, padded(d)
        read_keys(call, tile, work.blanked, pitch, x, key, n, d)
        _product(work, tile, values, d, copy, pitch * copy.scalars.row_bytes, n, ahead)
    elif x.kind == BFLOAT16:
        _product(work, tile, values, d, stored_as(first, "bfloat16"), x.row_step, n, ahead)
    elif x.kind == FLOAT16:
        _product(work, tile, values, d, stored_as(first, "float16"), x.row_step, n, ahead)
    else:
        _product(work, tile, values, d, first, x.row_step, n, ahead)


@routine
def _upcoming(call: Call, work: Work, tile: Tile, x: Operand, key: int, n: int, d: int) -> int:
    """Where a product should fetch ahead. Rows that lie apart are fetched now instead."""
    address, row_bytes = key_address(call, tile, x, key), d * x.column_step
    if x.row_step == row_bytes:
        return address
    if row_bytes <= 8 * d:
        prefetch_rows(address, x.row_step, n, row_bytes)
    return work.keys.address


@inlined
def _attend_block(call: Call, work: Work, tile: Tile, key: int, n: int) -> None:
    kind = prepare_scores(call, work, tile, key, n)
    if kind == EMPTY:
        return
    _multiply(
        call, work, tile, False, key, n, _upcoming(call, work, tile, call.v, key, n, call.d_v)
    )
    finish_scores(call, work, tile, key, n, kind, at(work.scores, 0))
    ahead = _upcoming(call, work, tile, call.k, key + n, n, call.d_k)
    if kind == FULL:
        weigh(call, work, tile, key, n)
        _multiply(call, work, tile, True, key, n, ahead)
    else:
        blank_hidden_values(call, work, tile, key, n)
        weigh(call, work, tile, key, n)
        copy = work.blanked.registers
        _product(
            work, tile, True, call.d_v, copy, work.value_pitch * copy.scalars.row_bytes, n, ahead
        )


@inlined
def _write_tile(args: Forward, work: Work, tile: Tile, split: int) -> None:
    call, pitch = args.call, padded(args.call.d_v)
    close_rows(call, work, tile, split == 0)
    for lane in range(tile.size):
        row, factor = at(tile.own, tile.own.scalars + lane * pitch), work.keep.scalars[lane]
        if factor == 0:
            fill(row, pitch // row.lanes, 0.0)
        for i in range(pitch // row.lanes):
            row[i] = row[i] * factor
    base = locate(call, args.out, tile.entry, 0) + split * args.out_split_step
    write_lanes(tile, args.out, base, tile.own, pitch, call.d_v, False)
    if args.stats.address:
        write_stats(call, tile, args.stats, split * args.stats_split_step)


@inlined
def _open_scratch(args: Forward) -> Any:
    return open_work(args.call, padded(args.call.d_v), 0)  # tile.own: the output, a row a lane


@inlined
def _run_job(args: Forward, work: Work, job: int) -> None:
    call = args.call
    split, n_tiles, start, stop = open_job(args, work, job)
    for index in range(n_tiles):
        tile = tile_at(work, index)
        fill(tile.q, padded(call.d_k), 0.0)
        read_lanes(call, tile, tile.q, padded(call.d_k), call.q, 0, call.d_k)
        for i in range(padded(call.d_k)):
            tile.q[i] = tile.q[i] * call.scale
        fill(tile.own, padded(call.d_v), 0.0)
    while start < stop:
        for index in range(n_tiles):
            tile = tile_at(work, index)
            key, n = visible_keys(call, tile, start, min(start + call.key_block, stop))
            _attend_block(call, work, tile, key, n)
        start += call.key_block
    for index in range(n_tiles):
        _write_tile(args, work, tile_at(work, index), split)


kernel = worker(_open_scratch, _run_job)
