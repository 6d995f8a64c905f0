"""The online softmax: each lane's running maximum and sum, one block of keys at a time."""

from math import inf, log

from ..abi import Operand, Params
from ..jit.elementary import exp
from ..jit.pointers import Rows, at, full
from ..jit.routines import inlined, routine, separate
from ..jit.simd import Vec, fma, maximum, where
from .operands import locate
from .tiles import Tile, Workspace, gather, lane_offset


@inlined
def safe_max(row_max: Vec) -> Vec:
    """What to subtract from scores. For a lane that has seen nothing, -inf would give NaN."""
    return where(row_max == -inf, 0, row_max)


@separate
def online_softmax(tile: Tile, scores: Rows, n: int, rescale: Rows) -> None:
    """Scores become exp(score - row_max). `rescale` gets the correction for earlier sums."""
    row_max = other = old_max = tile.row_max[0]
    for pair in range(n // 2):
        row_max, other = maximum(scores[2 * pair], row_max), maximum(scores[2 * pair + 1], other)
    row_max = maximum(scores[n - 1], maximum(row_max, other))
    shift, row_sum = safe_max(row_max), full(scores, 0)
    for j in range(n):
        p = exp(scores[j] - shift)
        scores[j] = p
        row_sum += p
    correction = exp(old_max - shift)
    rescale[0], tile.row_max[0], tile.row_sum[0] = (
        correction,
        row_max,
        fma(tile.row_sum[0], correction, row_sum),
    )


@routine
def finalize_softmax(params: Params, work: Workspace, tile: Tile, with_sinks: bool) -> None:
    """Add the sinks. work.rescale gets the normalising factor, which is 0 for an empty row."""
    row_max, row_sum = tile.row_max[0], tile.row_sum[0]
    seen, share = row_sum != 0, full(tile.row_max, 1)
    if with_sinks and params.options.sinks.address:
        gather(params, work, tile, work.temp, params.options.sinks, 0, 1)
        sink = work.temp[0]
        tile.row_max[0] = maximum(sink, row_max)
        shift = safe_max(tile.row_max[0])
        # `exp` flushes at 2**-64, but far below a sink this one factor is the whole output.
        share, root = exp(row_max - shift), exp((row_max - shift) * 0.5)
        share = where(share == 0, root * root, share)
        tile.row_sum[0] = row_sum = fma(row_sum, share, exp(sink - shift))
    work.rescale[0] = where(seen, share / row_sum, 0)


@routine
def write_stats(params: Params, tile: Tile, stats: Operand, skip: int) -> None:
    base = locate(params, stats, tile.entry, 0) + skip
    for lane in range(tile.size):
        pair = at(tile.row_max.scalars, base + lane_offset(tile, stats, lane))
        row_sum = tile.row_sum.scalars[lane]
        pair[0], pair[1] = tile.row_max.scalars[lane], log(row_sum) if row_sum != 0 else 0
