"""Reading and writing the caller's arrays: the one place that knows strides and dtypes."""

from typing import Any

from ..abi import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Operand
from ..jit.pointers import Rows, Scalars, at, full, prefetch, stored_as, transpose_square
from ..jit.routines import inlined, routine, separate
from ..jit.simd import any_lane, fma

CACHE_LINE = 64


@routine
def locate(shape: Any, x: Operand, entry: int, head: int) -> int:
    """The address of one head. `entry` counts through the leading axes of `shape` in C order."""
    address, steps = x.address + head * x.head_step, x.lead_steps
    for axis in range(shape.n_lead - 1):
        outer = entry // shape.lead[axis]
        address += (entry - outer * shape.lead[axis]) * steps[axis]
        entry = outer
    return address + entry * steps[max(shape.n_lead - 1, 0)]


@inlined
def is_native(x: Operand, like: Rows) -> bool:
    """Whether rows of `x` can be used as they lie, and are a whole number of scalars apart."""
    size = like.scalars.row_bytes
    same_dtype = x.dtype == (FLOAT64 if size == 8 else FLOAT32)
    return same_dtype and x.column_step == size and x.row_step % size == 0


@inlined
def round_up(n: int, unit: int) -> int:
    return (n + unit - 1) // unit * unit


@inlined
def _convert_rows(
    to: Rows, to_step: int, source: Rows, row_step: int, column_step: int, rows: int, n: int
) -> None:
    whole = n // to.lanes if column_step == source.scalars.row_bytes else 0
    for row in range(rows):
        target, first = at(to, to.scalars + row * to_step), source.address + row * row_step
        for i in range(whole):
            target[i] = at(source, first)[i]
        if whole * to.lanes < n:
            target[(n - 1) // to.lanes] = 0
            for i in range(whole * to.lanes, n):
                target.scalars[i] = at(source.scalars, first + i * column_step)[0]


@separate
def read_rows(
    to: Rows, to_step: int, x: Operand, address: int, row_step: int, rows: int, n: int
) -> None:
    """Copy rows of `n` elements to scratch, `to_step` scalars apart, in the kernel's dtype.

    Each is padded with zeros to whole registers. Booleans become 0 and -inf.
    """
    target, step = to.registers, x.column_step
    source = at(target, address)
    if x.dtype == FLOAT32:
        _convert_rows(target, to_step, stored_as(source, "float32"), row_step, step, rows, n)
    elif x.dtype == BFLOAT16:
        _convert_rows(target, to_step, stored_as(source, "bfloat16"), row_step, step, rows, n)
    elif x.dtype == FLOAT16:
        _convert_rows(target, to_step, stored_as(source, "float16"), row_step, step, rows, n)
    elif x.dtype == FLOAT64:
        _convert_rows(target, to_step, stored_as(source, "float64"), row_step, step, rows, n)
    else:
        _convert_rows(target, to_step, stored_as(source, "bool"), row_step, step, rows, n)


@routine
def write_row(x: Operand, address: int, source: Rows, n: int, add: bool) -> None:
    """Store or add `n` scalars. `x` is in the kernel's dtype, or in float64."""
    registers, target = source.registers, at(source.registers, address)
    size = source.scalars.row_bytes
    native = (x.dtype == FLOAT64) == (size == 8)
    whole = n // target.lanes if native and x.column_step == size else 0
    if add:
        for i in range(whole):
            target[i] += registers[i]
    else:
        for i in range(whole):
            target[i] = registers[i]
    for i in range(whole * target.lanes, n):
        cell = at(source.scalars, address + i * x.column_step)
        if native:
            cell[0] = cell[0] + source.scalars[i] if add else source.scalars[i]
        else:
            cell.float64[0] = source.scalars[i] + (cell.float64[0] if add else 0.0)


@separate
def transpose(to: Rows, to_step: int, source: Rows, source_step: int, rows: int, n: int) -> None:
    """to[j][i] = source[i][j] for i < rows and j < n, both rounded up to whole squares.

    The steps are in scalars.
    """
    side, size = to.squares.lanes, to.scalars.row_bytes
    for i in range((rows + side - 1) // side):
        for j in range((n + side - 1) // side):
            target = at(to.squares, to.scalars + (j * to_step + i) * side)
            square = source.scalars + (i * source_step + j) * side
            transpose_square(target, to_step * size, square, source_step * size)


@routine
def all_finite(source: Rows, step: int, rows: int, n: int) -> bool:
    """Whether the rows that `read_rows` wrote hold no NaN and no infinity."""
    registers = source.registers
    zero = full(registers, 0)
    for row in range(rows):
        values, row_zero = at(registers, source.scalars + row * step), full(registers, 0)
        for i in range((n + registers.lanes - 1) // registers.lanes):
            row_zero = fma(values[i], 0, row_zero)
        zero += row_zero
    return not any_lane(zero != 0)


@routine
def zero_non_finite(to: Scalars, source: Scalars, n: int) -> None:
    for i in range(n):
        to[i] = source[i] if source[i] - source[i] == 0 else 0


@inlined
def fill(to: Rows, rows: int, value: float) -> None:
    for i in range(rows):
        to[i] = value


@inlined
def prefetch_rows(address: int, row_step: int, rows: int, row_bytes: int) -> None:
    for row in range(rows):
        for line in range((row_bytes + CACHE_LINE - 1) // CACHE_LINE):
            prefetch(address + row * row_step + line * CACHE_LINE)
