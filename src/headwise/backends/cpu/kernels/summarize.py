"""Statistics of the weights, in two passes over the keys: the softmax, then the statistics.

The results start as zeros, so whatever no tile reaches is already right.
"""

from math import inf, log
from typing import Any

from ..abi import Operand, Params, SummarizeArgs
from ..jit.elementary import exp
from ..jit.pointers import Rows, at, full
from ..jit.routines import inlined, routine, separate
from ..jit.simd import absolute, any_lane, fma, max_lanes, maximum, sum_lanes, where
from .jobs import is_cancelled, worker
from .keys import read_keys
from .mask import visible_keys
from .operands import fill, locate, transpose, write_row
from .scores import EMPTY, block_keys, init_block, next_block, relative_positions, score_tile
from .softmax import finalize_softmax, online_softmax, safe_max
from .tiles import Tile, Workspace, allocate_workspace, load_queries, padded, tile_at

ARGS = SummarizeArgs

# The rows of tile.extra. The largest scores follow them, and then their keys.
_FACTOR, _LOG_SUM, _ENTROPY, _DISTANCE, _TOP = range(5)


@inlined
def _allocate(args: SummarizeArgs) -> Any:
    # work.extra: what each key of a block has received, lane by lane
    return allocate_workspace(args.params, _TOP + 2 * args.top_k, padded(args.params.key_block))


@routine
def _row_of(params: Params, tile: Tile, x: Operand, row: int) -> Rows:
    return at(tile.extra.scalars, locate(params, x, tile.entry, tile.first_head) + row * x.row_step)


@routine
def _finalize(args: SummarizeArgs, work: Workspace, tile: Tile) -> None:
    extra = tile.extra
    finalize_softmax(args.params, work, tile, True)
    for lane in range(extra.lanes):
        total = tile.row_sum.scalars[lane]
        counted = lane < tile.size and total != 0
        (extra + _FACTOR).scalars[lane] = 1 / total if counted else 0
        (extra + _LOG_SUM).scalars[lane] = log(total) if counted else 0
    tile.row_max[0] = safe_max(tile.row_max[0])
    extra[_ENTROPY], extra[_DISTANCE] = 0, 0
    fill(extra + _TOP, args.top_k, -inf)


@separate
def _rank(tile: Tile, scores: Rows, key: int, n: int, top_k: int) -> None:
    """Insert into each lane's sorted list. Only a larger score displaces, so ties keep order."""
    best, keys = tile.extra + _TOP, (tile.extra + _TOP + top_k).int32
    for j in range(n):
        score = scores[j]
        if any_lane(score > best[top_k - 1]):
            carried, carried_key = score, full(keys, key + j)
            for slot in range(top_k):
                held, held_key = best[slot], keys[slot]
                moves = score > held
                best[slot], carried = where(moves, carried, held), where(moves, held, carried)
                keys[slot] = where(moves, carried_key, held_key)
                carried_key = where(moves, held_key, carried_key)


@separate
def _to_weights(work: Workspace, tile: Tile, received: Rows, key: int, n: int) -> None:
    """Turn scores into weights, adding up entropy, distance and what each key receives."""
    scores, extra, row_max = work.scores, tile.extra, tile.row_max[0]
    factor, log_sum, ahead = extra[_FACTOR], extra[_LOG_SUM], relative_positions(tile, key)
    entropy = distance = full(extra, 0)
    for j in range(n):
        shifted = scores[j] - row_max
        counted = (scores[j] != -inf) & (factor != 0)
        scores[j] = weight = where(counted, exp(shifted) * factor, 0)
        entropy = fma(weight, log_sum - maximum(shifted, -1e4), entropy)
        distance = fma(weight, absolute(ahead - j), distance)
        received[j] += weight
    extra[_ENTROPY] += entropy
    extra[_DISTANCE] += distance


@routine
def _pick_targets(args: SummarizeArgs, work: Workspace, tile: Tile, key: int, n: int) -> None:
    params, step = args.params, args.targets.column_step
    targets = _row_of(params, tile, args.targets, tile.first_row).address
    picked = _row_of(params, tile, args.at_targets, tile.first_row)
    for lane in range(tile.size):
        for t in range(args.n_targets):
            j = at(picked.int64, targets + lane * args.targets.row_step + t * step)[0] - key
            if 0 <= j < n:
                picked[lane * args.n_targets + t] = (work.scores + j).scalars[lane]


