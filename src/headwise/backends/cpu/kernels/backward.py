"""Backward. The weights P are recomputed tile by tile from each row's stats. With delta = O · dO:

    dV += Pᵀ dO        dS = P * (dO Vᵀ - delta)        dQ += dS K        dK += dSᵀ Q

dQ keeps a query in each lane. dK and dV have the head size in their lanes, so they read Q and dO
untransposed, in panels as wide as a row. schedule.py says why no two jobs add to the same place.
"""

from math import exp as scalar_exp
from math import inf
from typing import Any

from ..abi import BackwardArgs, Operand, Params
from ..jit.bfloat16 import if_paired
from ..jit.elementary import exp
from ..jit.pointers import Rows, Scalars, at, full
from ..jit.routines import inlined, routine, separate
from ..jit.simd import any_lane, fma, where
from . import paired_backward, pairs
from .dropout import write_dropout_mask
from .functions import differentiate_score_mod
from .gemm import gemm, gemm_transposed
from .jobs import is_cancelled, worker
from .keys import key_run, prefetch_keys, read_keys
from .mask import visible_keys
from .operands import (
    all_finite,
    fill,
    locate,
    read_rows,
    round_up,
    transpose,
    write_row,
    zero_non_finite,
)
from .scores import (
    EMPTY,
    FULL,
    block_keys,
    head_product,
    init_block,
    next_block,
    scale_product,
    score_tile,
)
from .softmax import safe_max
from .tiles import (
    Tile,
    Workspace,
    allocate_workspace,
    gather,
    lane_offset,
    load_queries,
    padded,
    scatter,
    tile_at,
)

ARGS = BackwardArgs

# dO Vᵀ and delta nearly cancel, so they are summed in short chunks, which round less.
_CHUNK, _SHORT_CHUNK = 32, 8
_FINITE, _NOT_FINITE = range(2)  # a tile's stage: whether its panels of dO hold all of it

_load_queries = if_paired(paired_backward.load_queries, load_queries)
_read_keys = if_paired(pairs.read_head_pairs, read_keys)
_reorder_delta = if_paired(paired_backward.sum_delta)
_pair_tile = if_paired(paired_backward.pair_tile)


@inlined
def _panel_rows(params: Params, d: int) -> int:
    return round_up(padded(d), params.rows.lanes)


@inlined
def _tile_parts(params: Params, tile: Tile) -> tuple[Rows, Rows, Rows, Rows, Rows]:
    """delta with d_lse, dO and dQ with a query in each lane, then the panels of Q and of dO."""
    d_out = tile.extra + 2
    dq = d_out + _panel_rows(params, params.d_v)
    q_panels = dq + padded(params.d_k)
    return tile.extra, d_out, dq, q_panels, q_panels + _panel_rows(params, params.d_k)


@inlined
def _panels(params: Params, d: int) -> int:
    return (d + params.rows.lanes - 1) // params.rows.lanes


@inlined
def _work_parts(params: Params, work: Workspace) -> tuple[Rows, Rows, Rows, Rows]:
    """dS, softcap's derivative, and the panels of dK and dV for one block of keys."""
    block = padded(params.key_block)
    dk = work.extra + 2 * block
    return work.extra, work.extra + block, dk, dk + _panels(params, params.d_k) * block


