"""The online softmax: each lane's running maximum and sum, one block of keys at a time."""

from math import inf, log

from ..abi import Operand, Params
from ..jit.elementary import exp
from ..jit.pointers import Rows, at, full, on_stack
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
    wide, old_max = scores.wide, tile.row_max[0]
    together = wide.lanes // scores.lanes  # more than one key only in decode's narrow tiles
    count, parts = (n + together - 1) // together, on_stack(wide, 1)
    for j in range(n, count * together):
        scores[j] = -inf
    highest = other = full(wide, -inf)
    for pair in range(count // 2):
        highest, other = maximum(wide[2 * pair], highest), maximum(wide[2 * pair + 1], other)
    parts[0], row_max = maximum(wide[count - 1], maximum(highest, other)), old_max
    for j in range(together):
        row_max = maximum(at(scores, parts)[j], row_max)
    shift = safe_max(row_max)
    for j in range(together):
        at(scores, parts)[j] = shift
    shifts, sums = parts[0], full(wide, 0)
    for j in range(count):
        p = exp(wide[j] - shifts)
        wide[j] = p
        sums += p
    parts[0] = sums
    # Folding by halves gives the same bits wherever in a register the first key lies.
    while together > 1:
        together >>= 1
        for j in range(together):
            at(scores, parts)[j] += at(scores, parts)[j + together]
    row_sum = at(scores, parts)[0]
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
