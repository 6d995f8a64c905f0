"""The register-tiled product that serves forward, backward and the summaries.

    out[r] = keep * out[r] + sum over i < depth of a[r * a_row + i * a_step] * b[i],  for r < rows

`a` is read as scalars and broadcast. `out[r]`, `b[i]` and `keep` are rows of lanes, and the rows of
`out` and `b` lie `step` scalars apart. With a null `keep`, `out` is only written. The sum starts
from zero, so that rounding error does not grow with the number of blocks added.
"""

from typing import Any

from headwise.cpu.kernels.pointers import Rows, Scalars, at, load_many, zeros
from headwise.cpu.kernels.routines import inlined, routine
from headwise.cpu.kernels.simd import add_outer, fma


def _register_tile(height: int) -> Any:
    @inlined
    def multiply(
        out: Rows, keep: Rows, a: Scalars, a_row: int, a_step: int, depth: int, b: Rows, step: int
    ) -> None:
        sums = zeros(b, height)
        for i in range(depth):
            column = load_many(a + i * a_step, a_row * a.row_bytes, height, height)
            sums = add_outer(sums, column, (at(b, b.scalars + i * step)[0],))
        if keep.address:
            kept = keep[0]
            for r in range(height):
                row = at(out, out.scalars + r * step)
                row[0] = fma(row[0], kept, sums[r])
        else:
            for r in range(height):
                at(out, out.scalars + r * step)[0] = sums[r]

    return multiply


_six_rows, _four_rows, _one_row = map(_register_tile, (6, 4, 1))


@routine
def _all_rows(
    out: Rows,
    keep: Rows,
    a: Scalars,
    a_row: int,
    a_step: int,
    rows: int,
    depth: int,
    b: Rows,
    step: int,
) -> None:
    while rows:
        # Four rows still hide the latency of a multiply-add, so 8 is cut as 4 + 4, not 6 + 2.
        if rows >= 6 and rows != 8 and rows != 9:
            _six_rows(out, keep, a, a_row, a_step, depth, b, step)
            done = 6
        elif rows >= 4:
            _four_rows(out, keep, a, a_row, a_step, depth, b, step)
            done = 4
        else:
            _one_row(out, keep, a, a_row, a_step, depth, b, step)
            done = 1
        out, a, rows = at(out, out.scalars + done * step), a + done * a_row, rows - done


@inlined
def matmul(
    out: Rows,
    keep: Rows,
    a: Scalars,
    a_row: int,
    a_step: int,
    rows: int,
    depth: int,
    b: Rows,
    step: int,
    width: int,
) -> None:
    """Only the first `width` lanes are needed; the others may be left as they were."""
    if 2 * width > out.lanes:
        _all_rows(out, keep, a, a_row, a_step, rows, depth, b, step)
    else:
        _all_rows(out.halves, keep.halves, a, a_row, a_step, rows, depth, b.halves, step)
