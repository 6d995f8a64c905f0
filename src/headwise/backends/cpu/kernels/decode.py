"""Forward for few queries against many keys, which is bound by memory.

The products put the head size in the lanes and read K and V where they lie, in any dtype,
once for a whole GQA group. Between the products, tiles of four queries go through the same
score tile and softmax as everywhere.
"""

from typing import Any

from ..abi import BFLOAT16, FLOAT16, ForwardArgs, Operand, Params
from ..isa import DECODE_LANES
from ..jit.bfloat16 import as_pairs, if_paired, load_interleaved
from ..jit.pointers import Rows, at, load_many, prefetch, stored_as, zeros
from ..jit.routines import inlined, routine, separate
from ..jit.simd import add_outer, fma, sum_fours
from .forward import init_job, output_of, save_stats, softmax_and_dropout, zero_hidden_values
from .jobs import worker
from .mask import visible_keys
from .operands import CACHE_LINE, fill, locate, prefetch_rows
from .pairs import n_pairs, pair_rows, read_head_pairs, read_query_pairs
from .scores import EMPTY, FULL, finish_scores, next_block, prepare_scores, scale_product
from .softmax import finalize_softmax
from .tiles import (
    Tile,
    Workspace,
    allocate_workspace,
    key_address,
    padded,
    read_keys,
    read_lanes,
    tile_at,
    write_lanes,
)

ARGS = ForwardArgs
_PREFETCH_DISTANCE = 8192  # bytes


