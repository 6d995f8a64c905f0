"""Forward for few queries against many keys, which is bound by memory.

K and V are read once for a whole GQA group, and in the order in which they lie: where a token's
heads are side by side, a job takes several, a few keys at a time. Between the products, tiles of
four queries go through the same score tile and softmax as everywhere.
"""

from typing import Any

from ..abi import ForwardArgs, Params
from ..isa import DECODE_KEY_BLOCK
from ..jit.bfloat16 import if_paired
from ..jit.pointers import at, full, on_stack
from ..jit.routines import inlined, routine
from ..jit.simd import fma, sum_lanes
from .decode_products import multiply, multiply_copy, tile_parts, tile_rows
from .forward import (
    check_output,
    finalize_tile,
    first_key_of,
    init_job,
    locate_job,
    output_of,
    save_stats,
    separates_non_finite,
    softmax_and_dropout,
    with_retries,
)
from .jobs import worker
from .keys import LIST_SIZE, list_keys, locate_keys
from .mask import visible_keys
from .non_finite import add_non_finite_values, read_finite_values
from .operands import fill, locate
from .pairs import n_pairs, read_query_pairs
from .prefetch import next_run
from .scores import EMPTY, finish_scores, next_block, prepare_scores, scale_product
from .tiles import Tile, Workspace, allocate_workspace, padded, read_lanes, tile_at, write_lanes

ARGS = ForwardArgs
_LEAD_BYTES = 2**13
_CHUNK_BYTES, _MIN_CHUNK = 2**15, 8  # rows a memory page apart share a set of the L1 cache


