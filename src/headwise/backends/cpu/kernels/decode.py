"""Forward for few queries against many keys, which is bound by memory.

The products put the head size in the lanes and read K and V where they lie, in any dtype,
once for a whole GQA group. Between the products, tiles of four queries go through the same
score tile and softmax as everywhere.
"""

from typing import Any

from ..abi import BFLOAT16, FLOAT16, ForwardArgs, Params
from ..isa import DECODE_KEY_BLOCK, DECODE_LANES
from ..jit.bfloat16 import as_pairs, if_paired
from ..jit.pointers import (
    Rows,
    Scalars,
    at,
    load_each,
    load_many,
    on_stack,
    stored_as,
    zeros,
)
from ..jit.routines import inlined, routine, separate
from ..jit.simd import add_outer, fma, sum_fours
from .forward import (
    first_key_of,
    init_job,
    locate_job,
    output_of,
    save_stats,
    softmax_and_dropout,
    zero_hidden_values,
)
from .jobs import worker
from .keys import LIST_SIZE, list_keys, locate_keys, read_keys
from .mask import visible_keys
from .operands import fill, locate
from .pairs import n_pairs, read_head_pairs, read_query_pairs
from .prefetch import N_STREAMS, Streams, advance
from .scores import EMPTY, FULL, finish_scores, next_block, prepare_scores, scale_product
from .softmax import finalize_softmax
from .tiles import Tile, Workspace, allocate_workspace, padded, read_lanes, tile_at, write_lanes

ARGS = ForwardArgs
_UNROLL = 8  # keys between two rounds of prefetches


