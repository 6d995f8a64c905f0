"""The products that sum over the head size, Q Kᵀ and dO Vᵀ, on pairs of bfloat16s."""

from ..abi import Params
from ..jit.bfloat16 import as_pairs
from ..jit.pointers import Rows, Scalars, at, full
from ..jit.routines import inlined, routine
from .gemm import gemm
from .operands import transpose
from .pairs import n_pairs, read_query_pairs
from .prefetch import PrefetchQueue
from .tiles import Tile, Workspace


@routine
def load_queries(params: Params, work: Workspace, tile: Tile) -> None:
    """They are not scaled, which would round them again."""
    read_query_pairs(params, tile, work.staging, work.pitch)
    transpose(tile.q, tile.q.lanes, work.staging, work.pitch, tile.q.lanes, n_pairs(params.d_k))


@inlined
def head_product(
    out: Rows,
    a: Scalars,
    pitch: int,
    rows: int,
    depth: int,
    chunk: int,
    b: Rows,
    width: int,
    prefetches: PrefetchQueue,
) -> None:
    """As `gemm_in_chunks`, in one chunk: next to bfloat16's rounding, the sum's does not show."""
    gemm(out, at(out, 0), as_pairs(a), pitch, rows, n_pairs(depth), as_pairs(b), width, prefetches)


@routine
def apply_scale(params: Params, rows: Rows, n: int) -> None:
    scale = full(rows, params.options.scale)
    for j in range(n):
        rows[j] = rows[j] * scale
