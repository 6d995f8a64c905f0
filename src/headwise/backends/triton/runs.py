"""Which tiles a program visits. All of it is worked out on the device, so no call waits.

A program owns one tile of queries and loops over the keys, or the reverse. Its loop is a list of
runs, and what lies between runs is empty:

    first     inner_first        inner_last     last
      |  partial   |      full       |  partial   |

Only partial tiles evaluate the mask. A program that owns queries finds one run from their spans.
Otherwise a plan lists the runs. It is made once for all the heads that share the mask.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from headwise.core.problem import Problem

from . import device, operands
from .operands import Call, Place, View, find_program, locate, read
from .scores import visible
from .tiles import Tiles

MAX_RUNS = tl.constexpr(16)  # keeps a plan linear in the tokens; the last run takes all the rest
SPANS_AT_ONCE = tl.constexpr(1024)


class TileRun(NamedTuple):
    first: Any
    inner_first: Any
    inner_last: Any
    last: Any


def make_plan(problem: Problem, call: Call, tiles: Tiles, *, by_keys: bool) -> View | None:
    """For each tile, the number of its runs and then the runs. None if no plan is needed."""
    sizes, bias = problem.sizes, problem.options.bias
    # Looking at every element pays for a bias only if it is read more often than once anyway.
    shared_bias = bias is not None and bias.numel() < math.prod(sizes.scores)
    scan = shared_bias or not operands.has_plain_mask(problem)
    if not (scan or (by_keys and problem.terms)):
        return None

    arrays = [bias] if scan and bias is not None else []
    for term in problem.terms:
        arrays += [term.start, term.stop, *term.arrays, *(ids for pair in term.ids for ids in pair)]
    rank = len(call.lead) + 1
    shapes = [((1,) * rank + x.shape[:-2])[-rank:] for x in arrays]
    *lead, heads = (max(axis) if all(axis) else 0 for axis in zip(*shapes, strict=True))
    n_tiles = math.ceil(sizes.n_k / tiles.keys if by_keys else sizes.n_q / tiles.queries)
    table = problem.q.new_empty((*lead, heads, n_tiles, 1 + 4 * MAX_RUNS.value), dtype=torch.int32)
    plan = operands.broadcast(table, problem)
    device.launch(
        _write_plan,
        math.prod(table.shape[:-1]),
        call._replace(lead=tuple(lead[::-1]), heads=heads, dropout=None),
        plan,
        n_tiles,
        QUERIES=tiles.queries,
        KEYS=tiles.keys,
        BY_KEYS=by_keys,
        SCAN=scan,
        num_warps=8,
        num_stages=1,
    )
    return plan


@triton.jit
def count_runs(plan: View, call: Call, entry: tl.tensor, head: tl.tensor, tile: tl.tensor) -> int:
    return 1 if plan is None else tl.load(_listing(plan, call, entry, head, tile))


@triton.jit
def planned_run(
    plan: View, call: Call, entry: tl.tensor, head: tl.tensor, tile: tl.tensor, index: tl.tensor
) -> TileRun:
    slot = _listing(plan, call, entry, head, tile) + 1 + 4 * index
    return TileRun(tl.load(slot), tl.load(slot + 1), tl.load(slot + 2), tl.load(slot + 3))


@triton.jit
def count_tiles(run: TileRun, PARTIAL: tl.constexpr) -> tl.tensor:
    inner = run.inner_last - run.inner_first
    return run.last - run.first - inner if PARTIAL else inner


@triton.jit
def nth_tile(run: TileRun, step: tl.tensor, PARTIAL: tl.constexpr) -> tl.tensor:
    if PARTIAL:
        tile = run.first + step
        tile = tl.where(tile < run.inner_first, tile, tile + (run.inner_last - run.inner_first))
    else:
        tile = run.inner_first + step
    return tile


@triton.jit
def share_of(run: TileRun, part: tl.tensor, parts: tl.tensor) -> TileRun:
    """One of `parts` consecutive pieces of a run."""
    length = tl.cdiv(run.last - run.first, parts)
    first = run.first + part * length
    return _ordered(first, run.inner_first, run.inner_last, tl.minimum(first + length, run.last))


@triton.jit
def key_run(call: Call, entry: tl.tensor, queries: tl.tensor, KEYS: tl.constexpr) -> TileRun:
    """The tiles of keys that these queries' spans reach."""
    n_k = tl.cast(call.n_k, tl.int32)
    first, inner_first, inner_last, last = n_k * 0, n_k * 0, n_k, n_k
    if call.terms is not None:
        first, last = last, first
        at, real = Place(entry, entry * 0, queries, queries, n_k), queries < call.n_q
        for index in tl.static_range(len(call.terms)):
            start = read(call.terms[index].start, call, at)
            stop = read(call.terms[index].stop, call, at)
            sees = real & (start < stop)
            first = tl.minimum(first, tl.min(tl.where(sees, start, n_k)))
            last = tl.maximum(last, tl.max(tl.where(sees, stop, 0)))
            if call.one_span:
                inner_first = tl.max(tl.where(real, start, 0))
                inner_last = tl.min(tl.where(real, stop, n_k))
    return _in_tiles(call, first, inner_first, inner_last, last, KEYS)