@inlined
def _allocate(args: BackwardArgs) -> Any:
    params = args.params
    tile_rows = (
        2
        + 2 * _panel_rows(params, params.d_v)
        + padded(params.d_k)
        + _panel_rows(params, params.d_k)
    )
    blocks = 2 + _panels(params, params.d_k) + _panels(params, params.d_v)
    return allocate_workspace(params, tile_rows, blocks * padded(params.key_block))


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
def _load_tile(args: BackwardArgs, work: Workspace, tile: Tile) -> None:
    params = args.params
    delta, d_out, dq, q_panels, d_out_panels = _tile_parts(params, tile)
    gather(params, work, tile, work.temp, args.stats, 0, 2)
    empty = (work.temp[0] == -inf) & (work.temp[1] == 0)
    tile.row_max[0] = safe_max(work.temp[0])
    for lane in range(tile.row_max.lanes):  # tile.row_sum holds the inverse of the sum
        tile.row_sum.scalars[lane] = scalar_exp(-(work.temp + 1).scalars[lane])

    out = d_out_panels  # not needed yet
    gather(params, work, tile, out, args.out, 0, params.d_v)
    gather(params, work, tile, d_out, args.d_out, 0, params.d_v)
    total = full(delta, 0)
    # In dO Vᵀ's order, so that dS is 0 where one key has all the weight.
    for chunk in range((params.d_v + _CHUNK - 1) // _CHUNK):
        part = full(delta, 0)
        for i in range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, params.d_v)):
            d_out[i] = where(empty, 0, d_out[i])
            part = fma(out[i], d_out[i], part)
        total += part
    delta[0], delta[1] = total, 0
    _reorder_delta(delta, out, d_out, params.d_v)
    if args.d_lse.address:
        gather(params, work, tile, work.temp, args.d_lse, 0, 1)
        delta[1] = work.temp[0]

    _load_queries(params, work, tile)
    # A NaN that takes part spreads through dS. One that does not must not spread through 0 * NaN.
    for i in range(params.d_k):
        dq[i] = where(tile.q[i] - tile.q[i] == 0, tile.q[i], 0)
    _to_panels(q_panels, dq, params.d_k)
    _to_panels(d_out_panels, d_out, params.d_v)
    tile.stage = _FINITE
    if any_lane(total - total != 0):
        tile.stage, panels = _NOT_FINITE, d_out_panels.scalars
        zero_non_finite(panels, panels, _panels(params, params.d_v) * d_out.lanes * d_out.lanes)
    _pair_tile(tile, tile.q, q_panels, params.d_k)
    _pair_tile(tile, d_out, d_out_panels, params.d_v)
    fill(dq, params.d_k, 0.0)


@separate
def _score_gradients(
    args: BackwardArgs, work: Workspace, tile: Tile, values: Scalars, key: int, n: int, kind: int
) -> None:
    """Scores become the weights after dropout, and dS is computed from dO Vᵀ."""
    params, scores, drop_mask = args.params, work.scores, work.temp
    d_scores, d_out = _work_parts(params, work)[0], _tile_parts(params, tile)[1]
    whole_rows = args.has_all_keys != 0 and n == tile.stop - tile.start
    chunk, pitch = _SHORT_CHUNK if whole_rows else _CHUNK, work.value_pitch
    head_product(d_scores, values, pitch, n, params.d_v, chunk, d_out, tile.size, work.prefetches)
    row_max, inverse, delta, d_lse = tile.row_max[0], tile.row_sum[0], tile.extra[0], tile.extra[1]
    dropping = params.dropout.threshold >= 0
    if kind == FULL and not dropping and not whole_rows:
        for j in range(n):
            scores[j] = weight = exp(scores[j] - row_max) * inverse
            d_scores[j] = weight * (d_scores[j] - delta + d_lse)
        return
    # delta comes from the rounded output, so it does not quite cancel against dO Vᵀ. With every
    # key at hand, the sum of P * (dO Vᵀ - delta) should be 0, and what it holds is delta's error.
    error = full(scores, 0)
    if whole_rows and params.options.sinks.address:
        gather(params, work, tile, work.temp, params.options.sinks, 0, 1)
        error = error - exp(work.temp[0] - row_max) * inverse * delta
    if dropping:
        write_dropout_mask(params, tile, drop_mask, key, n)
    else:
        fill(drop_mask, n, 1.0)
    for j in range(n):
        hidden = scores[j] == -inf
        scores[j] = weight = where(hidden, 0, exp(scores[j] - row_max) * inverse)
        d_scores[j] = centred = where(hidden, 0, fma(d_scores[j], drop_mask[j], 0 - delta))
        error = fma(weight, centred, error)
    shift = d_lse - error if whole_rows else d_lse
    for j in range(n):
        d_scores[j] = where(scores[j] == 0, d_scores[j] * 0, scores[j] * (d_scores[j] + shift))
        scores[j] = scores[j] * drop_mask[j]


