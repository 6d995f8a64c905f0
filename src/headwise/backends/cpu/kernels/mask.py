"""Which keys a tile sees, from the lowered mask and the scans of dense arrays.

For mask test i, `tile.bounds[2 * i]` and the next row hold each lane's span if the test is a SPAN,
and the first holds each lane's id if it is IDS.
"""

from math import inf
from typing import Any

from ..abi import FUNCTION, HIDES, IDS, SHOWS, SPAN, MaskTest, Operand, Params
from ..jit.pointers import Rows, at, full
from ..jit.routines import inlined, routine
from ..jit.simd import Vec, maximum, where
from ..jit.structs import struct_at
from .functions import block_flags, closure_at, run_function
from .operands import fill, locate
from .tiles import Tile, Workspace, gather, key_range_at, lane_offset

_mask_test_at = struct_at(MaskTest)


@inlined
def mask_test(params: Params, index: int) -> Any:
    return _mask_test_at(params.rows, params.tests) + index


@inlined
def key_range(tile: Tile, test: int) -> Any:
    return key_range_at(tile.rows, tile.ranges) + test


@inlined
def in_span(tile: Tile, test: int, key: int) -> Vec:
    return (tile.bounds.int32[2 * test] <= key) & (key < tile.bounds.int32[2 * test + 1])


@routine
def _read_integers(params: Params, tile: Tile, to: Rows, x: Operand) -> None:
    base = locate(params, x, tile.entry, 0)
    for lane in range(to.lanes):
        to.scalars[lane] = at(to.scalars, base + lane_offset(tile, x, lane))[0]


@routine
def _narrow(params: Params, tile: Tile, span: Rows, extents: Operand) -> bool:
    """Cut each lane's span to what a scanned array shows. Returns whether that is exact."""
    if not extents.address:
        return False
    base, complete = locate(params, extents, tile.entry, 0), True
    starts, stops = span.scalars, (span + 1).scalars
    for lane in range(span.lanes):
        extent = at(starts, base + lane_offset(tile, extents, lane))
        starts[lane], stops[lane] = max(starts[lane], extent[0]), min(stops[lane], extent[1])
        complete &= extent[2] != 0
    return complete


@routine
def _measure_term(params: Params, tile: Tile, term: int) -> None:
    span, keys = tile.bounds.int32 + 2 * term, key_range(tile, term)
    tile.biased = params.options.bias.address != 0 and not _narrow(
        params, tile, span, params.bias_extents
    )
    start, stop, full_start, full_stop = params.n_k, 0, 0, params.n_k
    for lane in range(span.lanes):
        first, last = span.scalars[lane], (span + 1).scalars[lane]
        full_start, full_stop = max(full_start, first), min(full_stop, last)
        if first < last:
            start, stop = min(start, first), max(stop, last)
    keys.start, keys.stop, keys.full_start, keys.full_stop = start, stop, full_start, full_stop
    tile.start, tile.stop = min(tile.start, start), max(tile.stop, stop)


@routine
def load_mask(params: Params, tile: Tile) -> None:
    tile.start, tile.stop = params.n_k, 0
    term = 0
    for index in range(params.n_tests):
        test, bounds = mask_test(params, index), tile.bounds.int32 + 2 * index
        elementwise = False
        if test.kind == SPAN:
            term = index
            bounds[0], bounds[1] = 0, params.n_k
            if test.first.address:
                _read_integers(params, tile, bounds, test.first)
                _read_integers(params, tile, bounds + 1, test.second)
        elif test.kind != IDS:
            elementwise = not _narrow(params, tile, tile.bounds.int32 + 2 * term, test.second)
        else:
            _read_integers(params, tile, bounds, test.first)
            elementwise = True
        key_range(tile, index).elementwise = elementwise
        key_range(tile, term).elementwise |= elementwise
        if index + 1 == params.n_tests or (test + 1).kind == SPAN:
            _measure_term(params, tile, term)


@routine
def visible_keys(params: Params, tile: Tile, start: int, stop: int) -> tuple[int, int]:
    """The first key, and the number of keys, of the part of [start, stop) that the spans reach."""
    first, last = stop, start
    for index in range(params.n_tests):
        keys = key_range(tile, index)
        if mask_test(params, index).kind == SPAN and max(keys.start, start) < min(keys.stop, stop):
            first, last = min(first, max(keys.start, start)), max(last, min(keys.stop, stop))
    return first, max(last - first, 0)


@routine
def covers(params: Params, tile: Tile, key: int, n: int) -> bool:
    """Whether the mask shows all of these keys to every lane."""
    for index in range(params.n_tests):
        keys = key_range(tile, index)
        whole = mask_test(params, index).kind == SPAN and not keys.elementwise
        if whole and keys.full_start <= key and key + n <= keys.full_stop:
            return True
    return False


@routine
def mask_flags(params: Params, tile: Tile, key: int, n: int) -> int:
    """Whether the mask perhaps SHOWS, and perhaps HIDES, any of these keys, by its tables."""
    flags, term = HIDES, 0
    for index in range(params.n_tests):
        test, keys = mask_test(params, index), key_range(tile, index)
        own = SHOWS | HIDES if keys.elementwise else SHOWS
        if test.kind == SPAN:
            term = SHOWS
            own = SHOWS if keys.start < key + n and key < keys.stop else 0
            own |= 0 if keys.full_start <= key and key + n <= keys.full_stop else HIDES
        elif test.kind == FUNCTION and keys.elementwise:
            own = block_flags(params, tile, test.first, key, n)
        term = (term & own & SHOWS) | ((term | own) & HIDES)
        if index + 1 == params.n_tests or (test + 1).kind == SPAN:
            flags = ((flags | term) & SHOWS) | (flags & term & HIDES)
    return flags


@routine
def write_mask(params: Params, work: Workspace, tile: Tile, key: int, n: int) -> None:
    """work.union[j] becomes 0 where a lane sees key + j, and -inf elsewhere."""
    union, term, shown = work.union, work.term, full(work.term, 0)
    fill(union, n, -inf)
    for index in range(params.n_tests):
        test = mask_test(params, index)
        if test.kind == SPAN:
            for j in range(n):
                term[j] = where(in_span(tile, index, key + j), shown, -inf)
        elif test.kind == IDS:
            ids, step = locate(params, test.second, tile.entry, 0), test.second.column_step
            for j in range(n):
                key_id = at(term.scalars.int32, ids + (key + j) * step)[0]
                term[j] = where(tile.bounds.int32[2 * index] == key_id, term[j], -inf)
        elif test.kind == FUNCTION:
            if key_range(tile, index).elementwise:
                closure = closure_at(term, test.closure)
                run_function(params, work, tile, closure, closure.value, key, n, term)
        elif key_range(tile, index).elementwise:
            gather(params, work, tile, work.temp, test.first, key, n)
            for j in range(n):
                term[j] += work.temp[j]
        if index + 1 == params.n_tests or (test + 1).kind == SPAN:
            for j in range(n):
                union[j] = maximum(term[j], union[j])
