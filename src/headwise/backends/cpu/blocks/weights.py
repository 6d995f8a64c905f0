"""The arrays of a layer or a block: their layouts, which shape its plans, and their addresses."""

import sys
from collections.abc import Hashable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from headwise.backends.cpu import plan
from headwise.backends.cpu.operands import Buffer, address
from headwise.core.arrays import Array, is_tensor, name_of
from headwise.core.errors import Unsupported
from headwise.core.torch_internals import why_unreadable

_SETTINGS = frozenset([type(None), bool, int, float, str])
_DTYPES = "float32", "bfloat16", "float16"
_shape, _dtype = attrgetter("shape"), attrgetter("dtype")


class Layout:
    """A record with a Buffer in place of each array. Blocks that are alike share one."""

    def __init__(self, record: Any) -> None:
        self.record = record


class Weights(NamedTuple):
    arrays: list[Array]  # in the order of their slots
    signature: Hashable  # all that was read from them
    layout: Layout
    addresses: tuple[int, ...]
    dtype: Any


def read_weights(record: Any, last: Weights | None = None) -> Weights:
    if last is not None and _signature(last.arrays) == last.signature:
        return last
    arrays, settings = list[Array](), list[Any]()
    _flatten(record, arrays, settings)
    signature = _signature(arrays)
    checked = plan.cached((*settings, *signature), _checked, record, arrays)
    return Weights(arrays, signature, *checked)


def _flatten(record: tuple[Any, ...], arrays: list[Array], settings: list[Any]) -> None:
    settings.append(type(record))
    for x in record:
        if (kind := type(x)) in _SETTINGS:
            settings.append(x)
        elif issubclass(kind, tuple):  # isinstance would ask a tensor for its `__class__`
            _flatten(x, arrays, settings)
        else:
            arrays.append(x)
            settings.append(kind)


def _signature(arrays: list[Array]) -> tuple[Any, ...]:
    """Assigning to `.data` changes any of these, and leaves the same Python object."""
    try:
        if type(arrays[0]) is np.ndarray:
            return tuple([(address(x), x.shape, x.strides, x.dtype) for x in arrays])
        tensor = sys.modules["torch"].Tensor
        return (
            *map(tensor.data_ptr, arrays),
            *map(tensor.stride, arrays),
            *map(_shape, arrays),
            *map(_dtype, arrays),
        )
    except (TypeError, RuntimeError, AttributeError, KeyError) as error:
        raise Unsupported("weights that are not dense arrays of one library") from error


def _checked(record: Any, arrays: list[Array]) -> tuple[Layout, tuple[int, ...], Any]:
    if reason := why_unreadable(*arrays):
        raise Unsupported(reason)
    for x in arrays:
        if not (x.is_cpu if is_tensor(x) else type(x) is np.ndarray and x.dtype.isnative):
            raise Unsupported("weights that are not on the CPU")
        if x.dtype != arrays[0].dtype:
            raise Unsupported("weights of several dtypes")
    if name_of(arrays[0].dtype) not in _DTYPES:
        raise Unsupported(f"weights in {name_of(arrays[0].dtype)}")
    frozen = _with_buffers(record, iter(range(1, len(arrays) + 1)))
    return plan.cached(frozen, Layout, frozen), tuple(map(address, arrays)), arrays[0].dtype


def _with_buffers(x: Any, slots: Iterator[int]) -> Any:
    if type(x) in _SETTINGS:
        return x
    if isinstance(x, tuple):
        return tuple.__new__(type(x), [_with_buffers(part, slots) for part in x])
    return Buffer.like(x, next(slots))