@routine
def _add_floats_to_keys(
    params: Params,
    work: Workspace,
    tile: Tile,
    sums: Rows,
    factors: Rows,
    n: int,
    panels: Rows,
    d: int,
) -> None:
    """sums[j] += the sum over the tile's queries i of factors[j][i] * panels[i]."""
    lanes = sums.lanes
    for p in range(_panels(params, d)):
        out, panel, width = sums + p * padded(params.key_block), panels + p * lanes, d - p * lanes
        gemm(out, work.rescale, factors.scalars, lanes, n, tile.size, panel, width, work.prefetches)


@separate
def _add_non_finite_d_out(
    args: BackwardArgs, work: Workspace, tile: Tile, dv: Rows, n: int
) -> None:
    """Add to dV what the panels left out, so that it reaches only the keys that a query weighs."""
    params, x = args.params, args.d_out
    base = locate(params, x, tile.entry, 0)
    for lane in range(tile.size):
        read_rows(work.staging, 0, x, base + lane_offset(tile, x, lane), 0, 1, params.d_v)
        for p in range(_panels(params, params.d_v)):
            row, sums = work.staging[p], dv + p * padded(params.key_block)
            left_out = where(row - row == 0, 0, row)
            for j in range(n):
                if (work.scores + j).scalars[lane] != 0:
                    sums[j] += left_out


@inlined
def _finite_floats(params: Params, work: Workspace, first: int, count: int) -> Scalars:
    """The block of keys for dS K, with non-finite values zeroed."""
    if all_finite(work.keys, work.key_pitch, count, params.d_k):
        return work.keys.scalars
    zero_non_finite(work.cleaned.scalars, work.keys.scalars, count * work.key_pitch)
    return work.cleaned.scalars


@inlined
def _add_floats_to_queries(
    params: Params,
    work: Workspace,
    tile: Tile,
    dq: Rows,
    d_scores: Rows,
    block: Scalars,
    first: int,
    count: int,
    key: int,
    n: int,
) -> None:
    """dQ += dS K for keys [key, key + n), where `block` holds keys [first, first + count)."""
    keys, pitch = block + (key - first) * work.key_pitch, work.key_pitch
    gemm_transposed(
        dq, work.rescale, keys, pitch, params.d_k, n, d_scores, tile.size, work.prefetches
    )


_add_to_keys = if_paired(paired_backward.add_to_keys, _add_floats_to_keys)
_finite_keys = if_paired(paired_backward.finite_keys, _finite_floats)
_add_to_queries = if_paired(paired_backward.add_to_queries, _add_floats_to_queries)


@routine
def _write_key_sums(
    params: Params, work: Workspace, x: Operand, sums: Rows, first: int, count: int, d: int
) -> None:
    base, _ = key_run(params, tile_at(work, 0), x, first, count)
    for j in range(count):
        for p in range(_panels(params, d)):
            work.staging[p] = sums[p * padded(params.key_block) + j]
        write_row(x, base + j * x.row_step, work.staging, d, True)


