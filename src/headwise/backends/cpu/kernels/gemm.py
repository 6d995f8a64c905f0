"""The register-tiled GEMM micro-kernel, which serves forward, backward and the summaries.

    gemm:             out[r] = rescale * out[r] + the sum over i < depth of a[r][i] * b[i]
    gemm_transposed:  the same with a[i][r]

for r < rows. `a` is read as scalars, in rows `pitch` apart, and broadcast. `out[r]`, `b[i]` and
`rescale` are rows of lanes, of which only the first `width` are needed. With a null `rescale`,
`out` is only written. The sum starts from zero, so rounding error does not grow with the blocks
added. Along the way, it issues the queued `prefetches`.
"""

from typing import Any

from ..jit.pointers import Rows, Scalars, at, load_many, on_stack, zeros
from ..jit.routines import inlined, separate
from ..jit.simd import add_outer, fma
from .prefetch import PrefetchQueue, issue_prefetches


def _register_tile(height: int, spacing: int) -> Any:
    @inlined
    def multiply(
        out: Rows, rescale: Rows, a: Scalars, row_step: int, depth_step: int, depth: int, b: Rows
    ) -> None:
        sums = zeros(b, height)
        for i in range(depth):
            column = load_many(a + i * depth_step, row_step * a.row_bytes, height, height)
            sums = add_outer(sums, column, (b[i * spacing],))
        if rescale.address:
            factor = rescale[0]
            for r in range(height):
                out[r * spacing] = fma(out[r * spacing], factor, sums[r])
        else:
            for r in range(height):
                out[r * spacing] = sums[r]

    return multiply


def _all_rows(transposed: bool, spacing: int) -> Any:
    """With a spacing of 2, every other row is skipped: these are the first halves of wider rows."""
    six_rows, four_rows, one_row = (_register_tile(height, spacing) for height in (6, 4, 1))

    @separate
    def multiply(
        out: Rows,
        rescale: Rows,
        a: Scalars,
        pitch: int,
        rows: int,
        depth: int,
        b: Rows,
        prefetches: PrefetchQueue,
    ) -> None:
        row_step, depth_step = (1, pitch) if transposed else (pitch, 1)
        # Four rows still hide the latency of a multiply-add, so 8 is cut as 4 + 4, not 6 + 2.
        while rows >= 6 and rows != 8 and rows != 9:
            issue_prefetches(prefetches)
            six_rows(out, rescale, a, row_step, depth_step, depth, b)
            out, a, rows = out + 6 * spacing, a + 6 * row_step, rows - 6
        while rows >= 4:
            four_rows(out, rescale, a, row_step, depth_step, depth, b)
            out, a, rows = out + 4 * spacing, a + 4 * row_step, rows - 4
        for r in range(rows):
            one_row(out + r * spacing, rescale, a + r * row_step, row_step, depth_step, depth, b)

    return multiply


def _product(transposed: bool) -> Any:
    whole, half = _all_rows(transposed, 1), _all_rows(transposed, 2)

    @inlined
    def multiply(
        out: Rows,
        rescale: Rows,
        a: Scalars,
        pitch: int,
        rows: int,
        depth: int,
        b: Rows,
        width: int,
        prefetches: PrefetchQueue,
    ) -> None:
        if 2 * width > out.lanes:
            whole(out, rescale, a, pitch, rows, depth, b, prefetches)
        else:
            half(out.halves, rescale.halves, a, pitch, rows, depth, b.halves, prefetches)

    return multiply


gemm, gemm_transposed = _product(False), _product(True)


@inlined
def gemm_in_chunks(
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
    """`gemm`, summing `chunk` terms at a time: short sums round less than one long one."""
    ones = on_stack(out, 1)
    ones[0] = 1
    i = 0
    while i < max(depth, 1):
        rescale = ones if i else at(out, 0)
        gemm(out, rescale, a + i, pitch, rows, min(chunk, depth - i), b + i, width, prefetches)
        i += chunk