@routine
def _pool(args: SummarizeArgs, work: Workspace, tile: Tile, part: int, key: int, n: int) -> None:
    params, weights, columns = args.params, work.scores, args.grid_columns
    sums = _row_of(params, tile, args.grid_sum, part * args.grid_rows).float64
    peaks = _row_of(params, tile, args.grid_max, part * args.grid_rows)
    bands, one_band = (work.temp + 2).scalars.int32, True
    for lane in range(tile.size):
        bands[lane] = tile.queries.scalars.int32[lane] * args.grid_rows // params.n_q
        one_band &= bands[lane] == bands[0]
    start = 0
    while start < n:
        column = (key + start) * columns // params.n_k
        stop = min(n, ((column + 1) * params.n_k + columns - 1) // columns - key)
        total = peak = full(weights, 0)
        for j in range(start, stop):
            total, peak = total + weights[j], maximum(weights[j], peak)
        if one_band:
            work.temp.scalars[0], (work.temp + 1).scalars[0] = sum_lanes(total), max_lanes(peak)
        else:
            work.temp[0], work.temp[1] = total, peak
        for lane in range(1 if one_band else tile.size):
            cell, added = bands[lane] * columns + column, work.temp.scalars[lane]
            sums[cell] += added
            largest = max(peaks[cell], (work.temp + 1).scalars[lane])
            peaks[cell] = largest if sums[cell] == sums[cell] else sums[cell]  # NaN shows in both
        start = stop


@routine
def _write_dense(args: SummarizeArgs, work: Workspace, tile: Tile, key: int, n: int) -> None:
    transpose(work.staging, work.pitch, work.scores, work.scores.lanes, n, tile.size)
    for lane in range(tile.size):
        row = _row_of(args.params, tile, args.dense, tile.first_row + lane) + key
        write_row(
            args.dense, row.address, at(tile.q, work.staging.scalars + lane * work.pitch), n, False
        )


@routine
def _accumulate(
    args: SummarizeArgs, work: Workspace, tile: Tile, part: int, first: int, key: int, n: int
) -> None:
    if args.top_k:
        _rank(tile, work.scores, key, n, args.top_k)
    _to_weights(work, tile, work.extra + (key - first), key, n)
    if args.n_targets:
        _pick_targets(args, work, tile, key, n)
    if args.grid_rows:
        _pool(args, work, tile, part, key, n)
    if args.dense.address:
        _write_dense(args, work, tile, key, n)


@routine
def _pass_over_keys(
    args: SummarizeArgs,
    work: Workspace,
    part: int,
    n_tiles: int,
    start: int,
    stop: int,
    second_pass: bool,
) -> None:
    params = args.params
    while start < stop:
        first, count = block_keys(params, work, n_tiles, start, min(start + params.key_block, stop))
        start = next_block(params, work, n_tiles, start + params.key_block, stop, params.key_block)
        read_keys(
            params, tile_at(work, 0), work.keys, work.key_pitch, params.k, first, count, params.d_k
        )
        fill(work.extra, count, 0.0)
        for index in range(n_tiles if count else 0):
            tile = tile_at(work, index)
            key, n = visible_keys(params, tile, first, first + count)
            if score_tile(params, work, tile, first, key, n, at(tile.q, 0)) == EMPTY:
                continue
            if second_pass:
                _accumulate(args, work, tile, part, first, key, n)
            else:
                online_softmax(tile, work.scores, n, work.rescale)
        if second_pass and args.received.address:
            received = _row_of(params, tile_at(work, 0), args.received, part) + first
            for j in range(count):
                received[j] += sum_lanes(work.extra[j])


@routine
def _write_tile(args: SummarizeArgs, tile: Tile) -> None:
    params, extra, top_k = args.params, tile.extra, args.top_k
    entropy = _row_of(params, tile, args.entropy, tile.first_row)
    distance = _row_of(params, tile, args.distance, tile.first_row)
    best, keys = extra + _TOP, (extra + _TOP + top_k).int32
    for slot in range(top_k):
        keys[slot] = where(best[slot] == -inf, -1, keys[slot])
        best[slot] = exp(best[slot] - tile.row_max[0]) * extra[_FACTOR]
    for lane in range(tile.size):
        entropy[lane] = (extra + _ENTROPY).scalars[lane]
        distance[lane] = (extra + _DISTANCE).scalars[lane]
        top_keys = _row_of(params, tile, args.top_keys, tile.first_row + lane).int64
        top_weights = _row_of(params, tile, args.top_weights, tile.first_row + lane)
        for slot in range(top_k):
            top_keys[slot] = (keys + slot).scalars[lane]
            top_weights[slot] = (best + slot).scalars[lane]


@inlined
def _run_job(args: SummarizeArgs, work: Workspace, job: int) -> None:
    params = args.params
    batch_head, part = divmod(job, args.parts)
    entry, head = divmod(batch_head, params.heads)
    first_row = part * params.block_rows
    while first_row < params.n_rows and not is_cancelled(work):
        n_tiles, start, stop = init_block(params, work, entry, head, first_row)
        start -= start % params.key_block
        for index in range(n_tiles):
            load_queries(params, work, tile_at(work, index))
        _pass_over_keys(args, work, part, n_tiles, start, stop, False)
        for index in range(n_tiles):
            _finalize(args, work, tile_at(work, index))
        _pass_over_keys(args, work, part, n_tiles, start, stop, True)
        for index in range(n_tiles if args.entropy.address else 0):
            _write_tile(args, tile_at(work, index))
        first_row += args.parts * params.block_rows


kernel = worker(_allocate, _run_job)
