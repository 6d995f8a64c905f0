"""Which keys a tile sees, from the lowered mask and the scans of dense arrays.

For mask test i, `tile.bounds[2 * i]` and the next row hold each lane's span if the test is a SPAN,
and the first holds each lane's id if it is IDS.
"""

from math import inf
from typing import Any

from ..abi import (
    FUNCTION,
    GAPS,
    HIDES,
    IDS,
    RUN_KEYS,
    SHOWS,
    SPAN,
    ZEROS,
    MaskTest,
    Operand,
    Params,
)
from ..jit.pointers import Rows, at, full
from ..jit.routines import inlined, routine
from ..jit.simd import Vec, maximum, where
from ..jit.structs import struct_at
from .functions import closure_at, next_flagged, run_function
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
        complete &= extent[2] == ZEROS
    return complete


@routine
def _shared_runs(params: Params, tile: Tile, extents: Operand) -> int:
    """The address of a scanned row's runs, if it has gaps and serves every lane; or else 0."""
    if not extents.address or (params.group > 1 and extents.head_step):
        return 0
    extent = at(tile.bounds.scalars.int32, locate(params, extents, tile.entry, tile.first_head))
    return (extent + 3).address if extent[2] == GAPS else 0


@inlined
def _run_at(tile: Tile, runs: int, key: int) -> Rows:
    return at(tile.bounds.scalars.int32, runs) + 2 * (key // RUN_KEYS)


@inlined
def are_zeros(tile: Tile, runs: int, key: int, n: int) -> bool:
    """Whether these runs show that the keys are all visible, with a bias of 0."""
    return runs != 0 and _run_at(tile, runs, key)[1] >= key + n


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
    tile.bias_runs, term = _shared_runs(params, tile, params.bias_extents), 0
    for index in range(params.n_tests):
        test, bounds = mask_test(params, index), tile.bounds.int32 + 2 * index
        elementwise, runs = False, 0
        if test.kind == SPAN:
            term = index
            bounds[0], bounds[1] = 0, params.n_k
            if test.first.address:
                _read_integers(params, tile, bounds, test.first)
                _read_integers(params, tile, bounds + 1, test.second)
        elif test.kind != IDS:
            elementwise = not _narrow(params, tile, tile.bounds.int32 + 2 * term, test.second)
            runs = _shared_runs(params, tile, test.second)
        else:
            _read_integers(params, tile, bounds, test.first)
            elementwise = True
        key_range(tile, index).elementwise, key_range(tile, index).runs = elementwise, runs
        key_range(tile, term).elementwise |= elementwise
        if index + 1 == params.n_tests or (test + 1).kind == SPAN:
            _measure_term(params, tile, term)


@routine
def _next_with_same_id(params: Params, tile: Tile, index: int, key: int) -> int:
    """The first key from `key` on that has some lane's id; or else n_k or more."""
    ids, n_k = (tile.bounds.int32 + 2 * index).scalars, params.n_k
    table = at(ids.int64, locate(params, mask_test(params, index).index, tile.entry, 0))
    first = n_k
    for lane in range(tile.size):
        if lane and ids[lane] == ids[lane - 1]:
            continue
        wanted, low, high = ids[lane] * n_k + key, 0, n_k
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if table[middle] < wanted else (low, middle)
        if low < n_k:
            first = min(first, table[low] - wanted + key)
        if first == key:
            break
    return first


@routine
def _skip_gaps(params: Params, tile: Tile, term: int, key: int) -> int:
    """No key from `key` up to the result passes the term's tests and the bias."""
    first = max(key, _run_at(tile, tile.bias_runs, key)[0]) if tile.bias_runs else key
    index = term + 1
    while index < params.n_tests and mask_test(params, index).kind != SPAN:
        if key_range(tile, index).runs:
            first = max(first, _run_at(tile, key_range(tile, index).runs, key)[0])
        elif mask_test(params, index).kind == FUNCTION:
            blocks = mask_test(params, index).first
            first = next_flagged(params, tile, blocks, SHOWS, first, params.n_k)
        elif mask_test(params, index).kind == IDS:
            first = max(first, _next_with_same_id(params, tile, index, key))
        index += 1
    return first


@routine
def visible_keys(params: Params, tile: Tile, start: int, stop: int) -> tuple[int, int]:
    """The first key, and the number of keys, of the part of [start, stop) that a lane may see."""
    first, last = stop, start
    for index in range(params.n_tests):
        keys = key_range(tile, index)
        if mask_test(params, index).kind == SPAN:
            low, high = max(keys.start, start), min(keys.stop, stop)
            if low < high and (keys.elementwise or tile.bias_runs):
                low = _skip_gaps(params, tile, index, low)
            if low < high:
                first, last = min(first, low), max(last, high)
    return first, max(last - first, 0)


@routine
def covers(params: Params, tile: Tile, key: int, n: int) -> bool:
    """Whether the mask shows all of these keys to every lane."""
    whole = False
    for index in range(params.n_tests):
        keys = key_range(tile, index)
        if mask_test(params, index).kind == SPAN:
            if whole:
                break
            whole = keys.full_start <= key and key + n <= keys.full_stop
        elif keys.elementwise and mask_test(params, index).kind == FUNCTION:
            blocks = mask_test(params, index).first
            whole &= next_flagged(params, tile, blocks, HIDES, key, key + n) == key + n
        elif keys.elementwise:
            whole &= are_zeros(tile, keys.runs, key, n)
    return whole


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