@inlined
def _run_block(args: BackwardArgs, work: Workspace, n_tiles: int, first: int, count: int) -> None:
    params = args.params
    d_k, d_v, key_pitch, value_pitch = params.d_k, params.d_v, work.key_pitch, work.value_pitch
    d_scores, d_softcap, dk, dv = _work_parts(params, work)
    _read_keys(params, tile_at(work, 0), work.keys, key_pitch, params.k, first, count, d_k)
    _read_keys(params, tile_at(work, 0), work.values, value_pitch, params.v, first, count, d_v)
    finite_keys = _finite_keys(params, work, first, count)
    fill(dk, (_panels(params, d_k) + _panels(params, d_v)) * padded(params.key_block), 0.0)
    work.rescale[0] = 1
    for index in range(n_tiles):
        tile = tile_at(work, index)
        # This block's gradients are written at its end, and the job's next block is read.
        prefetch_keys(params, work, args.dk, args.dv, first, index, n_tiles)
        prefetch_keys(
            params, work, params.k, params.v, first + args.parts * params.key_block, index, n_tiles
        )
        key, n = visible_keys(params, tile, first, first + count)
        kind, skip = score_tile(params, work, tile, first, key, n, d_softcap), key - first
        if kind == EMPTY:
            continue
        _, _, dq, q_panels, d_out_panels = _tile_parts(params, tile)
        _score_gradients(args, work, tile, work.values.scalars + skip * value_pitch, key, n, kind)
        _add_to_keys(params, work, tile, dv + skip, work.scores, n, d_out_panels, d_v)
        if tile.stage == _NOT_FINITE:
            _add_non_finite_d_out(args, work, tile, dv + skip, n)
        if args.d_bias.address:
            scatter(
                params, work, tile, args.d_bias, key * args.d_bias.column_step, d_scores, n, True
            )
        for j in range(n if params.options.softcap else 0):
            d_scores[j] = where(d_scores[j] == 0, 0, d_scores[j] * d_softcap[j])
        differentiate_score_mod(params, work, tile, key, n, d_scores)
        _add_to_queries(params, work, tile, dq, d_scores, finite_keys, first, count, key, n)
        _add_to_keys(params, work, tile, dk + skip, d_scores, n, q_panels, d_k)
    scale_product(params, dk, _panels(params, d_k) * padded(params.key_block))
    _write_key_sums(params, work, args.dk, dk, first, count, d_k)
    _write_key_sums(params, work, args.dv, dv, first, count, d_v)


@inlined
def _run_rows(
    args: BackwardArgs, work: Workspace, batch_head: int, first_row: int, key_part: int
) -> None:
    params = args.params
    entry, kv_head = divmod(batch_head, params.heads // params.group)
    n_tiles, start, stop = init_block(params, work, entry, kv_head * params.group, first_row)
    block, step = start // params.key_block, args.parts * params.key_block
    start = (block + (key_part - block) % args.parts) * params.key_block
    if args.round and start >= stop:
        return
    for index in range(n_tiles):
        _load_tile(args, work, tile_at(work, index))
    while start < stop:
        first, count = block_keys(params, work, n_tiles, start, min(start + params.key_block, stop))
        if count:
            _run_block(args, work, n_tiles, first, count)
        start = next_block(params, work, n_tiles, start + step, stop, step)
    for index in range(n_tiles):
        tile = tile_at(work, index)
        delta, _, dq, _, _ = _tile_parts(params, tile)
        for i in range(params.d_k):
            dq[i] = dq[i] * params.options.scale
        scatter(params, work, tile, args.dq, 0, dq, params.d_k, args.round > 0)
        if not args.round:
            delta[0] = delta[0] - delta[1]
            scatter(params, work, tile, args.delta, 0, delta, 1, False)


@routine
def _zero_keys(
    args: BackwardArgs, work: Workspace, x: Operand, batch_head: int, part: int, d: int
) -> None:
    params = args.params
    entry, kv_head = divmod(batch_head, params.heads // params.group)
    base, start = locate(params, x, entry, kv_head), part * params.key_block
    fill(work.staging, _panels(params, d), 0.0)
    while start < params.n_k and not is_cancelled(work):
        for key in range(start, min(start + params.key_block, params.n_k)):
            write_row(x, base + key * x.row_step, work.staging, d, False)
        start += args.parts * params.key_block


@inlined
def _run_job(args: BackwardArgs, work: Workspace, job: int) -> None:
    params = args.params
    group, part = divmod(job, args.parts)
    work.job = job
    for member in range(args.group_size):
        batch_head = at(work.rescale.scalars.int64, args.groups)[group * args.group_size + member]
        if not args.round:
            _zero_keys(args, work, args.dk, batch_head, part, params.d_k)
            _zero_keys(args, work, args.dv, batch_head, part, params.d_v)
        for turn in range((params.n_rows - 1) // (params.block_rows * args.parts) + 1):
            # Round-robin, back and forth, so that under a causal mask every part has equal work.
            block = turn * args.parts + (args.parts - 1 - part if turn % 2 else part)
            if block * params.block_rows < params.n_rows and not is_cancelled(work):
                key_part = (part + args.round) % args.parts
                _run_rows(args, work, batch_head, block * params.block_rows, key_part)


kernel = worker(_allocate, _run_job)
