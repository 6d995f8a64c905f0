"""Decode's two products. The head size is in the lanes, and K and V are read where they lie.

They take a list of the keys' addresses, so pages of any size cost nothing more.
"""

from typing import Any

from ..abi import BFLOAT16, FLOAT16, Params
from ..isa import DECODE_LANES
from ..jit.bfloat16 import as_pairs, if_paired
from ..jit.pointers import Rows, Scalars, at, load_each, load_many, on_stack, stored_as, zeros
from ..jit.routines import inlined, routine, separate
from ..jit.simd import add_outer, fma, sum_fours
from .keys import LIST_SIZE, read_keys
from .pairs import n_pairs, read_head_pairs
from .prefetch import Stream, fetch, take
from .tiles import Tile, Workspace, padded

_UNROLL = 8  # keys between two rounds of prefetches
_SPARE_ROWS = 16  # a register tile may reach this far past the end of a part


@inlined
def tile_parts(params: Params, tile: Tile) -> tuple[Rows, Rows, Rows, Rows]:
    """The output, the block's unfinished sums, the softmax's correction and the block's scores."""
    rescale = tile.extra + 2 * padded(params.d_v) + _SPARE_ROWS
    return tile.extra, tile.extra + padded(params.d_v), rescale, rescale + _SPARE_ROWS


@inlined
def tile_rows(params: Params) -> int:
    return 2 * padded(params.d_v) + params.key_block + 3 * _SPARE_ROWS


