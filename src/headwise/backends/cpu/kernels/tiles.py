"""Query tiles and a thread's workspace.

A tile has one query in each lane, so a softmax along the keys needs no horizontal reduction.
Unused lanes of a ragged tile repeat its last query.
"""

from ctypes import sizeof
from typing import Any

from ..abi import Operand, Params, Struct, struct
from ..jit.pointers import Rows, at, malloc
from ..jit.routines import inlined, routine
from ..jit.structs import RowsField, struct_at
from .operands import CACHE_LINE, fill, is_native, locate, read_rows, round_up, transpose, write_row
from .prefetch import CAPACITY, PrefetchQueue, Stream, enqueue_rows


@struct
class Tile(Struct):
    entry: int
    first_head: int
    first_row: int
    size: int  # lanes in use
    offset: int  # a query's position is its index plus this
    start: int  # no lane sees a key outside [start, stop)
    stop: int
    biased: int  # whether the bias is anything but 0 inside the spans
    bias_runs: int  # as KeyRange.runs
    stage: int  # for the kernel's own use
    key: int  # in forward: the first key that it sees of the latest block
    n_keys: int  # in decode: how many
    heads: RowsField  # int32, as are the next three
    queries: RowsField
    drop_xor: RowsField  # dropout's two words for each row
    drop_add: RowsField
    relative: RowsField  # see scores.relative_positions
    slopes: RowsField
    row_max: RowsField  # the largest score so far
    row_sum: RowsField  # the sum of exp(score - row_max) so far
    sum_scale: RowsField  # see forward.with_retries
    bounds: RowsField  # int32, two rows a mask test; see mask.py
    ranges: RowsField  # a KeyRange for each mask test
    q: RowsField  # d_k rows: the scaled queries, transposed
    extra: RowsField  # for the kernel's own use


@struct
class KeyRange(Struct):
    start: int  # of a term: some lane sees a key in [start, stop)
    stop: int
    full_start: int  # every lane's span covers [full_start, full_stop)
    full_stop: int
    elementwise: int  # whether the test, or any test of the term, must look at each element
    runs: int  # of an ARRAY with gaps that every lane shares: the address of its runs, or else 0


@struct
class Workspace(Struct):
    """One thread's scratch memory."""

    memory: int
    job_counter: int  # its address
    following_job: int  # n_jobs or more if it is not known
    tiles: int
    tile_bytes: int
    pitch: int  # scalars from one row of `staging` to the next
    key_pitch: int
    value_pitch: int
    scores: RowsField  # these four have a row for each key of a block
    additive: RowsField
    union: RowsField
    term: RowsField
    temp: RowsField  # as has this, which any routine may overwrite
    rescale: RowsField  # one row: the online softmax's correction
    staging: RowsField  # a tile's rows on their way to or from the lanes
    keys: RowsField  # a block of K, and of V, in the kernel's dtype
    values: RowsField
    cleaned: RowsField  # room for either, with non-finite values zeroed
    extra: RowsField  # for the kernel's own use
    buffers: int  # for the routine of a user's function
    job: int  # in backward, whose gradients of captured tensors it adds to
    attempt: int  # in forward; see forward.with_retries
    needs_retry: int
    prefetches: PrefetchQueue
    stream: Stream


_tile_at, _workspace_at, key_range_at = struct_at(Tile), struct_at(Workspace), struct_at(KeyRange)
_TILE_BYTES, _WORKSPACE_BYTES, _RANGE_BYTES = map(sizeof, (Tile, Workspace, KeyRange))
_SLACK = 16  # rows that a transposed square or a register tile may write past the end


@inlined
def fold_period(params: Params) -> int:
    """A row's sums go into totals every this many keys, since rounding error grows with a sum."""
    return 32 * params.key_block


@inlined
def padded(n: int) -> int:
    return round_up(n, _SLACK)


