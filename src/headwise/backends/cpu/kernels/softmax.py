"""The online softmax: each lane's largest score and sum of powers, one block of keys at a time."""

from math import inf, log

from headwise.backends.cpu.abi import Call, Operand
from headwise.backends.cpu.jit.elementary import exp
from headwise.backends.cpu.jit.pointers import Rows, at, full
from headwise.backends.cpu.jit.routines import inlined, routine, separate
from headwise.backends.cpu.jit.simd import Vec, fma, maximum, where
from headwise.backends.cpu.kernels.operands import locate
from headwise.backends.cpu.kernels.tiles import Tile, Work, gather, lane_offset


@inlined
def finite_top(top: Vec) -> Vec:
    """What to subtract from scores. For a lane that has seen nothing, -inf would give NaN."""
    return where(top == -inf, 0, top)


@separate
def absorb(tile: Tile, scores: Rows, n: int, keep: Rows) -> None:
    """Turn scores into powers. `keep` gets the factor by which earlier sums now shrink."""
    top = other = old_top = tile.top[0]
    for pair in range(n // 2):
        top, other = maximum(scores[2 * pair], top), maximum(scores[2 * pair + 1], other)
    top = maximum(scores[n - 1], maximum(top, other))
    shift, total = finite_top(top), full(scores, 0)
    for j in range(n):
        power = exp(scores[j] - shift)
        scores[j] = power
        total += power
    shrink = exp(old_top - shift)
    keep[0], tile.top[0], tile.total[0] = shrink, top, fma(tile.total[0], shrink, total)


@routine
def close_rows(call: Call, work: Work, tile: Tile, with_sinks: bool) -> None:
    """Add the sinks. work.keep gets what turns powers into weights: 0 for a row with no key."""
    top, total = tile.top[0], tile.total[0]
    seen, share = total != 0, full(tile.top, 1)
    if with_sinks and call.sinks.address:
        gather(call, work, tile, work.spare, call.sinks, 0, 1)
        sink = work.spare[0]
        tile.top[0] = maximum(sink, top)
        shift = finite_top(tile.top[0])
        share = exp(top - shift)
        tile.total[0] = total = fma(total, share, exp(sink - shift))
    work.keep[0] = where(seen, share / total, 0)


@routine
def write_stats(call: Call, tile: Tile, stats: Operand, skip: int) -> None:
    base = locate(call, stats, tile.entry, 0) + skip
    for lane in range(tile.size):
        pair, total = (
            at(tile.top.scalars, base + lane_offset(tile, stats, lane)),
            tile.total.scalars[lane],
        )
        pair[0], pair[1] = tile.top.scalars[lane], log(total) if total != 0 else 0