def _qk(queries: int, keys: int) -> Any:
    """scores[j] = q · keys[j], for a register tile of keys x queries sums."""
    n_sums = queries * keys

    @inlined
    def multiply(scores: Rows, q: Rows, d: int, k: Rows, step: int, n: int, ahead: int) -> None:
        q_step = padded(d) * q.scalars.row_bytes
        for group in range((n + keys - 1) // keys):
            j, sums = group * keys, zeros(q, n_sums)
            first = at(k, k.address + j * step)
            for i in range((d + q.lanes - 1) // q.lanes):
                ahead = _fetch(ahead, keys * k.row_bytes)
                key_parts = load_many(first + i, step, keys, n - j)
                sums = add_outer(sums, key_parts, load_many(q + i, q_step, queries, queries))
            totals = sum_fours(sums)
            if queries == 1:
                scores[j + 3] = totals[0]  # then spread, a key to a row
                for i in range(keys):
                    scores[j + i] = scores.scalars[(j + 3) * scores.lanes + i]
            else:
                for i in range(len(totals)):
                    scores[j + i] = totals[i]

    return multiply


def _pv(queries: int, strips: int, keys: int = 1) -> Any:
    """out[r] = rescale[r] * out[r] + sum of weights[j][r] * v[j], for strips of the head size.

    With two `keys` at a time, `weights` holds `n` rows of pairs of bfloat16s.
    """
    n_sums, load = queries * strips, load_many if keys == 1 else load_interleaved

    @inlined
    def multiply(
        out: Rows, rescale: Rows, weights: Rows, d: int, v: Rows, step: int, n: int, ahead: int
    ) -> None:
        registers, size = (d + out.lanes - 1) // out.lanes, weights.scalars.row_bytes
        for group in range((registers + strips - 1) // strips):
            i, sums = group * strips, zeros(out, n_sums)
            for j in range(n):
                ahead = _fetch(ahead, keys * strips * v.row_bytes)
                first = at(v, v.address + j * keys * step) + i
                parts = load(first, v.row_bytes if keys == 1 else step, strips, registers - i)
                sums = add_outer(
                    sums, load_many((weights + j).scalars, size, queries, queries), parts
                )
            for r in range(queries):
                row = at(out, out.scalars + r * padded(d)) + i
                for strip in range(strips):
                    if i + strip < registers:
                        row[strip] = fma(row[strip], rescale.scalars[r], sums[r * strips + strip])

    return multiply


@inlined
def _fetch(ahead: int, size: int) -> int:
    """Fetch the other operand's next block at the pace at which this one is used.

    Each line is asked for twice, two pages apart, which measures faster than asking once.
    """
    for line in range((size + CACHE_LINE - 1) // CACHE_LINE):
        prefetch(ahead + line * CACHE_LINE + _PREFETCH_DISTANCE)
        prefetch(ahead + line * CACHE_LINE)
    return ahead + size


_qk_one, _qk_four = _qk(1, 4), _qk(DECODE_LANES, 2)
_pv_one, _pv_four = _pv(1, 4), _pv(DECODE_LANES, 2)
_paired_pv_one, _paired_pv_four = _pv(1, 4, keys=2), _pv(DECODE_LANES, 2, keys=2)


@separate
def _product(
    work: Workspace, tile: Tile, values: bool, d: int, x: Rows, step: int, n: int, ahead: int
) -> None:
    q, out, scores = tile.q.registers, tile.extra.registers, work.scores
    if values and tile.size == 1:
        _pv_one(out, work.rescale, scores, d, x, step, n, ahead)
    elif values:
        _pv_four(out, work.rescale, scores, d, x, step, n, ahead)
    elif tile.size == 1:
        _qk_one(scores, q, d, x, step, n, ahead)
    else:
        _qk_four(scores, q, d, x, step, n, ahead)


@routine
def _multiply_floats(
    params: Params, work: Workspace, tile: Tile, values: bool, key: int, n: int, ahead: int
) -> None:
    """The product with K or with V: in place if its rows are whole registers, or from a copy."""
    x, d = (params.v, params.d_v) if values else (params.k, params.d_k)
    rows = work.scores.registers
    size = 2 if x.dtype == FLOAT16 or x.dtype == BFLOAT16 else rows.scalars.row_bytes
    first = at(rows, key_address(params, tile, x, key))
    if x.column_step != size or d % rows.lanes:
        copy, pitch = work.cleaned.registers, padded(d)
        read_keys(params, tile, work.cleaned, pitch, x, key, n, d)
        _product(work, tile, values, d, copy, pitch * copy.scalars.row_bytes, n, ahead)
    elif x.dtype == BFLOAT16:
        _product(work, tile, values, d, stored_as(first, "bfloat16"), x.row_step, n, ahead)
    elif x.dtype == FLOAT16:
        _product(work, tile, values, d, stored_as(first, "float16"), x.row_step, n, ahead)
    else:
        _product(work, tile, values, d, first, x.row_step, n, ahead)


@separate
def _paired_qk(params: Params, work: Workspace, tile: Tile, key: int, n: int, ahead: int) -> None:
    x, d, q = params.k, params.d_k, as_pairs(tile.q.registers)
    k, step = at(q, key_address(params, tile, x, key)), x.row_step
    if x.column_step != 2 or d % (2 * q.lanes):
        read_head_pairs(params, tile, work.cleaned, work.key_pitch, x, key, n, d)
        k, step = at(q, work.cleaned), work.key_pitch * q.scalars.row_bytes
    if tile.size == 1:
        _qk_one(work.scores, q, n_pairs(d), k, step, n, ahead)
    else:
        _qk_four(work.scores, q, n_pairs(d), k, step, n, ahead)
    scale_product(params, work.scores, n)


@separate
def _paired_pv(params: Params, work: Workspace, tile: Tile, key: int, n: int, ahead: int) -> None:
    """Interleaving two keys takes fewer instructions than widening them."""
    x, d, out = params.v, params.d_v, tile.extra.registers
    if x.column_step != 2 or d % out.lanes or n & 1:
        read_keys(params, tile, work.cleaned, work.value_pitch, x, key, n, d)
        step = work.value_pitch * out.scalars.row_bytes
        _product(work, tile, True, d, work.cleaned.registers, step, n, ahead)
        return
    pair_rows(work.scores, work.scores, n)
    v = stored_as(at(out, key_address(params, tile, x, key)), "bfloat16")
    if tile.size == 1:
        _paired_pv_one(out, work.rescale, as_pairs(work.scores), d, v, x.row_step, n >> 1, ahead)
    else:
        _paired_pv_four(out, work.rescale, as_pairs(work.scores), d, v, x.row_step, n >> 1, ahead)


@inlined
def _multiply_pairs(
    params: Params, work: Workspace, tile: Tile, values: bool, key: int, n: int, ahead: int
) -> None:
    if values:
        _paired_pv(params, work, tile, key, n, ahead)
    else:
        _paired_qk(params, work, tile, key, n, ahead)


@inlined
def _load_floats(params: Params, tile: Tile) -> None:
    read_lanes(params, tile, tile.q, padded(params.d_k), params.q, 0, params.d_k)
    for i in range(padded(params.d_k)):
        tile.q[i] = tile.q[i] * params.options.scale


@inlined
def _load_pairs(params: Params, tile: Tile) -> None:
    read_query_pairs(params, tile, tile.q, padded(n_pairs(params.d_k)))


_multiply = if_paired(_multiply_pairs, _multiply_floats)
_load_queries = if_paired(_load_pairs, _load_floats)


@routine
def _upcoming(
    params: Params, work: Workspace, tile: Tile, x: Operand, key: int, n: int, d: int
) -> int:
    """Where a product should fetch ahead. Rows that lie apart are fetched now instead."""
    address, row_bytes = key_address(params, tile, x, key), d * x.column_step
    if x.row_step == row_bytes:
        return address
    if row_bytes <= 8 * d:
        prefetch_rows(address, x.row_step, n, row_bytes)
    return work.keys.address


@inlined
def _attend_block(params: Params, work: Workspace, tile: Tile, key: int, n: int) -> None:
    kind = prepare_scores(params, work, tile, key, n)
    if kind == EMPTY:
        return
    _multiply(
        params,
        work,
        tile,
        False,
        key,
        n,
        _upcoming(params, work, tile, params.v, key, n, params.d_v),
    )
    finish_scores(params, work, tile, key, n, kind, at(work.scores, 0))
    ahead = _upcoming(params, work, tile, params.k, key + n, n, params.d_k)
    if kind == FULL:
        softmax_and_dropout(params, work, tile, key, n)
        _multiply(params, work, tile, True, key, n, ahead)
    else:
        zero_hidden_values(params, work, tile, key, n)
        softmax_and_dropout(params, work, tile, key, n)
        copy = work.cleaned.registers
        _product(
            work, tile, True, params.d_v, copy, work.value_pitch * copy.scalars.row_bytes, n, ahead
        )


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
        for index in range(n_tiles):
            tile = tile_at(work, index)
            key, n = visible_keys(params, tile, start, min(start + params.key_block, stop))
            _attend_block(params, work, tile, key, n)
        start = next_block(params, work, n_tiles, start + params.key_block, stop, params.key_block)
    for index in range(n_tiles):
        _write_tile(args, work, tile_at(work, index), split)


kernel = worker(_allocate, _run_job)
