"""Packing operands as pairs of bfloat16s, along the axis that their product sums over.

A pair is one scalar to the GEMM, which then runs at half the depth. An odd count ends in a 0.
"""

from ..abi import Operand, Params
from ..jit.bfloat16 import as_bits, as_pairs, load_interleaved, round_rows
from ..jit.pointers import Rows, at, full, on_stack, stored_as
from ..jit.routines import inlined, routine, separate
from ..jit.simd import any_lane
from .keys import LIST_SIZE, key_run, list_keys
from .operands import locate
from .tiles import Tile, lane_offset

_EXPONENT = 0x7F80
_BOTH_HALVES = 0x10001


@inlined
def n_pairs(n: int) -> int:
    return (n + 1) >> 1


@separate
def _copy_rows(to: Rows, pitch: int, x: Operand, address: int, rows: int, d: int) -> None:
    """As `read_rows`, but the bfloat16s stay as they are."""
    lanes = to.registers.lanes
    halves = d // lanes if x.column_step == 2 else 0  # half a register holds `lanes` of them
    for row in range(rows):
        target = at(to.registers.int32, to.scalars + row * pitch)
        source = at(target, address + row * x.row_step)
        for i in range(halves >> 1):
            target[i] = source[i]
        if (halves >> 1) * 2 * lanes < d:
            target[(d - 1) // (2 * lanes)] = 0
            if halves & 1:
                target.halves[halves - 1] = source.halves[halves - 1]
            for i in range(halves * lanes, d):
                as_bits(target)[i] = at(as_bits(target), source.address + i * x.column_step)[0]


@routine
def read_head_pairs(
    params: Params, tile: Tile, to: Rows, pitch: int, x: Operand, key: int, n: int, d: int
) -> None:
    """As `read_keys`, in pairs along the head size."""
    done = 0
    while done < n:
        address, count = key_run(params, tile, x, key + done, n - done)
        _copy_rows(at(to, to.scalars + done * pitch), pitch, x, address, count, d)
        done += count


@routine
def read_query_pairs(params: Params, tile: Tile, to: Rows, pitch: int) -> None:
    """As `read_lanes` for q, in pairs along the head size."""
    q, base = params.q, locate(params, params.q, tile.entry, 0)
    regular = tile.size if params.group == 1 else 1
    _copy_rows(to, pitch, q, base + lane_offset(tile, q, 0), regular, params.d_k)
    for lane in range(regular, to.lanes):
        target = at(to, to.scalars + lane * pitch)
        _copy_rows(target, pitch, q, base + lane_offset(tile, q, lane), 1, params.d_k)


@separate
def read_key_pairs(
    params: Params, tile: Tile, to: Rows, pitch: int, x: Operand, key: int, n: int, d: int
) -> None:
    """As `read_keys`, but row j pairs each column of key + 2j with that of the next key."""
    lanes, addresses = to.registers.lanes, on_stack(to.scalars.int64, LIST_SIZE)
    list_keys(params, addresses, x, tile.entry, tile.first_head, key, n)
    for j in range(n_pairs(n)):
        target, both = at(to.registers, to.scalars + j * pitch), 2 * j + 1 < n
        source = stored_as(at(target, addresses[2 * j]), "bfloat16")
        step = addresses[2 * j + 1] - source.address if both else 0
        whole = d // lanes if both and x.column_step == 2 else 0
        for i in range(whole):
            as_pairs(target)[i] = load_interleaved(source + i, step, 1, 1)[0]
        if whole * lanes < d:
            target[(d - 1) // lanes], bits = 0, as_bits(target)
            for i in range(whole * lanes, d):
                cell = source.address + i * x.column_step
                bits[2 * i] = at(bits, cell)[0]
                bits[2 * i + 1] = at(bits, cell + step)[0] if both else 0


@inlined
def splits_a_pair(skip: int, n: int, count: int) -> bool:
    """Whether keys [skip, skip + n) of a block of `count` share a pair with a key outside them."""
    return (skip & 1) != 0 or ((n & 1) != 0 and skip + n < count)


@separate
def pair_rows(to: Rows, source: Rows, n: int) -> None:
    """Round rows 2j and 2j + 1 of floats into row j of pairs. It may be done in place."""
    for j in range(n >> 1):
        as_pairs(to)[j] = round_rows(to, source[2 * j], source[2 * j + 1])
    if n & 1:
        as_pairs(to)[n >> 1] = round_rows(to, source[n - 1], full(source, 0))


@routine
def _all_pairs_finite(source: Rows, pitch: int, n: int, d: int) -> bool:
    """Whether the `n` keys that `read_key_pairs` wrote hold no NaN and no infinity."""
    words = source.registers.int32
    carries = full(words, 0)
    for j in range(n_pairs(n)):
        row = at(words, source.scalars + j * pitch)
        for i in range((d + words.lanes - 1) // words.lanes):
            # Only an exponent of all ones carries into the sign's place.
            carries |= (row[i] & (_EXPONENT * _BOTH_HALVES)) + 0x80 * _BOTH_HALVES
    return not any_lane((carries & (0x8000 * _BOTH_HALVES)) != 0)


@routine
def zero_non_finite_pairs(rows: Rows, pitch: int, n: int, d: int) -> None:
    """In the `n` keys that `read_key_pairs` wrote."""
    for j in range(0 if _all_pairs_finite(rows, pitch, n, d) else n_pairs(n)):
        bits = as_bits(rows.scalars + j * pitch)
        for i in range(2 * d):
            if bits[i] & _EXPONENT == _EXPONENT:
                bits[i] = 0
