"""Backward's gradients on pairs of bfloat16s: dQ along the keys, dK and dV along the queries."""

from ..abi import Params
from ..jit.bfloat16 import as_bits, as_pairs, round_lanes
from ..jit.pointers import Rows, Scalars, at, full
from ..jit.routines import inlined, routine
from ..jit.simd import fma
from .gemm import gemm, gemm_transposed
from .pairs import n_pairs, pair_rows, read_key_pairs, splits_a_pair, zero_non_finite_pairs
from .tiles import Tile, Workspace, gather, padded, tile_at


@routine
def sum_delta(delta: Rows, out: Rows, d_out: Rows, d: int) -> None:
    """O · dO in the order of a product of pairs, which adds the second of each first."""
    total = full(delta, 0)
    for step in range(2 * n_pairs(d)):
        if step ^ 1 < d:
            total = fma(out[step ^ 1], d_out[step ^ 1], total)
    delta[0] = total


@inlined
def load_queries(params: Params, work: Workspace, tile: Tile) -> None:
    """As floats, for `pair_tile`. They are not scaled, so dK is scaled after its product."""
    gather(params, work, tile, tile.q, params.q, 0, params.d_k)


@routine
def pair_tile(tile: Tile, columns: Rows, panels: Rows, d: int) -> None:
    """Q or dO: its `columns` become pairs along the head size, and its panels along the queries."""
    pair_rows(columns, columns, d)
    for p in range((d + panels.lanes - 1) // panels.lanes):
        panel = panels + p * panels.lanes
        pair_rows(panel, panel, tile.size)


@routine
def _read_finite_keys(params: Params, work: Workspace, to: Rows, key: int, n: int) -> Scalars:
    read_key_pairs(params, tile_at(work, 0), to, work.key_pitch, params.k, key, n, params.d_k)
    zero_non_finite_pairs(to, work.key_pitch, n, params.d_k)
    return to.scalars


@inlined
def finite_keys(params: Params, work: Workspace, first: int, count: int) -> Scalars:
    """The block's pairs of keys fill at most the first half of work.cleaned."""
    return _read_finite_keys(params, work, work.cleaned, first, count)


@inlined
def add_to_queries(
    params: Params,
    work: Workspace,
    tile: Tile,
    dq: Rows,
    d_scores: Rows,
    block: Scalars,
    first: int,
    count: int,
    key: int,
    n: int,
) -> None:
    pitch = work.key_pitch
    keys = block + ((key - first) >> 1) * pitch
    if splits_a_pair(key - first, n, count):
        keys = _read_finite_keys(params, work, at(dq, block + n_pairs(count) * pitch), key, n)
    pair_rows(work.temp, d_scores, n)
    a, b = as_pairs(keys), as_pairs(work.temp)
    gemm_transposed(
        dq, work.rescale, a, pitch, params.d_k, n_pairs(n), b, tile.size, work.prefetches
    )


@routine
def add_to_keys(
    params: Params,
    work: Workspace,
    tile: Tile,
    sums: Rows,
    factors: Rows,
    n: int,
    panels: Rows,
    d: int,
) -> None:
    lanes, rounded = sums.lanes, as_pairs(work.temp).halves
    for j in range(n):
        rounded[j] = round_lanes(factors, factors[j])
    for j in range(n if tile.size & 1 else 0):  # the unused lane in the last pair
        as_bits(rounded + j)[tile.size] = 0
    a, depth = rounded.scalars, n_pairs(tile.size)
    for p in range((d + lanes - 1) // lanes):
        out, panel = sums + p * padded(params.key_block), as_pairs(panels + p * lanes)
        gemm(out, work.rescale, a, rounded.lanes, n, depth, panel, d - p * lanes, work.prefetches)
