"""Products with values that hold NaN or infinity, which must not reach a query that hides them.

A hidden pair has a weight of 0, but 0 * NaN is NaN. So such a product runs on a copy of the values
in which those elements are 0, and they are then added for only the queries that see them.
"""

from ..abi import Operand, Params
from ..jit.pointers import Rows, Scalars
from ..jit.routines import inlined, separate
from ..jit.simd import any_lane, where
from .keys import read_keys
from .operands import zero_non_finite
from .tiles import Tile, Workspace


@inlined
def read_finite_values(
    params: Params, work: Workspace, tile: Tile, x: Operand, key: int, n: int
) -> Scalars:
    """Copy these rows of V, or of its tangent, to work.cleaned."""
    read_keys(params, tile, work.cleaned, work.value_pitch, x, key, n, params.d_v)
    zero_non_finite(work.cleaned.scalars, work.cleaned.scalars, n * work.value_pitch)
    return work.cleaned.scalars


@separate
def add_non_finite_values(
    params: Params,
    work: Workspace,
    tile: Tile,
    x: Operand,
    key: int,
    n: int,
    factors: Rows,
    sums: Rows,
) -> None:
    """sums[i] += factors[j] * x[key + j][i], for non-finite elements and nonzero factors."""
    row = work.staging.scalars
    for j in range(n):
        counts = factors[j] != 0
        if any_lane(counts):
            read_keys(params, tile, work.staging, 0, x, key + j, 1, params.d_v)
            for i in range(params.d_v):
                if row[i] - row[i] != 0:
                    sums[i] += where(counts, factors[j] * row[i], 0)
