"""Forward mode. The weights P are recomputed tile by tile from each row's stats, and

    dS = dQ Kᵀ + Q dKᵀ        mean = dS averaged by P        sums = (P * (dS - mean)) V + P dV

Without sinks, these are the tangents of the logsumexp and of the output. Subtracting mean * O at
the end would cancel, so the mean is a running one, and the sums are corrected when it moves.
"""

from math import exp as scalar_exp
from math import inf
from typing import Any

from ..abi import JvpArgs, Operand, Params
from ..jit.elementary import exp
from ..jit.pointers import Rows, Scalars, at, full
from ..jit.routines import inlined, routine, separate
from ..jit.simd import fma, where
from .dropout import write_dropout_mask
from .functions import differentiate_score_mod
from .gemm import gemm, gemm_transposed
from .jobs import worker
from .keys import read_keys
from .mask import visible_keys
from .non_finite import add_non_finite_values, read_finite_values
from .operands import all_finite, fill
from .scores import EMPTY, block_keys, init_block, next_block, score_tile
from .softmax import safe_max
from .tiles import (
    Tile,
    Workspace,
    allocate_workspace,
    fold_period,
    gather,
    load_queries,
    padded,
    scatter,
    tile_at,
)

ARGS = JvpArgs


@inlined
def _tile_parts(params: Params, tile: Tile) -> tuple[Rows, Rows, Rows, Rows]:
    """The mean with the weight behind it, dQ, the sums and P V, with a query in each lane."""
    sums = tile.extra + 2 + padded(params.d_k)
    return tile.extra, tile.extra + 2, sums, sums + padded(params.d_v)


@inlined
def _totals(params: Params, tile: Tile) -> tuple[Rows, Rows, Rows]:
    """The mean with its weight, the sums and P V, over the keys that have been folded."""
    mean = _tile_parts(params, tile)[3] + padded(params.d_v)
    return mean, mean + 2, mean + 2 + padded(params.d_v)


@inlined
def _block_rows(params: Params, d: int) -> int:
    """Room for a block of keys or values, at any pitch that the workspace gives them."""
    return padded(params.key_block) * (padded(d) + 16) // params.rows.lanes


@inlined
def _work_parts(params: Params, work: Workspace) -> tuple[Rows, Rows, Rows, Rows]:
    """dS, softcap's derivative, and one block of dK and of dV."""
    block = padded(params.key_block)
    dk = work.extra + 2 * block
    return work.extra, work.extra + block, dk, dk + _block_rows(params, params.d_k)


@inlined
def _allocate(args: JvpArgs) -> Any:
    params = args.params
    blocks = _block_rows(params, params.d_k) + _block_rows(params, params.d_v)
    tile_rows = padded(params.d_k) + 2 * (2 + 2 * padded(params.d_v))
    return allocate_workspace(params, tile_rows, 2 * padded(params.key_block) + blocks)


@inlined
def _load_tile(args: JvpArgs, work: Workspace, tile: Tile) -> None:
    params = args.params
    mean, dq, sums, _ = _tile_parts(params, tile)
    gather(params, work, tile, work.temp, args.stats, 0, 2)
    tile.row_max[0] = safe_max(work.temp[0])
    for lane in range(tile.row_max.lanes):  # tile.row_sum holds the inverse of the sum
        tile.row_sum.scalars[lane] = scalar_exp(-(work.temp + 1).scalars[lane])
    load_queries(params, work, tile)
    if args.dq.address:
        gather(params, work, tile, dq, args.dq, 0, params.d_k)
        for i in range(params.d_k):
            dq[i] = dq[i] * params.options.scale
    mean[0], mean[1] = 0, 0
    fill(sums, 2 + 4 * padded(params.d_v), 0.0)  # and the totals


@routine
def _fold(params: Params, tile: Tile) -> None:
    """Add the running sums to the totals, both moved to their joint mean, and start them again."""
    running, _, sums, out = _tile_parts(params, tile)
    folded, total_sums, total_out = _totals(params, tile)
    share = folded[1] + running[1]
    mean = where(share == 0, 0, fma(running[0] - folded[0], running[1] / share, folded[0]))
    for i in range(params.d_v):
        moved = fma(folded[0] - mean, total_out[i], (running[0] - mean) * out[i])
        total_sums[i] += sums[i] + moved
        total_out[i] += out[i]
    folded[0], folded[1], running[0], running[1] = mean, share, 0, 0
    fill(sums, 2 * padded(params.d_v), 0.0)


@inlined
def _score_tangents(
    args: JvpArgs, work: Workspace, tile: Tile, skip: int, key: int, n: int
) -> None:
    params, pitch, queue = args.params, work.key_pitch, work.prefetches
    d_scores, d_softcap, dk, _ = _work_parts(params, work)
    if args.dq.address:
        keys, dq = work.keys.scalars + skip * pitch, _tile_parts(params, tile)[1]
        gemm(d_scores, at(dq, 0), keys, pitch, n, params.d_k, dq, tile.size, queue)
    else:
        fill(d_scores, n, 0.0)
    if args.dk.address:
        keys = dk.scalars + skip * pitch
        gemm(d_scores, work.rescale, keys, pitch, n, params.d_k, tile.q, tile.size, queue)
    differentiate_score_mod(params, work, tile, key, n, d_scores)
    for j in range(n if params.options.softcap else 0):
        d_scores[j] = d_scores[j] * d_softcap[j]
    if args.d_bias.address:
        gather(params, work, tile, work.temp, args.d_bias, key, n)
        for j in range(n):
            d_scores[j] += work.temp[j]


