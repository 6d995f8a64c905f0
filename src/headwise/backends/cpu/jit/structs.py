"""Pointers to C structs for Numba, with the fields of an `abi.Struct` class as attributes.

A struct's type carries the kernel's row type, as `.rows`. That one type sets the precision and the
SIMD width of every routine that the struct reaches.
"""

import ctypes
import operator
from typing import TYPE_CHECKING, Any, TypeAlias

from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    register_model,
    type_callable,
)

from ..abi import Axes
from .pointers import BYTES, AddressModel, PointerType, as_bytes
from .simd import I64, llvm_scalar, primitive

if TYPE_CHECKING:
    RowsField: TypeAlias = Any
else:
    RowsField = ctypes.c_void_p  # declares a field that points to rows

_NUMBERS = {ctypes.c_int64: types.int64, ctypes.c_double: types.float64}


class StructType(types.Type):
    def __init__(self, struct: Any, rows: PointerType) -> None:
        self.struct, self.rows = struct, rows
        self.fields = dict(x for base in struct.__mro__ for x in vars(base).get("_fields_", ()))
        super().__init__(f"{struct.__name__}({rows})")


register_model(StructType)(AddressModel)


@infer_getattr
class _Fields(AttributeTemplate):
    key = StructType

    def generic_resolve(self, owner: StructType, name: str) -> Any:
        if name in ("rows", "address"):
            return owner.rows if name == "rows" else types.int64
        plain = {**_NUMBERS, RowsField: owner.rows, Axes: owner.rows.view(1, types.int64)}
        return plain.get(owner.fields[name]) or StructType(owner.fields[name], owner.rows)


def _slot(builder: Any, owner: StructType, struct: Any, name: str) -> Any:
    address, field = (
        builder.gep(struct, [I64(getattr(owner.struct, name).offset)]),
        owner.fields[name],
    )
    stored = llvm_scalar(_NUMBERS[field]) if field in _NUMBERS else BYTES
    return address if _is_inline(field) else builder.bitcast(address, stored.as_pointer())


def _is_inline(field: Any) -> bool:
    return issubclass(field, ctypes.Structure | ctypes.Array)


@lower_getattr_generic(StructType)
def _lower_read(_: Any, builder: Any, owner: StructType, struct: Any, name: str) -> Any:
    if name not in owner.fields:
        return struct if name == "rows" else builder.ptrtoint(struct, I64)
    slot = _slot(builder, owner, struct, name)
    return slot if _is_inline(owner.fields[name]) else builder.load(slot)


@lower_setattr_generic(StructType)
def _lower_write(_: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    builder.store(values[1], _slot(builder, signature.args[0], values[0], name))


@type_callable(operator.add)
def _type_step(_: Any) -> Any:
    return lambda struct, index: struct if isinstance(struct, StructType) else None


@lower_builtin(operator.add, StructType, types.Integer)
def _lower_step(_: Any, builder: Any, signature: Any, values: Any) -> Any:
    size = I64(ctypes.sizeof(signature.args[0].struct))
    return builder.gep(values[0], [builder.mul(values[1], size)])


def struct_at(struct: Any) -> Any:
    """Makes `f(rows, address)`, a pointer to such a struct in a kernel of that row type."""

    @primitive
    def pointer(_: Any, rows: Any, address: Any) -> Any:
        return StructType(struct, rows), lambda _, builder, __, place: as_bytes(builder, place)

    return pointer


@primitive
def draw_jobs(_: Any, args: Any, count: Any) -> Any:
    """Take the next `count` jobs atomically, and return the first one's number."""

    def emit(_: Any, builder: Any, struct: Any, n: Any) -> Any:
        counter = _slot(builder, args, struct, "next_job")
        return builder.atomic_rmw("add", counter, n, "acq_rel")

    return types.int64, emit


@primitive
def add_atomically(_: Any, address: Any, count: Any) -> Any:
    """Add to the int64 at this address, and publish this thread's earlier writes."""
    return types.int64, lambda _, b, counter, n: b.atomic_rmw(
        "add", b.inttoptr(counter, I64.as_pointer()), n, "acq_rel"
    )


@primitive
def load_atomically(_: Any, address: Any) -> Any:
    """The int64 at this address, which other threads change, and what they have published."""
    return types.int64, lambda _, b, counter: b.load_atomic(
        b.inttoptr(counter, I64.as_pointer()), "acquire", 8
    )
