"""The pattern of `core.dropout`, on lanes."""

from headwise.core.dropout import GOLDEN, MULTIPLIERS, SHIFTS

from ..abi import Params
from ..jit.pointers import Rows, full
from ..jit.routines import inlined, routine, separate
from ..jit.simd import Vec, where
from .tiles import Tile

_WORD = 0xFFFFFFFF


@inlined
def _mix(x: Vec) -> Vec:
    """For int32 lanes, or for a scalar that holds one word."""
    x = (x ^ (x >> SHIFTS[0])) * MULTIPLIERS[0] & _WORD
    x = (x ^ (x >> SHIFTS[1])) * MULTIPLIERS[1] & _WORD
    return x ^ (x >> SHIFTS[2])


@routine
def seed_lanes(params: Params, tile: Tile) -> None:
    batch_head = tile.heads.int32[0] + tile.entry * params.heads
    query = tile.queries.int32[0] + params.dropout.first_query
    tile.drop_xor.int32[0] = _mix(_mix(batch_head + params.dropout.first_seed) + query)
    tile.drop_add.int32[0] = _mix(_mix(query + params.dropout.second_seed) + batch_head)


@separate
def write_dropout_mask(params: Params, tile: Tile, mask: Rows, key: int, n: int) -> None:
    """mask[j] multiplies the weights of key + j: 0 where dropped, else 1 / (1 - rate)."""
    drop_xor, drop_add = tile.drop_xor.int32[0], tile.drop_add.int32[0]
    keep_scale, threshold = full(mask, params.dropout.keep_scale), params.dropout.threshold
    first = params.dropout.first_key + key + GOLDEN
    for j in range(n):
        bits = _mix((drop_xor ^ _mix((first + j) & _WORD)) + drop_add)
        mask[j] = where((bits >> 8) >= threshold, keep_scale, 0)