@separate
def _weigh(params: Params, work: Workspace, tile: Tile, key: int, n: int) -> None:
    """Scores become the weights, and dS their product with dS - mean, both after dropout."""
    scores, d_scores, drop_mask = work.scores, _work_parts(params, work)[0], work.temp
    row_max, inverse = tile.row_max[0], tile.row_sum[0]
    running, _, sums, out = _tile_parts(params, tile)
    total = share = full(scores, 0)
    for j in range(n):
        hidden = scores[j] == -inf
        scores[j] = weight = where(hidden, 0, exp(scores[j] - row_max) * inverse)
        d_scores[j] = tangent = where(hidden, 0, d_scores[j])
        total, share = fma(weight, tangent, total), share + weight
    share += running[1]
    mean = where(share == 0, 0, fma(running[0], running[1], total) / share)
    moved = running[0] - mean
    running[0], running[1] = mean, share
    for i in range(params.d_v):
        sums[i] = fma(moved, out[i], sums[i])
    for j in range(n):
        d_scores[j] = scores[j] * (d_scores[j] - mean)
    if params.dropout.threshold >= 0:
        write_dropout_mask(params, tile, drop_mask, key, n)
        for j in range(n):
            scores[j], d_scores[j] = scores[j] * drop_mask[j], d_scores[j] * drop_mask[j]


@routine
def _add_values(
    params: Params,
    work: Workspace,
    tile: Tile,
    sums: Rows,
    factors: Rows,
    x: Operand,
    copy: Scalars,
    key: int,
    n: int,
    finite: bool,
) -> None:
    """sums += factors times rows of `x`, which are also in `copy`. A factor of 0 adds nothing."""
    pitch, d_v = work.value_pitch, params.d_v
    values = copy if finite else read_finite_values(params, work, tile, x, key, n)
    gemm_transposed(sums, work.rescale, values, pitch, d_v, n, factors, tile.size, work.prefetches)
    if not finite:
        add_non_finite_values(params, work, tile, x, key, n, factors, sums)


@inlined
def _run_block(args: JvpArgs, work: Workspace, n_tiles: int, first: int, count: int) -> None:
    params, leader, pitch = args.params, tile_at(work, 0), work.value_pitch
    d_scores, d_softcap, dk, dv = _work_parts(params, work)
    read_keys(params, leader, work.keys, work.key_pitch, params.k, first, count, params.d_k)
    read_keys(params, leader, work.values, pitch, params.v, first, count, params.d_v)
    finite = all_finite(work.values, pitch, count, params.d_v)
    if args.dk.address:
        read_keys(params, leader, dk, work.key_pitch, args.dk, first, count, params.d_k)
    if args.dv.address:
        read_keys(params, leader, dv, pitch, args.dv, first, count, params.d_v)
        finite &= all_finite(dv, pitch, count, params.d_v)
    work.rescale[0] = 1
    for index in range(n_tiles):
        tile = tile_at(work, index)
        key, n = visible_keys(params, tile, first, first + count)
        if score_tile(params, work, tile, first, key, n, d_softcap) == EMPTY:
            continue
        _score_tangents(args, work, tile, key - first, key, n)
        _weigh(params, work, tile, key, n)
        skip = (key - first) * pitch
        _, _, sums, out = _tile_parts(params, tile)
        values, d_values = work.values.scalars + skip, dv.scalars + skip
        _add_values(params, work, tile, sums, d_scores, params.v, values, key, n, finite)
        _add_values(params, work, tile, out, work.scores, params.v, values, key, n, finite)
        if args.dv.address:
            _add_values(params, work, tile, sums, work.scores, args.dv, d_values, key, n, finite)


@inlined
def _run_job(args: JvpArgs, work: Workspace, job: int) -> None:
    """Later rows come first, as in forward."""
    params = args.params
    blocks = (params.n_rows + params.block_rows - 1) // params.block_rows
    turn, batch_head = divmod(job, args.n_jobs // blocks)
    entry, kv_head = divmod(batch_head, params.heads // params.group)
    first_row = (blocks - 1 - turn) * params.block_rows
    n_tiles, start, stop = init_block(params, work, entry, kv_head * params.group, first_row)
    for index in range(n_tiles):
        _load_tile(args, work, tile_at(work, index))
    start -= start % params.key_block
    while start < stop:
        first, count = block_keys(params, work, n_tiles, start, min(start + params.key_block, stop))
        if count:
            _run_block(args, work, n_tiles, first, count)
        later = next_block(params, work, n_tiles, start + params.key_block, stop, params.key_block)
        if later >= stop or later // fold_period(params) != start // fold_period(params):
            for index in range(n_tiles):
                _fold(params, tile_at(work, index))
        start = later
    for index in range(n_tiles):
        tile = tile_at(work, index)
        mean, sums, out = _totals(params, tile)
        for i in range(params.d_v):  # a factor that happens to be 0 must not hide a visible NaN
            sums[i] = fma(out[i], 0, sums[i])
        scatter(params, work, tile, args.sums, 0, sums, params.d_v, False)
        scatter(params, work, tile, args.d_lse, 0, mean, 1, False)


kernel = worker(_allocate, _run_job)