@triton.jit
def query_run(
    call: Call, entry: tl.tensor, first_key: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr
) -> TileRun:
    """The tiles of queries whose spans reach the tile of keys at `first_key`."""
    n_q = tl.cast(call.n_q, tl.int32)
    first, inner_first, inner_last, last = n_q * 0, n_q * 0, n_q, n_q
    if call.terms is not None:
        last_key = first_key + tl.minimum(call.n_k - first_key, KEYS)
        zeros = tl.full([SPANS_AT_ONCE], 0, tl.int32)
        firsts, inner_firsts, inner_lasts, lasts = zeros + n_q, zeros + n_q, zeros, zeros
        covering = zeros
        for block in range(_tiles_over(n_q, SPANS_AT_ONCE)):
            queries = block * SPANS_AT_ONCE + tl.arange(0, SPANS_AT_ONCE)
            at, real = Place(entry, entry * 0, queries, queries, first_key), queries < n_q
            for index in tl.static_range(len(call.terms)):
                start = read(call.terms[index].start, call, at)
                stop = read(call.terms[index].stop, call, at)
                reaches = real & (tl.maximum(start, first_key) < tl.minimum(stop, last_key))
                firsts = tl.where(reaches, tl.minimum(firsts, queries), firsts)
                lasts = tl.where(reaches, queries + 1, lasts)
                if call.one_span:
                    covers = real & (start <= first_key) & (last_key <= stop)
                    inner_firsts = tl.where(covers, tl.minimum(inner_firsts, queries), inner_firsts)
                    inner_lasts = tl.where(covers, queries + 1, inner_lasts)
                    covering += covers.to(tl.int32)
        first, inner_first = tl.min(firsts), tl.min(inner_firsts)
        last, inner_last = tl.max(lasts), tl.max(inner_lasts)
        unbroken = tl.sum(covering) == inner_last - inner_first
        inner_last = tl.where(unbroken, inner_last, 0)
    return _in_tiles(call, first, inner_first, inner_last, last, QUERIES)


@triton.jit(do_not_specialize=["n_tiles"])
def _write_plan(
    call: Call,
    plan: View,
    n_tiles: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BY_KEYS: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    entry, head, own = find_program(n_tiles, call.heads)
    if BY_KEYS:
        reach = query_run(call, entry, own * KEYS, QUERIES, KEYS)
    else:
        reach = key_run(call, entry, own * QUERIES + tl.arange(0, QUERIES), KEYS)
    listing = _listing(plan, call, entry, head, own)
    index = own * 0
    if SCAN:
        first, inner_first, inner_last, last = reach.first, reach.first, reach.first, reach.first
        for tile in range(reach.first, reach.last):
            some, full = _classify(call, entry, head, own, tile, QUERIES, KEYS, BY_KEYS)
            second_interior = full & (inner_first < inner_last) & (inner_last < tile)
            anew = some & ((last < tile) | second_interior) & (index < MAX_RUNS - 1)
            if anew:
                _store_run(listing, index, TileRun(first, inner_first, inner_last, last))
            index += anew.to(tl.int32)
            first = tl.where(anew, tile, first)
            opens = anew | (full & (inner_first == inner_last))
            inner_first = tl.where(opens, tile, inner_first)
            inner_last = tl.where(opens, tile, inner_last)
            inner_last += (full & (inner_last == tile)).to(tl.int32)
            last = tl.where(some, tile + 1, last)
        _store_run(listing, index, TileRun(first, inner_first, inner_last, last))
    else:
        _store_run(listing, index, reach)
    tl.store(listing, index + 1)


@triton.jit
def _classify(
    call: Call,
    entry: tl.tensor,
    head: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BY_KEYS: tl.constexpr,
) -> tl.tuple:
    """Whether some of a tile is visible, and whether all is that the owner will store."""
    first_query = (other if BY_KEYS else own) * QUERIES
    first_key = (own if BY_KEYS else other) * KEYS
    queries = first_query + tl.arange(0, QUERIES)[:, None]
    keys = first_key + tl.arange(0, KEYS)[None, :]
    count = tl.sum(visible(call, Place(entry, head, queries, keys, first_key)).to(tl.int32))
    if BY_KEYS:
        whole = QUERIES * tl.minimum(call.n_k - first_key, KEYS)
    else:
        whole = KEYS * tl.minimum(call.n_q - first_query, QUERIES)
    return count > 0, count == whole


@triton.jit
def _listing(
    plan: View, call: Call, entry: tl.tensor, head: tl.tensor, tile: tl.tensor
) -> tl.tensor:
    return locate(plan, call, entry, head) + tile.to(tl.int64) * (1 + 4 * MAX_RUNS)


@triton.jit
def _store_run(listing: tl.tensor, index: tl.tensor, run: TileRun) -> None:
    for field in tl.static_range(4):
        tl.store(listing + 1 + 4 * index + field, run[field])


@triton.jit
def _in_tiles(
    call: Call,
    first: tl.tensor,
    inner_first: tl.tensor,
    inner_last: tl.tensor,
    last: tl.tensor,
    SIZE: tl.constexpr,
) -> TileRun:
    """From tokens to tiles: the outer bounds round outward and the inner ones inward."""
    if not call.one_span:
        inner_first, inner_last = first * 0, first * 0
    inner_first, last = _tiles_over(inner_first, SIZE), _tiles_over(last, SIZE)
    return _ordered(first // SIZE, inner_first, inner_last // SIZE, last)


@triton.jit
def _ordered(
    first: tl.tensor, inner_first: tl.tensor, inner_last: tl.tensor, last: tl.tensor
) -> TileRun:
    last = tl.maximum(first, last)
    inner_first = tl.minimum(tl.maximum(inner_first, first), last)
    return TileRun(first, inner_first, tl.minimum(tl.maximum(inner_last, inner_first), last), last)


@triton.jit
def _tiles_over(tokens: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tokens // SIZE + (tokens % SIZE != 0).to(tl.int32)  # tl.cdiv overflows near 2**31