def _qk(queries: int, keys: int) -> Any:
    """scores[j] = q · keys[j], for a register tile of keys x queries sums."""
    n_sums = queries * keys

    @inlined
    def multiply(
        scores: Rows, q: Rows, d: int, k: Rows, addresses: Scalars, n: int, ahead: Streams
    ) -> None:
        q_step, owed = padded(d) * q.scalars.row_bytes, 0
        registers = (d + q.lanes - 1) // q.lanes
        for group in range((n + keys - 1) // keys):
            j, sums = group * keys, zeros(q, n_sums)
            firsts = load_many(addresses + j, 8, keys, n - j)
            owed = advance(ahead, owed + keys * registers * k.row_bytes)
            for i in range(registers):
                q_parts = load_many(q + i, q_step, queries, queries)
                sums = add_outer(sums, load_each(k, firsts, i), q_parts)
            totals = sum_fours(sums)
            if queries == 1:
                scores[j + 3] = totals[0]  # then spread, a key to a row
                for i in range(keys):
                    scores[j + i] = scores.scalars[(j + 3) * scores.lanes + i]
            else:
                for i in range(len(totals)):
                    scores[j + i] = totals[i]

    return multiply


def _pv(queries: int, strips: int) -> Any:
    """out[r] = rescale[r] * out[r] + sum of weights[j][r] * v[j], for strips of the head size."""
    n_sums = queries * strips

    @inlined
    def add_key(sums: Any, weights: Rows, v: Rows, registers: int) -> Any:
        factors = load_many(weights.scalars, weights.scalars.row_bytes, queries, queries)
        return add_outer(sums, factors, load_many(v, v.row_bytes, strips, registers))

    @inlined
    def multiply(
        out: Rows,
        rescale: Rows,
        weights: Rows,
        d: int,
        v: Rows,
        addresses: Scalars,
        n: int,
        ahead: Streams,
    ) -> None:
        registers, owed = (d + out.lanes - 1) // out.lanes, 0
        for group in range((registers + strips - 1) // strips):
            i, sums = group * strips, zeros(out, n_sums)
            for chunk in range(n // _UNROLL):
                owed = advance(ahead, owed + _UNROLL * strips * v.row_bytes)
                for step in range(_UNROLL):
                    j = chunk * _UNROLL + step
                    sums = add_key(sums, weights + j, at(v, addresses[j]) + i, registers - i)
            for j in range(n - n % _UNROLL, n):
                sums = add_key(sums, weights + j, at(v, addresses[j]) + i, registers - i)
            for r in range(queries):
                row = at(out, out.scalars + r * padded(d)) + i
                for strip in range(strips):
                    if i + strip < registers:
                        row[strip] = fma(row[strip], rescale.scalars[r], sums[r * strips + strip])

    return multiply


_qk_one, _qk_four = _qk(1, 4), _qk(DECODE_LANES, 2)
_pv_one, _pv_four = _pv(1, 4), _pv(DECODE_LANES, 2)


@separate
def _product(
    work: Workspace, tile: Tile, values: bool, d: int, x: Rows, addresses: Scalars, n: int
) -> None:
    q, out, scores = tile.q.registers, tile.extra.registers, work.scores
    if values and tile.size == 1:
        _pv_one(out, work.rescale, scores, d, x, addresses, n, work.value_streams)
    elif values:
        _pv_four(out, work.rescale, scores, d, x, addresses, n, work.value_streams)
    elif tile.size == 1:
        _qk_one(scores, q, d, x, addresses, n, work.key_streams)
    else:
        _qk_four(scores, q, d, x, addresses, n, work.key_streams)


@inlined
def _list_copy(addresses: Scalars, copy: Rows, pitch: int, n: int) -> None:
    for j in range(n):
        addresses[j] = (copy.scalars + j * pitch).address


@routine
def _multiply(params: Params, work: Workspace, tile: Tile, values: bool, key: int, n: int) -> None:
    """The product with K or with V: in place if its rows are whole registers, or from a copy."""
    x, d = (params.v, params.d_v) if values else (params.k, params.d_k)
    rows = work.scores.registers
    addresses = on_stack(rows.scalars.int64, LIST_SIZE)
    size = 2 if x.dtype == FLOAT16 or x.dtype == BFLOAT16 else rows.scalars.row_bytes
    if x.column_step != size or d % rows.lanes:
        read_keys(params, tile, work.cleaned, padded(d), x, key, n, d)
        _list_copy(addresses, work.cleaned, padded(d), n)
        _product(work, tile, values, d, rows, addresses, n)
        return
    list_keys(params, addresses, x, tile.entry, tile.first_head, key, n)
    if x.dtype == BFLOAT16:
        _product(work, tile, values, d, stored_as(rows, "bfloat16"), addresses, n)
    elif x.dtype == FLOAT16:
        _product(work, tile, values, d, stored_as(rows, "float16"), addresses, n)
    else:
        _product(work, tile, values, d, rows, addresses, n)


@inlined
def _qk_floats(params: Params, work: Workspace, tile: Tile, key: int, n: int) -> None:
    _multiply(params, work, tile, False, key, n)


@separate
def _qk_pairs(params: Params, work: Workspace, tile: Tile, key: int, n: int) -> None:
    x, d, q = params.k, params.d_k, as_pairs(tile.q.registers)
    addresses = on_stack(work.scores.scalars.int64, LIST_SIZE)
    if x.column_step != 2 or d % (2 * q.lanes):
        read_head_pairs(params, tile, work.cleaned, work.key_pitch, x, key, n, d)
        _list_copy(addresses, work.cleaned, work.key_pitch, n)
    else:
        list_keys(params, addresses, x, tile.entry, tile.first_head, key, n)
    if tile.size == 1:
        _qk_one(work.scores, q, n_pairs(d), q, addresses, n, work.key_streams)
    else:
        _qk_four(work.scores, q, n_pairs(d), q, addresses, n, work.key_streams)
    scale_product(params, work.scores, n)


@inlined
def _load_floats(params: Params, tile: Tile) -> None:
    read_lanes(params, tile, tile.q, padded(params.d_k), params.q, 0, params.d_k)
    for i in range(padded(params.d_k)):
        tile.q[i] = tile.q[i] * params.options.scale


@inlined
def _load_pairs(params: Params, tile: Tile) -> None:
    read_query_pairs(params, tile, tile.q, padded(n_pairs(params.d_k)))


_score = if_paired(_qk_pairs, _qk_floats)
_load_queries = if_paired(_load_pairs, _load_floats)


@routine
def _aim(
    params: Params, work: Workspace, values: bool, entry: int, head: int, key: int, n: int
) -> None:
    """Have the products with K, or with V, fetch these keys of all the job's heads as they go."""
    x, d = (params.v, params.d_v) if values else (params.k, params.d_k)
    streams = work.value_streams if values else work.key_streams
    table = work.prefetches.lines.scalars.int64 + (DECODE_KEY_BLOCK if values else 0)
    each, count = (max(n, 0) + N_STREAMS - 1) // N_STREAMS, 0
    row_bytes = (params.job_heads - 1) * x.head_step + d * x.column_step
    # Rows that follow one another in memory make one long row.
    joined = each if x.row_step == row_bytes and params.page_size % max(each, 1) == 0 else 1
    while count * joined < each:
        for stream in range(N_STREAMS):
            row = key + min(stream * each + count * joined, n - 1)
            table[count * N_STREAMS + stream] = locate_keys(params, x, entry, head, row, 1)[0]
        count += 1
    streams.table, streams.table_end = table.address, (table + count * N_STREAMS).address
    streams.offset, streams.row_bytes = 0, joined * row_bytes


@inlined
def _fetch_next_block(args: ForwardArgs, work: Workspace, key: int, stop: int) -> None:
    """After the job's last block comes the first of the following job, if that is known."""
    params, entry, head = args.params, tile_at(work, 0).entry, tile_at(work, 0).first_head
    if key >= stop and work.following_job < args.n_jobs:
        entry, head, _, split = locate_job(args, work.following_job)
        key, stop = first_key_of(split), params.n_k
    _aim(params, work, False, entry, head, key, min(DECODE_KEY_BLOCK, stop - key))
    _aim(params, work, True, entry, head, key, min(DECODE_KEY_BLOCK, stop - key))


@inlined
def _attend_block(params: Params, work: Workspace, tile: Tile, key: int, n: int) -> None:
    kind = prepare_scores(params, work, tile, key, n)
    if kind == EMPTY:
        return
    _score(params, work, tile, key, n)
    finish_scores(params, work, tile, key, n, kind, at(work.scores, 0))
    if kind == FULL:
        softmax_and_dropout(params, work, tile, key, n)
        _multiply(params, work, tile, True, key, n)
    else:
        zero_hidden_values(params, work, tile, key, n)
        softmax_and_dropout(params, work, tile, key, n)
        addresses = on_stack(work.scores.scalars.int64, LIST_SIZE)
        _list_copy(addresses, work.cleaned, work.value_pitch, n)
        _product(work, tile, True, params.d_v, work.cleaned.registers, addresses, n)


@inlined
def _write_tile(args: ForwardArgs, work: Workspace, tile: Tile, split: int) -> None:
    params, pitch = args.params, padded(args.params.d_v)
    finalize_softmax(params, work, tile, split == 0)
    for lane in range(tile.size):
        row, factor = at(tile.extra, tile.extra.scalars + lane * pitch), work.rescale.scalars[lane]
        if factor == 0:
            fill(row, pitch // row.lanes, 0.0)
        for i in range(pitch // row.lanes):
            row[i] = row[i] * factor
    base = locate(params, output_of(args), tile.entry, 0) + split * args.split_step
    write_lanes(tile, output_of(args), base, tile.extra, pitch, params.d_v, False)
    save_stats(args, tile, split)


@inlined
def _allocate(args: ForwardArgs) -> Any:
    return allocate_workspace(
        args.params, padded(args.params.d_v), 0
    )  # tile.extra: the output, a row a lane


@inlined
def _run_job(args: ForwardArgs, work: Workspace, job: int) -> None:
    params = args.params
    split, n_tiles, start, stop = init_job(args, work, job)
    for index in range(n_tiles):
        tile = tile_at(work, index)
        fill(tile.q, padded(params.d_k), 0.0)
        _load_queries(params, tile)
        fill(tile.extra, padded(params.d_v), 0.0)
    while start < stop:
        end = min(start + params.key_block, stop)
        following = next_block(params, work, n_tiles, end, stop, params.key_block)
        _fetch_next_block(args, work, following, stop)
        for index in range(n_tiles):
            tile = tile_at(work, index)
            key, n = visible_keys(params, tile, start, end)
            _attend_block(params, work, tile, key, n)
        start = following
    for index in range(n_tiles):
        _write_tile(args, work, tile_at(work, index), split)


kernel = worker(_allocate, _run_job)
