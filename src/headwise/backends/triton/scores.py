"""The one score tile, which every kernel shares: mask, softcap, bias, ALiBi and dropout."""

import math

import triton
import triton.language as tl

from headwise.core import dropout
from headwise.core.spans import Term

from .operands import Call, Dropout, Place, read, unpack_word
from .sums import LARGEST

HIDDEN = tl.constexpr(-math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))

GOLDEN = tl.constexpr(dropout.GOLDEN)
MULTIPLIER_0, MULTIPLIER_1 = map(tl.constexpr, dropout.MULTIPLIERS)
SHIFT_0, SHIFT_1, SHIFT_2 = map(tl.constexpr, dropout.SHIFTS)


@triton.jit
def visible(call: Call, at: Place) -> tl.tensor:
    """Which scores of a tile count. Those past the last query or key do not."""
    shown = (at.queries < call.n_q) & (at.keys < call.n_k)
    if call.terms is not None:
        union = _in_term(call.terms[0], call, at)
        for index in tl.static_range(1, len(call.terms)):
            union = union | _in_term(call.terms[index], call, at)
        shown = shown & union
    if call.bias is not None:
        bias = read(call.bias, call, at)
        if bias.dtype != tl.float64:
            bias = bias.to(tl.float32)
        shown = tl.where(shown, bias, HIDDEN) != HIDDEN
    return shown


@triton.jit
def _in_term(term: Term, call: Call, at: Place) -> tl.tensor:
    shown = (read(term.start, call, at) <= at.keys) & (at.keys < read(term.stop, call, at))
    for index in tl.static_range(len(term.arrays)):
        shown = shown & (read(term.arrays[index], call, at) != 0)
    for index in tl.static_range(len(term.ids)):
        query_ids = read(term.ids[index][0], call, at)
        shown = shown & (query_ids == read(term.ids[index][1], call, at))
    return shown


@triton.jit
def any_along(shown: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(shown.to(tl.int32), AXIS) != 0


@triton.jit
def score(call: Call, at: Place, products: tl.tensor) -> tl.tuple:
    """The logits of a tile of q·k, before the mask, and softcap's derivative there."""
    logits = products * call.scale
    slope = 1.0
    if call.softcap is not None:
        squashed = _tanh(logits * tl.div_rn(1.0, call.softcap))
        logits = squashed * call.softcap
        slope = (1 - squashed) * (1 + squashed)
    if call.bias is not None:
        bias = read(call.bias, call, at)
        if bias.dtype == tl.float64:  # no finite bias hides a key, so none may round to -inf
            bias = tl.where(bias < -LARGEST, -LARGEST, bias)
        logits += bias.to(tl.float32)
    if call.alibi is not None:
        # Counted from the tile's first key, near distances are exact in float32 at any length.
        positions = at.queries.to(tl.int64) + read(call.offset, call, at) - at.first_key
        distances = tl.abs(positions.to(tl.float32) - (at.keys - at.first_key).to(tl.float32))
        logits -= read(call.alibi, call, at).to(tl.float32) * distances
    return logits, slope


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Accurate relative to x near 0 too, which a large cap needs. The hardware's is not."""
    square = x * x
    series = tl.fma(square, -929569 / 638512875, 21844 / 6081075)
    series = tl.fma(square, series, -1382 / 155925)
    series = tl.fma(square, series, 62 / 2835)
    series = tl.fma(square, series, -17 / 315)
    series = tl.fma(square, series, 2 / 15)
    series = tl.fma(square, series, -1 / 3)
    far = 1 - 2 / (tl.exp2(tl.abs(x) * (2 * LOG2_E)) + 1)
    return tl.where(square < 0.25, tl.fma(x * square, series, x), tl.where(x < 0, -far, far))


@triton.jit
def safe_max(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from a row's logits. In an empty row, -inf less -inf would be NaN."""
    return tl.where(row_max == HIDDEN, 0.0, row_max)


@triton.jit
def kept(pattern: Dropout, call: Call, at: Place) -> tl.tensor:
    """The pattern that core/dropout.py defines."""
    batch_head = tl.cast(at.entry * call.heads + at.head, tl.uint32)
    query = at.queries.to(tl.uint32) + unpack_word(pattern.first_query)
    key = at.keys.to(tl.uint32) + unpack_word(pattern.first_key)
    flip = _mix(_mix(batch_head + unpack_word(pattern.first_word)) + query)
    shift = _mix(_mix(query + unpack_word(pattern.second_word)) + batch_head)
    bits = _mix((flip ^ _mix(key + GOLDEN)) + shift)
    return (bits >> 8).to(tl.int32) >= pattern.threshold


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> SHIFT_0)) * MULTIPLIER_0
    x = (x ^ (x >> SHIFT_1)) * MULTIPLIER_1
    return x ^ (x >> SHIFT_2)