@inlined
def _load_floats(params: Params, tile: Tile) -> None:
    read_lanes(params, tile, tile.q, padded(params.d_k), params.q, 0, params.d_k)
    q, scale = tile.q.registers, params.options.scale
    for i in range(padded(params.d_k) * tile.q.lanes // q.lanes):
        q[i] = q[i] * scale


@inlined
def _load_pairs(params: Params, tile: Tile) -> None:
    read_query_pairs(params, tile, tile.q, padded(n_pairs(params.d_k)))


_load_queries = if_paired(_load_pairs, _load_floats)


@inlined
def _chunk_keys(params: Params) -> int:
    """How many keys of a block all the job's heads take before the next ones."""
    keys, row_bytes = DECODE_KEY_BLOCK, params.job_heads * params.k.head_step
    while params.job_heads > 1 and keys > _MIN_CHUNK and keys * row_bytes > _CHUNK_BYTES:
        keys >>= 1
    return keys


@routine
def _fetch(
    params: Params, work: Workspace, values: bool, entry: int, head: int, key: int, n: int
) -> None:
    """Have the coming products fetch these rows of K or V, for all the job's heads."""
    x, d = (params.v, params.d_v) if values else (params.k, params.d_k)
    stream, table = work.stream, work.prefetches.lines.scalars.int64
    row_bytes, count = (params.job_heads - 1) * x.head_step + d * x.column_step, 0
    # Rows that follow one another in memory make one run.
    joined = max(min(n, params.page_size) if params.page_size else n, 1)
    crosses_pages = params.page_size > 0 and (params.page_size % joined != 0 or key % joined != 0)
    if crosses_pages or x.row_step != row_bytes:
        joined = 1
    while count * joined < n:
        table[count] = locate_keys(params, x, entry, head, key + count * joined, 1)[0]
        count += 1
    if count:
        table[count] = locate_keys(params, x, entry, head, min(key + n, params.n_k - 1), 1)[0]
    stream.table, stream.table_end = table.address, (table + count).address
    stream.run_bytes, stream.lead = joined * row_bytes, min(_LEAD_BYTES, joined * row_bytes)
    next_run(stream)


@inlined
def _fetch_chunk(
    args: ForwardArgs, work: Workspace, place: int, start: int, following: int, stop: int
) -> None:
    """`place` counts the keys of this block's K, then of its V, then of the following block's.

    After the job's last block comes the first of the following job, if that is known.
    """
    params, entry, head = args.params, tile_at(work, 0).entry, tile_at(work, 0).first_head
    if place >= 2 * DECODE_KEY_BLOCK:
        start = following
        if following >= stop and work.following_job < args.n_jobs:
            entry, head, _, split = locate_job(args, work.following_job)
            start, stop = first_key_of(split), params.n_k
    values, key = (place // DECODE_KEY_BLOCK & 1) != 0, start + place % DECODE_KEY_BLOCK
    _fetch(params, work, values, entry, head, key, min(_chunk_keys(params), stop - key))


@routine
def _multiply_block(
    args: ForwardArgs,
    work: Workspace,
    n_tiles: int,
    values: bool,
    start: int,
    following: int,
    stop: int,
) -> None:
    params, leader, chunk = args.params, tile_at(work, 0), _chunk_keys(args.params)
    x, n = params.v if values else params.k, min(DECODE_KEY_BLOCK, stop - start)
    addresses, per_head = (
        on_stack(work.scores.scalars.int64, LIST_SIZE),
        n_tiles // params.job_heads,
    )
    list_keys(params, addresses, x, leader.entry, leader.first_head, start, n)
    for part in range((n + chunk - 1) // chunk):
        place = (part + 1) * chunk + (DECODE_KEY_BLOCK if values else 0)
        _fetch_chunk(args, work, place, start, following, stop)
        for head in range(params.job_heads):
            for index in range(head * per_head, (head + 1) * per_head):
                tile, shift = tile_at(work, index), head * x.head_step
                key = max(start + part * chunk, tile.key)
                count = min(start + (part + 1) * chunk, tile.key + tile.n_keys) - key
                if count > 0:
                    rows = addresses + (key - start)
                    multiply(params, work, tile, values, shift, rows, key - tile.key, count)


@routine
def _add_values_apart(params: Params, work: Workspace, tile: Tile) -> None:
    """P V, with the finite values and the others in turn."""
    key, n, pitch = tile.key, tile.n_keys, padded(params.d_v)
    read_finite_values(params, work, tile, params.v, key, n)
    multiply_copy(params, work, tile, True, 0, n)
    out, sums, _, _ = tile_parts(params, tile)  # the second is free between two products
    fill(sums, params.d_v, 0.0)
    add_non_finite_values(params, work, tile, params.v, key, n, work.additive, sums)
    for lane in range(tile.size):
        for i in range(params.d_v):
            out.scalars[lane * pitch + i] += (sums + i).scalars[lane]


@inlined
def _weigh(params: Params, work: Workspace, tile: Tile) -> None:
    """Turn the tile's products into weights. If its values need care, add them at once."""
    key, n = tile.key, tile.n_keys
    _, _, work.rescale, work.scores = tile_parts(params, tile)
    kind = prepare_scores(params, work, tile, key, n)
    if kind == EMPTY:
        tile.n_keys = 0
        return
    scale_product(params, work.scores, n)
    finish_scores(params, work, tile, key, n, kind, at(work.scores, 0))
    softmax_and_dropout(params, work, tile, key, n)
    if separates_non_finite(work, kind):
        _add_values_apart(params, work, tile)
        tile.n_keys = 0


@inlined
def _write_tile(args: ForwardArgs, work: Workspace, tile: Tile, split: int) -> None:
    params, pitch, out = args.params, padded(args.params.d_v), tile.extra.registers
    finalize_tile(params, work, tile, split)
    work.temp[0] = 0
    for lane in range(tile.size):
        row, factor = at(out, out.scalars + lane * pitch), work.rescale.scalars[lane]
        if factor == 0:
            fill(row, pitch // row.lanes, 0.0)
        zeros = full(row, 0)
        for i in range(pitch // row.lanes):
            row[i] = result = row[i] * factor
            zeros = fma(result, 0, zeros)
        work.temp.scalars[lane] = sum_lanes(zeros)
    check_output(work, tile, work.temp[0])
    base = locate(params, output_of(args), tile.entry, 0) + split * args.split_step
    write_lanes(tile, output_of(args), base, tile.extra, pitch, params.d_v, False)
    save_stats(args, tile, split)


@inlined
def _allocate(args: ForwardArgs) -> Any:
    return allocate_workspace(args.params, tile_rows(args.params), 0)


@inlined
def _attempt_job(args: ForwardArgs, work: Workspace, job: int) -> None:
    params = args.params
    split, n_tiles, start, stop = init_job(args, work, job)
    for index in range(n_tiles):
        tile = tile_at(work, index)
        fill(tile.q, padded(params.d_k), 0.0)
        _load_queries(params, tile)
        fill(tile.extra, padded(params.d_v), 0.0)
    while start < stop:
        end = min(start + DECODE_KEY_BLOCK, stop)
        following = next_block(params, work, n_tiles, end, stop, DECODE_KEY_BLOCK)
        for index in range(n_tiles):
            tile = tile_at(work, index)
            tile.key, tile.n_keys = visible_keys(params, tile, start, end)
        _multiply_block(args, work, n_tiles, False, start, following, stop)
        for index in range(n_tiles):
            _weigh(params, work, tile_at(work, index))
        _multiply_block(args, work, n_tiles, True, start, following, stop)
        start = following
    for index in range(n_tiles):
        _write_tile(args, work, tile_at(work, index), split)


_run_job = with_retries(_attempt_job)
kernel = worker(_allocate, _run_job)
