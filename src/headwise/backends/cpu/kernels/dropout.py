"""The pattern of `headwise.dropout`, on lanes."""

from headwise.backends.cpu.abi import Call
from headwise.backends.cpu.jit.pointers import Rows, full
from headwise.backends.cpu.jit.routines import inlined, routine, separate
from headwise.backends.cpu.jit.simd import Vec, where
from headwise.backends.cpu.kernels.tiles import Tile
from headwise.core.dropout import GOLDEN, MULTIPLIERS, SHIFTS

_WORD = 0xFFFFFFFF


@inlined
def _mix(x: Vec) -> Vec:
    """For int32 lanes, or for a scalar that holds one word."""
    x = (x ^ (x >> SHIFTS[0])) * MULTIPLIERS[0] & _WORD
    x = (x ^ (x >> SHIFTS[1])) * MULTIPLIERS[1] & _WORD
    return x ^ (x >> SHIFTS[2])


@routine
def seed_lanes(call: Call, tile: Tile) -> None:
    stream = tile.heads.int32[0] + tile.entry * call.heads
    query = tile.queries.int32[0] + call.first_query
    tile.flips.int32[0] = _mix(_mix(stream + call.first_seed) + query)
    tile.shifts.int32[0] = _mix(_mix(query + call.second_seed) + stream)


@separate
def write_gains(call: Call, tile: Tile, gains: Rows, key: int, n: int) -> None:
    """gains[j] becomes what the weights of key + j are multiplied by: 0 where dropped."""
    flips, shifts = tile.flips.int32[0], tile.shifts.int32[0]
    gain, threshold = full(gains, call.drop_gain), call.drop_threshold
    first = call.first_key + key + GOLDEN
    for j in range(n):
        bits = _mix((flips ^ _mix((first + j) & _WORD)) + shifts)
        gains[j] = where((bits >> 8) >= threshold, gain, 0)
