"""Prefill's P V on pairs of bfloat16s, along the keys."""

from math import inf

from ..abi import Params
from ..jit.bfloat16 import as_bits, as_pairs
from ..jit.routines import inlined, routine
from ..jit.simd import any_lane
from .forward import softmax_and_dropout
from .gemm import gemm_transposed
from .pairs import n_pairs, pair_rows, read_key_pairs, splits_a_pair
from .tiles import Tile, Workspace


@routine
def _zero_hidden_values(params: Params, work: Workspace, n: int) -> None:
    """In work.cleaned, where no lane sees the key: 0 * NaN would be NaN."""
    for j in range(n):
        if not any_lane(work.scores[j] != -inf):
            bits = as_bits(work.cleaned.scalars + (j >> 1) * work.value_pitch) + (j & 1)
            for i in range(params.d_v):
                bits[2 * i] = 0


@inlined
def add_values(
    params: Params,
    work: Workspace,
    tile: Tile,
    first: int,
    count: int,
    key: int,
    n: int,
    finite: bool,
) -> None:
    pitch, d_v = work.value_pitch, params.d_v
    values = work.values.scalars + ((key - first) >> 1) * pitch
    if not finite or splits_a_pair(key - first, n, count):
        read_key_pairs(params, tile, work.cleaned, pitch, params.v, key, n, d_v)
        _zero_hidden_values(params, work, 0 if finite else n)
        values = work.cleaned.scalars
    softmax_and_dropout(params, work, tile, key, n)
    pair_rows(work.scores, work.scores, n)
    a, b = as_pairs(values), as_pairs(work.scores)
    gemm_transposed(
        tile.extra, work.rescale, a, pitch, d_v, n_pairs(n), b, tile.size, work.prefetches
    )