def _qk(queries: int, keys: int) -> Any:
    """scores[j] = q · keys[j], for a register tile of keys x queries sums."""
    n_sums = queries * keys

    @inlined
    def multiply(
        scores: Rows, q: Rows, d: int, k: Rows, addresses: Scalars, n: int, ahead: Stream
    ) -> None:
        q_step = padded(d) * q.scalars.row_bytes
        registers = (d + q.lanes - 1) // q.lanes
        for group in range((n + keys - 1) // keys):
            j, sums = group * keys, zeros(q, n_sums)
            firsts = load_many(addresses + j, 8, keys, n - j)
            places = take(ahead, keys * registers * k.row_bytes)
            for i in range(registers):
                fetch(places, i * keys * k.row_bytes, keys * k.row_bytes)
                q_parts = load_many(q + i, q_step, queries, queries)
                sums = add_outer(sums, load_each(k + i, firsts), q_parts)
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
    """out[r] = rescale[r] * out[r] + sum of weights[j][r] * v[j], for strips of the head size.

    A block's sum is one chain from its first key to its last, however many calls it takes.
    """
    n_sums = queries * strips

    @inlined
    def add_key(sums: Any, weights: Rows, v: Rows, address: int, registers: int) -> Any:
        factors = load_many(weights.scalars, weights.scalars.row_bytes, queries, queries)
        parts = load_many(at(v, v.address + address), v.row_bytes, strips, registers)
        return add_outer(sums, factors, parts)

    @inlined
    def multiply(
        params: Params, tile: Tile, v: Rows, addresses: Scalars, skip: int, n: int, ahead: Stream
    ) -> None:
        out, unfinished, rescale, weights = tile_parts(params, tile)
        saved, weights = unfinished.registers, weights + skip
        registers = (params.d_v + saved.lanes - 1) // saved.lanes
        for group in range((registers + strips - 1) // strips):
            i, sums, kept = group * strips, zeros(saved, n_sums), saved + group * n_sums
            if skip:
                sums = load_many(kept, kept.row_bytes, n_sums, n_sums)
            for chunk in range(n // _UNROLL):
                places = take(ahead, _UNROLL * strips * v.row_bytes)
                for step in range(_UNROLL):
                    fetch(places, step * strips * v.row_bytes, strips * v.row_bytes)
                    j = chunk * _UNROLL + step
                    sums = add_key(sums, weights + j, v + i, addresses[j], registers - i)
            for j in range(n - n % _UNROLL, n):
                sums = add_key(sums, weights + j, v + i, addresses[j], registers - i)
            if skip + n < tile.n_keys:
                for index in range(n_sums):
                    kept[index] = sums[index]
                continue
            for r in range(queries):
                row = at(saved, out.scalars + r * padded(params.d_v)) + i
                for strip in range(strips):
                    if i + strip < registers:
                        row[strip] = fma(row[strip], rescale.scalars[r], sums[r * strips + strip])

    return multiply


_qk_one, _qk_four = _qk(1, 4), _qk(DECODE_LANES, 2)
_pv_one, _pv_four = _pv(1, 4), _pv(DECODE_LANES, 2)


@separate
def _product(
    params: Params,
    work: Workspace,
    tile: Tile,
    values: bool,
    x: Rows,
    addresses: Scalars,
    skip: int,
    n: int,
) -> None:
    """Row j is `addresses[j]` bytes after `x`."""
    q, scores = tile.q.registers, tile_parts(params, tile)[3] + skip
    if values and tile.size == 1:
        _pv_one(params, tile, x, addresses, skip, n, work.stream)
    elif values:
        _pv_four(params, tile, x, addresses, skip, n, work.stream)
    elif tile.size == 1:
        _qk_one(scores, q, params.d_k, x, addresses, n, work.stream)
    else:
        _qk_four(scores, q, params.d_k, x, addresses, n, work.stream)


@routine
def multiply_copy(
    params: Params, work: Workspace, tile: Tile, values: bool, skip: int, n: int
) -> None:
    """With the rows in work.cleaned."""
    copy = work.cleaned.registers
    addresses = on_stack(copy.scalars.int64, LIST_SIZE)
    for j in range(n):
        addresses[j] = j * (work.value_pitch if values else work.key_pitch) * copy.scalars.row_bytes
    _product(params, work, tile, values, copy, addresses, skip, n)


@inlined
def _multiply_floats(
    params: Params,
    work: Workspace,
    tile: Tile,
    values: bool,
    shift: int,
    addresses: Scalars,
    skip: int,
    n: int,
) -> None:
    """The product with `n` rows of K or of V, from `skip` after the tile's first key.

    They are `shift` bytes after `addresses`, and are read in place if they are whole registers.
    """
    x, d = (params.v, params.d_v) if values else (params.k, params.d_k)
    rows = at(work.scores.registers, shift)
    size = 2 if x.dtype == FLOAT16 or x.dtype == BFLOAT16 else rows.scalars.row_bytes
    if x.column_step != size or d % rows.lanes:
        pitch = work.value_pitch if values else work.key_pitch
        read_keys(params, tile, work.cleaned, pitch, x, tile.key + skip, n, d)
        multiply_copy(params, work, tile, values, skip, n)
    elif x.dtype == BFLOAT16:
        _product(params, work, tile, values, stored_as(rows, "bfloat16"), addresses, skip, n)
    elif x.dtype == FLOAT16:
        _product(params, work, tile, values, stored_as(rows, "float16"), addresses, skip, n)
    else:
        _product(params, work, tile, values, rows, addresses, skip, n)


@separate
def _multiply_pairs(
    params: Params,
    work: Workspace,
    tile: Tile,
    values: bool,
    shift: int,
    addresses: Scalars,
    skip: int,
    n: int,
) -> None:
    """Q Kᵀ on pairs of bfloat16s. P V widens, so that no two keys must be neighbours."""
    if values:
        _multiply_floats(params, work, tile, True, shift, addresses, skip, n)
        return
    x, d, q = params.k, params.d_k, as_pairs(tile.q.registers)
    k, scores = at(q, shift), tile_parts(params, tile)[3] + skip
    if x.column_step != 2 or d % (2 * q.lanes):
        read_head_pairs(params, tile, work.cleaned, work.key_pitch, x, tile.key + skip, n, d)
        k, addresses = at(q, work.cleaned), on_stack(addresses, LIST_SIZE)
        for j in range(n):
            addresses[j] = j * work.key_pitch * q.scalars.row_bytes
    if tile.size == 1:
        _qk_one(scores, q, n_pairs(d), k, addresses, n, work.stream)
    else:
        _qk_four(scores, q, n_pairs(d), k, addresses, n, work.stream)


multiply = if_paired(_multiply_pairs, _multiply_floats)
