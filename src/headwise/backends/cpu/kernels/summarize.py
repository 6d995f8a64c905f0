"""Statistics of the weights, in two passes over the keys: one for each row's softmax, one to look.

The results start as zeros, so whatever no tile reaches is already right.
"""

from math import inf, log
from typing import Any

from headwise.backends.cpu.abi import Call, Operand, Summarize
from headwise.backends.cpu.jit.elementary import exp
from headwise.backends.cpu.jit.pointers import Rows, at, full
from headwise.backends.cpu.jit.routines import inlined, routine, separate
from headwise.backends.cpu.jit.simd import (
    absolute,
    any_lane,
    fma,
    max_lanes,
    maximum,
    sum_lanes,
    where,
)
from headwise.backends.cpu.kernels.jobs import worker
from headwise.backends.cpu.kernels.mask import visible_keys
from headwise.backends.cpu.kernels.operands import fill, locate, transpose, write_row
from headwise.backends.cpu.kernels.scores import (
    EMPTY,
    block_keys,
    measure_from,
    open_block,
    score_tile,
)
from headwise.backends.cpu.kernels.softmax import absorb, close_rows, finite_top
from headwise.backends.cpu.kernels.tiles import (
    Tile,
    Work,
    load_queries,
    open_work,
    padded,
    read_keys,
    tile_at,
)

RECORD = Summarize

# The rows of tile.own. The largest scores follow them, and then their keys.
_FACTOR, _LOG_TOTAL, _ENTROPY, _DISTANCE, _TOP = range(5)


@inlined
def _open_scratch(args: Summarize) -> Any:
    # work.own: what each key of a block has received, lane by lane
    return open_work(args.call, _TOP + 2 * args.top_k, padded(args.call.key_block))


@routine
def _row_of(call: Call, tile: Tile, x: Operand, row: int) -> Rows:
    return at(tile.own.scalars, locate(call, x, tile.entry, tile.first_head) + row * x.row_step)


@routine
def _close(args: Summarize, work: Work, tile: Tile) -> None:
    own = tile.own
    close_rows(args.call, work, tile, True)
    for lane in range(own.lanes):
        total = tile.total.scalars[lane]
        counted = lane < tile.size and total != 0
        (own + _FACTOR).scalars[lane] = 1 / total if counted else 0
        (own + _LOG_TOTAL).scalars[lane] = log(total) if counted else 0
    tile.top[0] = finite_top(tile.top[0])
    own[_ENTROPY], own[_DISTANCE] = 0, 0
    fill(own + _TOP, args.top_k, -inf)


@separate
def _rank(tile: Tile, scores: Rows, key: int, n: int, top_k: int) -> None:
    """Insert into each lane's sorted list. Only a larger score displaces, so ties keep order."""
    best, keys = tile.own + _TOP, (tile.own + _TOP + top_k).int32
    for j in range(n):
        score = scores[j]
        if any_lane(score > best[top_k - 1]):
            carried, carried_key = score, full(keys, key + j)
            for slot in range(top_k):
                held, held_key = best[slot], keys[slot]
                moves = score > held
                best[slot], keys[slot] = (
                    where(moves, carried, held),
                    where(moves, carried_key, held_key),
                )
                carried, carried_key = (
                    where(moves, held, carried),
                    where(moves, held_key, carried_key),
                )


@separate
def _weigh(work: Work, tile: Tile, received: Rows, key: int, n: int) -> None:
    """Turn scores into weights, adding up entropy, distance and what each key receives."""
    scores, own, top = work.scores, tile.own, tile.top[0]
    factor, log_total, ahead = own[_FACTOR], own[_LOG_TOTAL], measure_from(tile, key)
    entropy = distance = full(own, 0)
    for j in range(n):
        shifted = scores[j] - top
        counted = (scores[j] != -inf) & (factor != 0)
        scores[j] = weight = where(counted, exp(shifted) * factor, 0)
        entropy = fma(weight, log_total - maximum(shifted, -1e4), entropy)
        distance = fma(weight, absolute(ahead - j), distance)
        received[j] += weight
    own[_ENTROPY] += entropy
    own[_DISTANCE] += distance


@routine
def _pick_targets(args: Summarize, work: Work, tile: Tile, key: int, n: int) -> None:
    call, step = args.call, args.targets.column_step
    targets = _row_of(call, tile, args.targets, tile.first_row).address
    picked = _row_of(call, tile, args.at_targets, tile.first_row)
    for lane in range(tile.size):
        for t in range(args.n_targets):
            j = at(picked.int64, targets + lane * args.targets.row_step + t * step)[0] - key
            if 0 <= j < n:
                picked[lane * args.n_targets + t] = (work.scores + j).scalars[lane]


