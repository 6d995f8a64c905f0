"""A NumPy array, a tensor or a Buffer as a kernel's `Operand`. The caller keeps it alive."""

from functools import lru_cache
from typing import Any, NamedTuple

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


class Buffer(NamedTuple):
    """An array of a plan, which lies `offset` bytes after the address that a run has in `slot`."""

    slot: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: Any

    @classmethod
    def like(cls, x: Array, slot: int) -> "Buffer":
        return cls(slot, 0, tuple(x.shape), byte_strides(x), x.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def narrow(self, axis: int, start: int, stop: int) -> "Buffer":
        shape = *self.shape[:axis], stop - start, *self.shape[axis + 1 :]
        return self._replace(offset=self.offset + start * self.strides[axis], shape=shape)


def byte_strides(x: Array) -> tuple[int, ...]:
    if isinstance(x, np.ndarray):
        return x.strides
    return tuple([x.itemsize * stride for stride in x.stride()])


def operand(x: Array | Buffer | None) -> Operand:
    """A Buffer's has no address, and is shared: copy it before changing it."""
    if x is None:
        return _ABSENT
    if isinstance(x, Buffer):
        return _layout(x.shape, x.strides, x.dtype, 1)
    unit = 1 if isinstance(x, np.ndarray) else x.itemsize  # torch counts in elements
    described = Operand.from_buffer_copy(_layout(x.shape, strides(x), x.dtype, unit))
    described.address = address(x, described.extent)
    return described


def address(x: Array, elements: int | None = None) -> int:
    """Every array reaches a kernel through here. `elements` is its extent, if that is known."""
    if isinstance(x, np.ndarray):
        return x.__array_interface__["data"][0]
    return checked_address(x, elements)


@lru_cache(maxsize=512)
def _layout(shape: tuple[int, ...], given: tuple[int, ...], dtype: Any, unit: int) -> Operand:
    steps = [0 if size == 1 else unit * step for size, step in zip(shape, given, strict=True)][::-1]
    column, row, head = (*steps, 0, 0, 0)[:3]
    return Operand(
        0, _DTYPES[name_of(dtype)], column, row, head, tuple(steps[3:]), extent(shape, given)
    )
