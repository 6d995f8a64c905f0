"""Pointers to records for Numba, with the fields of a `records.Record` class as attributes.

A record's type carries the kernel's row type, as `record.rows`. That one type sets the precision
and the SIMD width of every routine that the record reaches.
"""

import operator
from typing import Any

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

from headwise.backends.cpu import abi
from headwise.backends.cpu.jit.pointers import BYTES, AddressModel, PointerType, as_bytes
from headwise.backends.cpu.jit.simd import I64, primitive


class RowsField:
    """Declares a field that points to rows. To mypy, any use of it passes."""

    def __getattr__(self, name: str) -> Any: ...
    def __getitem__(self, index: Any) -> Any: ...
    def __setitem__(self, index: Any, value: Any) -> None: ...
    def __add__(self, index: Any) -> Any: ...


class RecordType(types.Type):
    def __init__(self, record: Any, rows: PointerType) -> None:
        self.record, self.rows = record, rows
        super().__init__(f"{record.__name__}({rows})")

    def field(self, name: str) -> tuple[int, Any]:
        """The offset in bytes, and the declared type."""
        return 8 * abi.word_of(self.record, name), self.record.__annotations__[name]


register_model(RecordType)(AddressModel)


@infer_getattr
class _Fields(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, owner: RecordType, name: str) -> Any:
        if name in ("rows", "address"):
            return owner.rows if name == "rows" else types.int64
        declared = owner.field(name)[1]
        plain = {int: types.int64, float: types.float64, RowsField: owner.rows}
        plain[abi.Axes] = owner.rows.view(1, types.int64)
        return plain.get(declared) or RecordType(declared, owner.rows)


def _slot(context: Any, builder: Any, owner: RecordType, record: Any, name: str) -> Any:
    offset, declared = owner.field(name)
    stored = {int: I64, float: context.get_value_type(types.float64), RowsField: BYTES}
    address = builder.gep(record, [I64(offset)])
    return (
        builder.bitcast(address, stored[declared].as_pointer()) if declared in stored else address
    )


@lower_getattr_generic(RecordType)
def _lower_read(context: Any, builder: Any, owner: RecordType, record: Any, name: str) -> Any:
    if name in ("rows", "address") and name not in owner.record.__annotations__:
        return record if name == "rows" else builder.ptrtoint(record, I64)
    slot = _slot(context, builder, owner, record, name)
    return slot if issubclass(owner.field(name)[1], abi.Record) else builder.load(slot)


@lower_setattr_generic(RecordType)
def _lower_write(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    builder.store(values[1], _slot(context, builder, signature.args[0], values[0], name))


@type_callable(operator.add)
def _type_step(_: Any) -> Any:
    return lambda record, index: record if isinstance(record, RecordType) else None


@lower_builtin(operator.add, RecordType, types.Integer)
def _lower_step(_: Any, builder: Any, signature: Any, values: Any) -> Any:
    size = I64(8 * abi.words(signature.args[0].record))
    return builder.gep(values[0], [builder.mul(values[1], size)])


def record_at(record: Any) -> Any:
    """Makes `f(rows, address)`, a pointer to such a record in a kernel of that row type."""

    @primitive
    def pointer(_: Any, rows: Any, address: Any) -> Any:
        return RecordType(record, rows), lambda _, builder, __, place: as_bytes(builder, place)

    return pointer


@primitive
def draw_job(_: Any, queue: Any) -> Any:
    """Take the next job's number, atomically."""

    def emit(context: Any, builder: Any, record: Any) -> Any:
        counter = _slot(context, builder, queue, record, "next_job")
        return builder.atomic_rmw("add", counter, I64(1), "monotonic")

    return types.int64, emit