@inlined
def _pitch(rows: Rows, n: int) -> int:
    """An odd number of cache lines, so that a column's rows fall in different cache sets."""
    line = CACHE_LINE // rows.scalars.row_bytes
    return (padded(n) // line | 1) * line


@routine
def allocate_workspace(params: Params, tile_rows: int, extra_rows: int) -> Any:
    """A workspace with `tile_rows` more rows for each tile, and `extra_rows` more in all.

    Its address is 0 if there is no memory.
    """
    rows = params.rows
    size, block = rows.scalars.row_bytes, padded(params.key_block) + _SLACK
    key_pitch, value_pitch = _pitch(rows, params.d_k), _pitch(rows, params.d_v)
    pitch = max(key_pitch, value_pitch, _pitch(rows, params.key_block))
    head_bytes = round_up(_TILE_BYTES + params.n_tests * _RANGE_BYTES, CACHE_LINE)
    lane_rows = round_up(9 + 2 * params.n_tests, 4) + padded(params.d_k) + tile_rows
    tile_bytes = round_up(head_bytes + lane_rows * rows.row_bytes, CACHE_LINE)
    n_tiles = max(params.job_heads, 1) * ((params.block_rows + rows.lanes - 1) // rows.lanes)
    n_rows = 5 * block + _SLACK + pitch + padded(extra_rows)
    packed_bytes = block * (key_pitch + value_pitch + max(key_pitch, value_pitch)) * size
    front = round_up(_WORKSPACE_BYTES, CACHE_LINE) + n_tiles * tile_bytes
    fixed_bytes = front + n_rows * rows.row_bytes + packed_bytes + 8 * CAPACITY
    memory = malloc(2 * CACHE_LINE + fixed_bytes + params.n_buffers * block * rows.lanes * 8)
    work = _workspace_at(rows, round_up(memory, CACHE_LINE))
    if not memory:
        return work
    work.memory, work.tile_bytes = memory, tile_bytes
    work.buffers = round_up(work.address + fixed_bytes, CACHE_LINE)
    work.pitch, work.key_pitch, work.value_pitch = pitch, key_pitch, value_pitch
    work.tiles = work.address + round_up(_WORKSPACE_BYTES, CACHE_LINE)
    work.scores = at(rows, work.address + front)
    work.additive, work.union = work.scores + block, work.scores + 2 * block
    work.term, work.temp = work.scores + 3 * block, work.scores + 4 * block
    work.rescale = work.temp + block
    work.staging = work.rescale + _SLACK
    work.extra = work.staging + pitch
    work.keys = work.extra + padded(extra_rows)
    work.values = at(rows, work.keys.scalars + block * key_pitch)
    work.cleaned = at(rows, work.values.scalars + block * value_pitch)
    prefetches = work.prefetches
    prefetches.lines = at(rows, work.keys.address + packed_bytes)
    prefetches.fetched, prefetches.queued, prefetches.rate = 0, 0, 0
    fill(work.scores, block, 0.0)  # lanes that a narrow product skips must not hold denormals
    for index in range(n_tiles):
        tile = tile_at(work, index)
        tile.ranges = at(rows, tile.address + _TILE_BYTES)
        first = at(rows, tile.address + head_bytes)
        tile.heads, tile.queries, tile.drop_xor, tile.drop_add = (
            first,
            first + 1,
            first + 2,
            first + 3,
        )
        tile.relative, tile.slopes, tile.row_max, tile.row_sum = (
            first + 4,
            first + 5,
            first + 6,
            first + 7,
        )
        tile.sum_scale, tile.bounds = first + 8, first + 9
        tile.q = first + round_up(9 + 2 * params.n_tests, 4)
        tile.extra = tile.q + padded(params.d_k)
    return work


@inlined
def tile_at(work: Workspace, index: int) -> Any:
    return _tile_at(work.rows, work.tiles + index * work.tile_bytes)


@inlined
def row_stop(params: Params, entry: int) -> int:
    stops = at(params.rows.scalars.int64, params.row_stops)
    return stops[entry] if stops.address else params.n_rows


@routine
def place_tile(params: Params, tile: Tile, entry: int, first_head: int, first_row: int) -> None:
    """Give each lane its head and its query."""
    tile.entry, tile.first_head, tile.first_row = entry, first_head, first_row
    tile.size = min(tile.q.lanes, row_stop(params, entry) - first_row)
    heads, queries = tile.heads.scalars.int32, tile.queries.scalars.int32
    chosen = at(heads.int64, params.chosen.address)
    query = first_row // params.group
    member = first_row - query * params.group
    for lane in range(tile.q.lanes):
        heads[lane] = first_head + member
        queries[lane] = chosen[query] if chosen.address else query
        if lane + 1 < tile.size:
            member += 1
            if member == params.group:
                member, query = 0, query + 1
    tile.offset = params.offset
    if params.offsets.address:
        tile.offset += at(chosen, locate(params, params.offsets, entry, 0))[0]


@inlined
def lane_offset(tile: Tile, x: Operand, lane: int) -> int:
    """From the start of an entry of `x` to a lane's row."""
    head, query = tile.heads.scalars.int32[lane], tile.queries.scalars.int32[lane]
    return head * x.head_step + query * x.row_step


@routine
def read_lanes(
    params: Params, tile: Tile, to: Rows, pitch: int, x: Operand, first: int, n: int
) -> None:
    """Copy columns [first, first + n) of each lane's row of `x`, one row after another."""
    base = locate(params, x, tile.entry, 0) + first * x.column_step
    regular = tile.size if params.group == 1 and not params.chosen.address else 1
    read_rows(to, pitch, x, base + lane_offset(tile, x, 0), x.row_step, regular, n)
    for lane in range(regular, to.lanes):
        target = at(to, to.scalars + lane * pitch)
        read_rows(target, pitch, x, base + lane_offset(tile, x, lane), 0, 1, n)


@routine
def gather(
    params: Params, work: Workspace, tile: Tile, to: Rows, x: Operand, first: int, n: int
) -> None:
    """to[j] gets column first + j of each lane's row of `x`."""
    direct = _direct_columns(params, tile, x, n)
    if direct:
        source = at(to, locate(params, x, tile.entry, 0) + lane_offset(tile, x, 0)).scalars + first
        transpose(to, to.lanes, at(to, source), x.row_step // x.column_step, to.lanes, direct)
    if direct < n:
        read_lanes(params, tile, work.staging, work.pitch, x, first + direct, n - direct)
        transpose(to + direct, to.lanes, work.staging, work.pitch, to.lanes, n - direct)


@inlined
def _direct_columns(params: Params, tile: Tile, x: Operand, n: int) -> int:
    """How many of `n` columns can be transposed in place, with no copy in between."""
    evenly_spaced = tile.size == tile.q.lanes and params.group == 1 and not params.chosen.address
    return n - n % tile.q.squares.lanes if evenly_spaced and is_native(x, tile.q) else 0


@routine
def write_lanes(
    tile: Tile, x: Operand, base: int, source: Rows, pitch: int, n: int, add: bool
) -> None:
    """The inverse of `read_lanes`. `base` is the first column in the tile's entry of `x`."""
    for lane in range(tile.size):
        row = at(source, source.scalars + lane * pitch)
        write_row(x, base + lane_offset(tile, x, lane), row, n, add)


@routine
def scatter(
    params: Params,
    work: Workspace,
    tile: Tile,
    x: Operand,
    skip: int,
    source: Rows,
    n: int,
    add: bool,
) -> None:
    """The inverse of `gather`, from `skip` bytes into each row."""
    base, lanes = locate(params, x, tile.entry, 0) + skip, source.lanes
    direct = 0 if add else _direct_columns(params, tile, x, n)
    if direct:
        target = at(source, base + lane_offset(tile, x, 0))
        transpose(target, x.row_step // x.column_step, source, lanes, direct, lanes)
    if direct < n:
        transpose(work.staging, work.pitch, source + direct, lanes, n - direct, tile.size)
        base += direct * x.column_step
        write_lanes(tile, x, base, work.staging, work.pitch, n - direct, add)


@routine
def prefetch_lanes(
    params: Params, work: Workspace, tile: Tile, x: Operand, first: int, n: int
) -> None:
    """Queue what `gather` would read."""
    base = locate(params, x, tile.entry, 0) + first * x.column_step
    if params.group == 1:
        enqueue_rows(work.prefetches, x, base + lane_offset(tile, x, 0), tile.size, n)
    else:
        for lane in range(tile.size):
            enqueue_rows(work.prefetches, x, base + lane_offset(tile, x, lane), 1, n)


@routine
def load_queries(params: Params, work: Workspace, tile: Tile) -> None:
    gather(params, work, tile, tile.q, params.q, 0, params.d_k)
    q, scale = tile.q, params.options.scale
    for i in range(params.d_k):
        q[i] = q[i] * scale
