"""Which keys a tile sees, from the lowered mask and the scans of dense arrays.

For mask test i, `tile.bounds[2 * i]` and the next row hold each lane's span if the test is a SPAN,
and the first holds each lane's id if it is IDS.
"""

from math import inf
from typing import Any

from headwise.backends.cpu.abi import ARRAY, IDS, SPAN, Call, Operand
from headwise.backends.cpu.jit.pointers import Rows, at, full
from headwise.backends.cpu.jit.routines import inlined, routine
from headwise.backends.cpu.jit.simd import Vec, maximum, where
from headwise.backends.cpu.kernels.operands import fill, locate
from headwise.backends.cpu.kernels.tiles import Tile, Work, gather, lane_offset, reach_at


@inlined
def reach_of(tile: Tile, test: int) -> Any:
    return reach_at(tile.rows, tile.reaches) + test


@inlined
def in_span(tile: Tile, test: int, key: int) -> Vec:
    return (tile.bounds.int32[2 * test] <= key) & (key < tile.bounds.int32[2 * test + 1])


@routine
def _read_integers(call: Call, tile: Tile, to: Rows, x: Operand) -> None:
    base = locate(call, x, tile.entry, 0)
    for lane in range(to.lanes):
        to.scalars[lane] = at(to.scalars, base + lane_offset(tile, x, lane))[0]


@routine
def _narrow(call: Call, tile: Tile, span: Rows, extents: Operand) -> bool:
    """Cut each lane's span to what a scanned array shows. Gives whether that says it all."""
    if not extents.address:
        return False
    base, complete = locate(call, extents, tile.entry, 0), True
    starts, stops = span.scalars, (span + 1).scalars
    for lane in range(span.lanes):
        extent = at(starts, base + lane_offset(tile, extents, lane))
        starts[lane], stops[lane] = max(starts[lane], extent[0]), min(stops[lane], extent[1])
        complete &= extent[2] != 0
    return complete


@routine
def _measure_term(call: Call, tile: Tile, term: int) -> None:
    span, reach = tile.bounds.int32 + 2 * term, reach_of(tile, term)
    tile.biased = call.bias.address != 0 and not _narrow(call, tile, span, call.bias_extents)
    start, stop, core_start, core_stop = call.n_k, 0, 0, call.n_k
    for lane in range(span.lanes):
        first, last = span.scalars[lane], (span + 1).scalars[lane]
        core_start, core_stop = max(core_start, first), min(core_stop, last)
        if first < last:
            start, stop = min(start, first), max(stop, last)
    reach.start, reach.stop, reach.core_start, reach.core_stop = start, stop, core_start, core_stop
    tile.start, tile.stop = min(tile.start, start), max(tile.stop, stop)


@routine
def load_mask(call: Call, tile: Tile) -> None:
    tile.start, tile.stop = call.n_k, 0
    term = 0
    for index in range(call.n_tests):
        test, bounds = call.tests + index, tile.bounds.int32 + 2 * index
        elementwise = False
        if test.kind == SPAN:
            term = index
            bounds[0], bounds[1] = 0, call.n_k
            if test.first.address:
                _read_integers(call, tile, bounds, test.first)
                _read_integers(call, tile, bounds + 1, test.second)
        elif test.kind == ARRAY:
            elementwise = not _narrow(call, tile, tile.bounds.int32 + 2 * term, test.second)
        else:
            _read_integers(call, tile, bounds, test.first)
            elementwise = True
        reach_of(tile, index).elementwise = elementwise
        reach_of(tile, term).elementwise |= elementwise
        if index + 1 == call.n_tests or (test + 1).kind == SPAN:
            _measure_term(call, tile, term)


@routine
def visible_keys(call: Call, tile: Tile, start: int, stop: int) -> tuple[int, int]:
    """The first key, and the number of keys, of the part of [start, stop) that the spans reach."""
    first, last = stop, start
    for index in range(call.n_tests):
        reach = reach_of(tile, index)
        if (call.tests + index).kind == SPAN and max(reach.start, start) < min(reach.stop, stop):
            first, last = min(first, max(reach.start, start)), max(last, min(reach.stop, stop))
    return first, max(last - first, 0)


@routine
def covers(call: Call, tile: Tile, key: int, n: int) -> bool:
    """Whether the mask shows all of these keys to every lane."""
    for index in range(call.n_tests):
        reach = reach_of(tile, index)
        whole = (call.tests + index).kind == SPAN and not reach.elementwise
        if whole and reach.core_start <= key and key + n <= reach.core_stop:
            return True
    return False


@routine
def write_mask(call: Call, work: Work, tile: Tile, key: int, n: int) -> None:
    """work.union[j] becomes 0 where a lane sees key + j, and -inf elsewhere."""
    union, term, shown = work.union, work.term, full(work.term, 0)
    fill(union, n, -inf)
    for index in range(call.n_tests):
        test = call.tests + index
        if test.kind == SPAN:
            for j in range(n):
                term[j] = where(in_span(tile, index, key + j), shown, -inf)
        elif test.kind == IDS:
            ids, step = locate(call, test.second, tile.entry, 0), test.second.column_step
            for j in range(n):
                key_id = at(term.scalars.int32, ids + (key + j) * step)[0]
                term[j] = where(tile.bounds.int32[2 * index] == key_id, term[j], -inf)
        elif reach_of(tile, index).elementwise:
            gather(call, work, tile, work.spare, test.first, key, n)
            for j in range(n):
                term[j] += work.spare[j]
        if index + 1 == call.n_tests or (test + 1).kind == SPAN:
            for j in range(n):
                union[j] = maximum(term[j], union[j])
