"""Backward. The weights P are recomputed tile by tile from each row's stats. With delta = O · dO:

    dV += Pᵀ dO        dS = P * (dO Vᵀ - delta)        dQ += dS K        dK += dSᵀ Q

dQ keeps a query in each lane. dK and dV have the head size in their lanes, so they read Q and dO
untransposed, in panels as wide as a row. schedule.py says why no two jobs add to the same place.
"""

from math import exp as scalar_exp
from math import inf
from typing import Any

from headwise.backends.cpu.abi import Backward, Call, Operand
from headwise.backends.cpu.jit.elementary import exp
from headwise.backends.cpu.jit.pointers import Rows, Scalars, at, full
from headwise.backends.cpu.jit.routines import inlined, routine, separate
from headwise.backends.cpu.jit.simd import fma, where
from headwise.backends.cpu.kernels.dropout import write_gains
from headwise.backends.cpu.kernels.gemm import matmul, matmul_transposed
from headwise.backends.cpu.kernels.jobs import worker
from headwise.backends.cpu.kernels.mask import visible_keys
from headwise.backends.cpu.kernels.operands import (
    all_finite,
    fill,
    locate,
    round_up,
    transpose,
    write_row,
    zero_non_finite,
)
from headwise.backends.cpu.kernels.scores import EMPTY, FULL, block_keys, open_block, score_tile
from headwise.backends.cpu.kernels.softmax import finite_top
from headwise.backends.cpu.kernels.tiles import (
    Tile,
    Work,
    gather,
    key_address,
    load_queries,
    open_work,
    padded,
    read_keys,
    scatter,
    tile_at,
    wish_keys,
)

RECORD = Backward

# dO Vᵀ and delta nearly cancel, so they are summed in short runs, which round less than a long one.
_RUN = 32


@inlined
def _panel_rows(call: Call, d: int) -> int:
    return round_up(padded(d), call.rows.lanes)


@inlined
def _tile_parts(call: Call, tile: Tile) -> tuple[Rows, Rows, Rows, Rows, Rows]:
    """delta, dO and dQ with a query in each lane, then the panels of Q and of dO."""
    d_out = tile.own + 1
    dq = d_out + _panel_rows(call, call.d_v)
    q_panels = dq + padded(call.d_k)
    return tile.own, d_out, dq, q_panels, q_panels + _panel_rows(call, call.d_k)


@inlined
def _panels(call: Call, d: int) -> int:
    return (d + call.rows.lanes - 1) // call.rows.lanes


@inlined
def _work_parts(call: Call, work: Work) -> tuple[Rows, Rows, Rows, Rows]:
    """dS, softcap's slopes, and the panels of dK and dV for one block of keys."""
    block = padded(call.key_block)
    dk = work.own + 2 * block
    return work.own, work.own + block, dk, dk + _panels(call, call.d_k) * block


@inlined
def _open_scratch(args: Backward) -> Any:
    call = args.call
    tile_rows = 1 + 2 * _panel_rows(call, call.d_v) + padded(call.d_k) + _panel_rows(call, call.d_k)
    blocks = 2 + _panels(call, call.d_k) + _panels(call, call.d_v)
    return open_work(call, tile_rows, blocks * padded(call.key_block))


