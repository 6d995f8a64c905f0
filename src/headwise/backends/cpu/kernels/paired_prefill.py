"""Prefill's P V on pairs of bfloat16s, along the keys."""

from ..abi import Params
from ..jit.bfloat16 import as_pairs
from ..jit.routines import inlined
from .forward import softmax_and_dropout
from .gemm import gemm_transposed
from .pairs import n_pairs, pair_rows, read_key_pairs, splits_a_pair, zero_non_finite_pairs
from .tiles import Tile, Workspace


@inlined
def add_values(
    params: Params,
    work: Workspace,
    tile: Tile,
    first: int,
    count: int,
    key: int,
    n: int,
    only_finite: bool,
) -> None:
    pitch, d_v = work.value_pitch, params.d_v
    values = work.values.scalars + ((key - first) >> 1) * pitch
    if only_finite or splits_a_pair(key - first, n, count):
        read_key_pairs(params, tile, work.cleaned, pitch, params.v, key, n, d_v)
        if only_finite:
            zero_non_finite_pairs(work.cleaned, pitch, n, d_v)
        values = work.cleaned.scalars
    softmax_and_dropout(params, work, tile, key, n)
    pair_rows(work.scores, work.scores, n)
    a, b = as_pairs(values), as_pairs(work.scores)
    gemm_transposed(
        tile.extra, work.rescale, a, pitch, d_v, n_pairs(n), b, tile.size, work.prefetches
    )