@routine
def _pool(args: Summarize, work: Work, tile: Tile, part: int, key: int, n: int) -> None:
    call, weights, columns = args.call, work.scores, args.grid_columns
    sums = _row_of(call, tile, args.grid_sum, part * args.grid_rows).float64
    peaks = _row_of(call, tile, args.grid_max, part * args.grid_rows)
    bands, one_band = (work.spare + 2).scalars.int32, True
    for lane in range(tile.size):
        bands[lane] = tile.queries.scalars.int32[lane] * args.grid_rows // call.n_q
        one_band &= bands[lane] == bands[0]
    start = 0
    while start < n:
        column = (key + start) * columns // call.n_k
        stop = min(n, ((column + 1) * call.n_k + columns - 1) // columns - key)
        total = peak = full(weights, 0)
        for j in range(start, stop):
            total, peak = total + weights[j], maximum(weights[j], peak)
        if one_band:
            work.spare.scalars[0], (work.spare + 1).scalars[0] = sum_lanes(total), max_lanes(peak)
        else:
            work.spare[0], work.spare[1] = total, peak
        for lane in range(1 if one_band else tile.size):
            cell, added = bands[lane] * columns + column, work.spare.scalars[lane]
            sums[cell] += added
            largest = max(peaks[cell], (work.spare + 1).scalars[lane])
            peaks[cell] = largest if sums[cell] == sums[cell] else sums[cell]  # NaN shows in both
        start = stop


@routine
def _write_dense(args: Summarize, work: Work, tile: Tile, key: int, n: int) -> None:
    transpose(work.staging, work.pitch, work.scores, work.scores.lanes, n, tile.size)
    for lane in range(tile.size):
        row = _row_of(args.call, tile, args.dense, tile.first_row + lane) + key
        write_row(
            args.dense, row.address, at(tile.q, work.staging.scalars + lane * work.pitch), n, False
        )


@routine
def _look(args: Summarize, work: Work, tile: Tile, part: int, first: int, key: int, n: int) -> None:
    if args.top_k:
        _rank(tile, work.scores, key, n, args.top_k)
    _weigh(work, tile, work.own + (key - first), key, n)
    if args.n_targets:
        _pick_targets(args, work, tile, key, n)
    if args.grid_rows:
        _pool(args, work, tile, part, key, n)
    if args.dense.address:
        _write_dense(args, work, tile, key, n)


@routine
def _sweep(
    args: Summarize, work: Work, part: int, n_tiles: int, start: int, stop: int, looking: bool
) -> None:
    call = args.call
    while start < stop:
        first, count = block_keys(call, work, n_tiles, start, min(start + call.key_block, stop))
        start += call.key_block
        read_keys(call, tile_at(work, 0), work.keys, work.key_pitch, call.k, first, count, call.d_k)
        fill(work.own, count, 0.0)
        for index in range(n_tiles if count else 0):
            tile = tile_at(work, index)
            key, n = visible_keys(call, tile, first, first + count)
            if score_tile(call, work, tile, first, key, n, at(tile.q, 0)) == EMPTY:
                continue
            if looking:
                _look(args, work, tile, part, first, key, n)
            else:
                absorb(tile, work.scores, n, work.keep)
        if looking and args.received.address:
            received = _row_of(call, tile_at(work, 0), args.received, part) + first
            for j in range(count):
                received[j] += sum_lanes(work.own[j])


@routine
def _write_tile(args: Summarize, tile: Tile) -> None:
    call, own, top_k = args.call, tile.own, args.top_k
    entropy = _row_of(call, tile, args.entropy, tile.first_row)
    distance = _row_of(call, tile, args.distance, tile.first_row)
    best, keys = own + _TOP, (own + _TOP + top_k).int32
    for slot in range(top_k):
        keys[slot] = where(best[slot] == -inf, -1, keys[slot])
        best[slot] = exp(best[slot] - tile.top[0]) * own[_FACTOR]
    for lane in range(tile.size):
        entropy[lane], distance[lane] = (
            (own + _ENTROPY).scalars[lane],
            (own + _DISTANCE).scalars[lane],
        )
        top_keys = _row_of(call, tile, args.top_keys, tile.first_row + lane).int64
        top_weights = _row_of(call, tile, args.top_weights, tile.first_row + lane)
        for slot in range(top_k):
            top_keys[slot], top_weights[slot] = (
                (keys + slot).scalars[lane],
                (best + slot).scalars[lane],
            )


@inlined
def _run_job(args: Summarize, work: Work, job: int) -> None:
    call = args.call
    stream, part = divmod(job, args.parts)
    entry, head = divmod(stream, call.heads)
    first_row = part * call.block_rows
    while first_row < call.n_rows:
        n_tiles, start, stop = open_block(call, work, entry, head, first_row)
        start -= start % call.key_block
        for index in range(n_tiles):
            load_queries(call, work, tile_at(work, index))
        _sweep(args, work, part, n_tiles, start, stop, False)
        for index in range(n_tiles):
            _close(args, work, tile_at(work, index))
        _sweep(args, work, part, n_tiles, start, stop, True)
        for index in range(n_tiles if args.entropy.address else 0):
            _write_tile(args, tile_at(work, index))
        first_row += args.parts * call.block_rows


kernel = worker(_open_scratch, _run_job)