@routine
def _to_panels(panels: Rows, columns: Rows, d: int) -> None:
    """Panel p has a row for each query, holding its columns from p * lanes on."""
    lanes = panels.lanes
    fill(panels + (d - 1) // lanes * lanes, lanes if d else 0, 0.0)
    fill(columns + d, padded(d) - d, 0.0)
    for first in range((d + lanes - 1) // lanes):
        width = min(lanes, d - first * lanes)
        transpose(panels + first * lanes, lanes, columns + first * lanes, lanes, width, lanes)


@routine
def _load_tile(args: Backward, work: Work, tile: Tile) -> None:
    call = args.call
    delta, d_out, dq, q_panels, d_out_panels = _tile_parts(call, tile)
    gather(call, work, tile, work.spare, args.stats, 0, 2)
    empty = (work.spare[0] == -inf) & (work.spare[1] == 0)
    tile.top[0] = finite_top(work.spare[0])
    for lane in range(tile.top.lanes):  # tile.total holds the inverse of the sum
        tile.total.scalars[lane] = scalar_exp(-(work.spare + 1).scalars[lane])

    out = d_out_panels  # not needed yet
    gather(call, work, tile, out, args.out, 0, call.d_v)
    gather(call, work, tile, d_out, args.d_out, 0, call.d_v)
    total = full(delta, 0)
    for run in range(_runs(call.d_v)):  # in dO Vᵀ's order, so dS is 0 where one key has it all
        part = full(delta, 0)
        for i in range(run * _RUN, min((run + 1) * _RUN, call.d_v)):
            d_out[i] = where(empty, 0, d_out[i])
            part = fma(out[i], d_out[i], part)
        total += part
    if args.d_lse.address:
        gather(call, work, tile, work.spare, args.d_lse, 0, 1)
        total = total - work.spare[0]
    delta[0] = total

    load_queries(call, work, tile)
    # A NaN that takes part spreads through dS. One that does not must not spread through 0 * NaN.
    for i in range(call.d_k):
        dq[i] = where(tile.q[i] - tile.q[i] == 0, tile.q[i], 0)
    _to_panels(q_panels, dq, call.d_k)
    _to_panels(d_out_panels, d_out, call.d_v)
    fill(dq, call.d_k, 0.0)


@inlined
def _runs(d: int) -> int:
    return max(1, (d + _RUN - 1) // _RUN)


@inlined
def _multiply_values(call: Call, work: Work, tile: Tile, values: Scalars, n: int) -> None:
    """dO Vᵀ, into the rows of dS."""
    out, d_out, pitch = _work_parts(call, work)[0], _tile_parts(call, tile)[1], work.value_pitch
    for run in range(_runs(call.d_v)):
        i, keep = run * _RUN, work.keep if run else at(out, 0)
        depth = min(_RUN, call.d_v - i)
        matmul(out, keep, values + i, pitch, n, depth, d_out + i, tile.size, work.wishes)


@separate
def _score_gradients(call: Call, work: Work, tile: Tile, key: int, n: int, kind: int) -> None:
    """Scores become the weights that met the values, and dO Vᵀ becomes dS."""
    scores, gains, d_scores = work.scores, work.spare, _work_parts(call, work)[0]
    top, inverse, delta = tile.top[0], tile.total[0], tile.own[0]
    dropping = call.drop_threshold >= 0
    if kind == FULL and not dropping:
        for j in range(n):
            scores[j] = weight = exp(scores[j] - top) * inverse
            d_scores[j] = weight * (d_scores[j] - delta)
        return
    if dropping:
        write_gains(call, tile, gains, key, n)
    else:
        fill(gains, n, 1.0)
    for j in range(n):
        hidden, weight = scores[j] == -inf, exp(scores[j] - top) * inverse
        d_scores[j] = where(hidden, 0, weight * (d_scores[j] * gains[j] - delta))
        scores[j] = where(hidden, 0, weight * gains[j])


@routine
def _add_to_keys(
    call: Call, work: Work, tile: Tile, sums: Rows, factors: Rows, n: int, panels: Rows, d: int
) -> None:
    """sums[j] += the sum over the tile's queries i of factors[j][i] * panels[i]."""
    lanes = sums.lanes
    for p in range(_panels(call, d)):
        out, panel, width = sums + p * padded(call.key_block), panels + p * lanes, d - p * lanes
        matmul(out, work.keep, factors.scalars, lanes, n, tile.size, panel, width, work.wishes)


@routine
def _write_key_sums(
    call: Call, work: Work, x: Operand, sums: Rows, first: int, count: int, d: int
) -> None:
    base = key_address(call, tile_at(work, 0), x, first)
    for j in range(count):
        for p in range(_panels(call, d)):
            work.staging[p] = sums[p * padded(call.key_block) + j]
        write_row(x, base + j * x.row_step, work.staging, d, True)


@inlined
def _run_block(args: Backward, work: Work, n_tiles: int, first: int, count: int) -> None:
    call = args.call
    d_k, d_v, key_pitch, value_pitch = call.d_k, call.d_v, work.key_pitch, work.value_pitch
    d_scores, cap_slopes, dk, dv = _work_parts(call, work)
    read_keys(call, tile_at(work, 0), work.keys, key_pitch, call.k, first, count, d_k)
    read_keys(call, tile_at(work, 0), work.values, value_pitch, call.v, first, count, d_v)
    finite_keys = work.keys.scalars
    if not all_finite(work.keys, key_pitch, count, d_k):
        finite_keys = work.blanked.scalars
        zero_non_finite(finite_keys, work.keys.scalars, count * key_pitch)
    fill(dk, (_panels(call, d_k) + _panels(call, d_v)) * padded(call.key_block), 0.0)
    work.keep[0] = 1
    for index in range(n_tiles):
        tile = tile_at(work, index)
        # This block's gradients are written at its end, and the job's next block is read.
        wish_keys(call, work, args.dk, args.dv, first, index, n_tiles)
        wish_keys(call, work, call.k, call.v, first + args.parts * call.key_block, index, n_tiles)
        key, n = visible_keys(call, tile, first, first + count)
        kind, skip = score_tile(call, work, tile, first, key, n, cap_slopes), key - first
        if kind == EMPTY:
            continue
        _, _, dq, q_panels, d_out_panels = _tile_parts(call, tile)
        _multiply_values(call, work, tile, work.values.scalars + skip * value_pitch, n)
        _score_gradients(call, work, tile, key, n, kind)
        _add_to_keys(call, work, tile, dv + skip, work.scores, n, d_out_panels, d_v)
        if args.d_bias.address:
            scatter(call, work, tile, args.d_bias, key * args.d_bias.column_step, d_scores, n, True)
        for j in range(n if call.softcap else 0):
            d_scores[j] = where(d_scores[j] == 0, 0, d_scores[j] * cap_slopes[j])
        keys = finite_keys + skip * key_pitch
        matmul_transposed(dq, work.keep, keys, key_pitch, d_k, n, d_scores, tile.size, work.wishes)
        _add_to_keys(call, work, tile, dk + skip, d_scores, n, q_panels, d_k)
    _write_key_sums(call, work, args.dk, dk, first, count, d_k)
    _write_key_sums(call, work, args.dv, dv, first, count, d_v)


@inlined
def _run_rows(args: Backward, work: Work, stream: int, first_row: int, key_hand: int) -> None:
    call = args.call
    entry, kv_head = divmod(stream, call.heads // call.group)
    n_tiles, start, stop = open_block(call, work, entry, kv_head * call.group, first_row)
    block = start // call.key_block
    block += (key_hand - block) % args.parts
    if args.round and block * call.key_block >= stop:
        return
    for index in range(n_tiles):
        _load_tile(args, work, tile_at(work, index))
    while block * call.key_block < stop:
        start = block * call.key_block
        first, count = block_keys(call, work, n_tiles, start, min(start + call.key_block, stop))
        if count:
            _run_block(args, work, n_tiles, first, count)
        block += args.parts
    for index in range(n_tiles):
        tile = tile_at(work, index)
        delta, _, dq, _, _ = _tile_parts(call, tile)
        for i in range(call.d_k):
            dq[i] = dq[i] * call.scale
        scatter(call, work, tile, args.dq, 0, dq, call.d_k, args.round > 0)
        if not args.round:
            scatter(call, work, tile, args.delta, 0, delta, 1, False)


@routine
def _zero_keys(args: Backward, work: Work, x: Operand, stream: int, hand: int, d: int) -> None:
    call = args.call
    entry, kv_head = divmod(stream, call.heads // call.group)
    base, start = locate(call, x, entry, kv_head), hand * call.key_block
    fill(work.staging, _panels(call, d), 0.0)
    while start < call.n_k:
        for key in range(start, min(start + call.key_block, call.n_k)):
            write_row(x, base + key * x.row_step, work.staging, d, False)
        start += args.parts * call.key_block


@inlined
def _run_job(args: Backward, work: Work, job: int) -> None:
    call = args.call
    team, hand = divmod(job, args.parts)
    for member in range(args.team_size):
        stream = at(work.keep.scalars.int64, args.teams)[team * args.team_size + member]
        if not args.round:
            _zero_keys(args, work, args.dk, stream, hand, call.d_k)
            _zero_keys(args, work, args.dv, stream, hand, call.d_v)
        for turn in range((call.n_rows - 1) // (call.block_rows * args.parts) + 1):
            # Dealt back and forth, so that under a causal mask every hand has equal work.
            block = turn * args.parts + (args.parts - 1 - hand if turn % 2 else hand)
            if block * call.block_rows < call.n_rows:
                key_hand = (hand + args.round) % args.parts
                _run_rows(args, work, stream, block * call.block_rows, key_hand)


kernel = worker(_open_scratch, _run_job)
