"""A NumPy array or a tensor as a kernel's `Operand`. The caller keeps it alive."""

from functools import lru_cache
from typing import Any

import numpy as np

from headwise.backends.cpu import abi
from headwise.backends.cpu.abi import Operand
from headwise.core.arrays import Array, checked_address, extent, name_of, strides

_ABSENT = Operand()
_DTYPES = {
    "float32": abi.FLOAT32,
    "float64": abi.FLOAT64,
    "float16": abi.FLOAT16,
    "bfloat16": abi.BFLOAT16,
    "bool": abi.BOOL,
    "int32": abi.INTEGER,
    "int64": abi.INTEGER,
}


def operand(x: Array | None) -> Operand:
    if x is None:
        return _ABSENT
    described = Operand.from_buffer_copy(layout(x.shape, strides(x), x.dtype))
    described.address = address(x, described.extent)
    return described


def address(x: Array, elements: int | None = None) -> int:
    """Every array reaches a kernel through here. `elements` is its extent, if that is known."""
    if isinstance(x, np.ndarray):
        return x.__array_interface__["data"][0]
    return checked_address(x, elements)


@lru_cache(maxsize=512)
def layout(shape: tuple[int, ...], given: tuple[int, ...], dtype: Any) -> Operand:
    """Without an address. The result is shared, so copy it before changing it."""
    unit = 1 if isinstance(dtype, np.dtype) else dtype.itemsize  # torch counts in elements
    steps = [0 if size == 1 else unit * step for size, step in zip(shape, given, strict=True)][::-1]
    column, row, head = (*steps, 0, 0, 0)[:3]
    return Operand(
        0, _DTYPES[name_of(dtype)], column, row, head, tuple(steps[3:]), extent(shape, given)
    )
