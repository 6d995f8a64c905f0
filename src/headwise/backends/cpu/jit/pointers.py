"""Raw pointers for Numba, to scalars or to rows of SIMD lanes. Nothing here checks bounds.

`p[i]` loads the i-th row, `p[i] = x` stores it and `p + i` steps by rows. `p.scalars` and the
other views in `_VIEWS` see the same memory in another shape.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)

from . import simd
from .simd import I32, I64, VecType, call_llvm, llvm_scalar, primitive, spread

Rows: TypeAlias = Any  # for annotations; to Numba these are PointerTypes
Scalars: TypeAlias = Any

BYTES = ir.IntType(8).as_pointer()
_STORED_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "bool": 1}


class Machine(NamedTuple):
    register_bytes: int
    converts_float16: bool
    bfloat16: str = ""  # in the bfloat16 kernels, "native" or "emulate"


class PointerType(types.Type):
    """`stored` names the dtype in memory, if loads and stores are to convert."""

    def __init__(self, element: Any, lanes: int, machine: Machine, stored: str = "") -> None:
        self.element, self.lanes, self.machine = element, lanes, machine
        self.stored = "" if stored == str(element) else stored
        super().__init__(f"Pointer({element}, {lanes}, {tuple(machine)}, {self.stored})")

    def view(self, lanes: int, element: Any = None) -> "PointerType":
        return PointerType(element or self.element, lanes, self.machine, self.stored)

    @property
    def item(self) -> Any:
        return self.element if self.lanes == 1 else VecType(self.element, self.lanes)

    @property
    def row_bytes(self) -> int:
        return self.lanes * _STORED_BYTES.get(self.stored, self.element.bitwidth // 8)

    @property
    def register_lanes(self) -> int:
        return max(4, self.machine.register_bytes * 8 // self.element.bitwidth)


@register_model(PointerType)
class AddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Any) -> None:
        super().__init__(manager, pointer, BYTES)


_VIEWS: dict[str, Callable[[PointerType], PointerType]] = {
    "scalars": lambda p: p.view(1),
    "registers": lambda p: p.view(p.register_lanes),
    "wide": lambda p: p.view(max(p.lanes, p.register_lanes)),  # narrow rows, several at a time
    "halves": lambda p: p.view(p.lanes // 2),
    "squares": lambda p: p.view(min(p.lanes, p.register_lanes)),  # what `transpose_square` takes
    "fours": lambda p: p.view(4),
    "int32": lambda p: p.view(p.lanes, types.int32),
    "int64": lambda p: p.view(p.lanes, types.int64),
    "float64": lambda p: p.view(p.lanes, types.float64),
}
_CONSTANTS = "lanes", "row_bytes"


@infer_getattr
class _Attributes(AttributeTemplate):
    key = PointerType

    def generic_resolve(self, pointer: PointerType, name: str) -> Any:
        if name in _VIEWS:
            return _VIEWS[name](pointer)
        return types.int64 if name in (*_CONSTANTS, "address") else None


@lower_getattr_generic(PointerType)
def _lower_attribute(_: Any, builder: Any, pointer: PointerType, value: Any, name: str) -> Any:
    if name in _VIEWS:
        return value
    return builder.ptrtoint(value, I64) if name == "address" else I64(getattr(pointer, name))


def _row(builder: Any, pointer: PointerType, value: Any, index: Any) -> Any:
    return builder.gep(value, [builder.mul(index, I64(pointer.row_bytes))], inbounds=False)


def _load(builder: Any, pointer: PointerType, address: Any) -> Any:
    def of(element: Any) -> Any:
        return element if pointer.lanes == 1 else ir.VectorType(element, pointer.lanes)

    def constant(element: Any, value: Any) -> Any:
        return of(element)(value if pointer.lanes == 1 else [value] * pointer.lanes)

    def read(element: Any) -> Any:
        return builder.load(builder.bitcast(address, of(element).as_pointer()), align=1)

    real, f32, f64 = llvm_scalar(pointer.element), ir.FloatType(), ir.DoubleType()
    if not pointer.stored:
        return read(real)
    if pointer.stored == "bool":  # as a bias: True adds 0 and False hides
        shown = builder.icmp_unsigned("!=", read(ir.IntType(8)), constant(ir.IntType(8), 0))
        return builder.select(shown, constant(real, 0.0), constant(real, float("-inf")))
    if pointer.stored == "float64":  # a finite bias must not become -inf, which hides
        x = read(f64)
        for side, edge in (">", 3.4028234663852886e38), ("<", -3.4028234663852886e38):
            past = builder.fcmp_ordered(side, x, constant(f64, edge))
            finite = builder.fcmp_ordered("!=", x, constant(f64, edge * float("inf")))
            x = builder.select(builder.and_(past, finite), constant(f64, edge), x)
        return builder.fptrunc(x, of(real))
    if pointer.stored == "float32":
        single = read(f32)
    elif pointer.stored == "float16" and pointer.machine.converts_float16:
        single = builder.fpext(read(ir.HalfType()), of(f32))
    else:
        bits = builder.shl(builder.zext(read(ir.IntType(16)), of(I32)), constant(I32, 16))
        if pointer.stored == "float16":
            bits = widen_float16(builder, bits, of(f32), constant)
        single = builder.bitcast(bits, of(f32))
    return single if real == f32 else builder.fpext(single, of(real))


def widen_float16(builder: Any, high_bits: Any, floats: Any, constant: Any) -> Any:
    """Move the fields to float32's places, then let a product correct the exponent's bias."""
    bits = builder.and_(builder.ashr(high_bits, constant(I32, 3)), constant(I32, ~0x70000000))
    scaled = builder.fmul(builder.bitcast(bits, floats), constant(ir.FloatType(), 2.0**112))
    exponent = constant(I32, 0x0F800000)
    special = builder.icmp_unsigned("==", builder.and_(bits, exponent), exponent)
    infinite = builder.or_(bits, constant(I32, 0x7F800000))
    return builder.select(special, infinite, builder.bitcast(scaled, bits.type))


def _narrowed(b: Any, pointer: PointerType, x: Any) -> Any:
    """float32 as the bits of the nearest bfloat16 or float16, with ties to even."""

    def of(element: Any) -> Any:
        return element if pointer.lanes == 1 else ir.VectorType(element, pointer.lanes)

    def constant(value: Any, element: Any = I32) -> Any:
        return of(element)(value if pointer.lanes == 1 else [value] * pointer.lanes)

    def rounded(bits: Any, dropped: int) -> Any:
        odd = b.and_(b.lshr(bits, constant(dropped)), constant(1))
        half = b.add(odd, constant(2 ** (dropped - 1) - 1))
        return b.lshr(b.add(bits, half), constant(dropped))

    bits = b.bitcast(x, of(I32))
    if pointer.stored == "bfloat16":
        short = rounded(bits, 16)
    else:
        size = b.and_(bits, constant(2**31 - 1))
        normal = rounded(b.sub(size, constant(127 - 15 << 23)), 13)
        normal = b.select(b.icmp_unsigned("<", normal, constant(0x7C00)), normal, constant(0x7C00))
        # Beside 0.5, float32's last place is float16's smallest denormal, so the sum rounds.
        shifted = b.fadd(b.bitcast(size, x.type), constant(0.5, ir.FloatType()))
        denormal = b.sub(b.bitcast(shifted, of(I32)), constant(126 << 23))
        short = b.select(b.icmp_unsigned("<", size, constant(127 - 14 << 23)), denormal, normal)
        short = b.or_(short, b.and_(b.lshr(bits, constant(16)), constant(0x8000)))
    short = b.select(b.fcmp_unordered("uno", x, x), constant(0x7FFF), short)
    return b.trunc(short, of(ir.IntType(16)))


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def _on_pointers(op: Any, result: Callable[[PointerType], Any]) -> None:
    def typer(pointer: Any, index: Any) -> Any:
        return result(pointer) if isinstance(pointer, PointerType) else None

    type_callable(op)(lambda _: typer)


def _indexed(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    return _row(builder, signature.args[0], values[0], index)


for _op in operator.add, operator.iadd:
    _on_pointers(_op, lambda pointer: pointer)
    lower_builtin(_op, PointerType, types.Integer)(_indexed)
_on_pointers(operator.getitem, lambda pointer: pointer.item)


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _lower_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _load(builder, signature.args[0], _indexed(context, builder, signature, values))


@type_callable(operator.setitem)
def _type_store(_: Any) -> Any:
    return lambda pointer, index, value: types.none if isinstance(pointer, PointerType) else None


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Any)
def _lower_store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer, _, given = signature.args
    if pointer.lanes == 1:
        value = context.cast(builder, values[2], given, pointer.element)
    else:
        value = spread(context, builder, values[2], given, pointer.item)
    if pointer.stored:
        value = _narrowed(builder, pointer, value)
    _store(builder, _indexed(context, builder, signature, values), value)
    return context.get_dummy_value()


def as_bytes(builder: Any, value: Any) -> Any:
    return builder.inttoptr(value, BYTES) if value.type == I64 else value


@primitive
def at(_: Any, like: Any, place: Any) -> Any:
    """A pointer of the type of `like`, to an address or to where another pointer points."""
    return like, lambda _, builder, __, place: as_bytes(builder, place)


@primitive
def stored_as(_: Any, like: Any, name: Any) -> Any:
    """The same address, holding the named dtype, which loads and stores convert."""
    return PointerType(like.element, like.lanes, like.machine, name.literal_value), (
        lambda _, __, pointer, ___: pointer
    )


@primitive
def full(_: Any, like: Any, value: Any) -> Any:
    """A row of `like`, with `value` in every lane."""
    return like.item, lambda context, builder, _, x: spread(context, builder, x, value, like.item)


@primitive
def zeros(_: Any, like: Any, count: Any) -> Any:
    """A tuple of accumulators, for products of such rows."""
    sums = like.view(like.lanes, getattr(like.element, "accumulator", None))
    result = types.UniTuple(sums.item, count.literal_value)
    return result, lambda context, *_: context.get_value_type(result)(None)


@primitive
def load_many(_: Any, pointer: Any, step: Any, count: Any, available: Any) -> Any:
    """A tuple of `count` rows, `step` bytes apart. Past `available` rows the last is repeated."""
    result = types.UniTuple(pointer.item, count.literal_value)

    def emit(context: Any, b: Any, first: Any, step: Any, _: Any, available: Any) -> Any:
        last, rows = b.sub(available, I64(1)), [_load(b, pointer, first)]
        for i in map(I64, range(1, result.count)):
            index = b.select(b.icmp_signed("<", i, last), i, last)
            rows.append(_load(b, pointer, b.gep(first, [b.mul(index, step)])))
        return context.make_tuple(b, result, rows)

    return result, emit


@primitive
def load_each(_: Any, pointer: Any, offsets: Any) -> Any:
    """A tuple of the rows that lie each of a tuple of numbers of bytes after a pointer."""
    result = types.UniTuple(pointer.item, len(offsets))

    def emit(context: Any, b: Any, first: Any, offsets: Any) -> Any:
        rows = [_load(b, pointer, b.gep(first, [x])) for x in cgutils.unpack_tuple(b, offsets)]
        return context.make_tuple(b, result, rows)

    return result, emit


@primitive
def transpose_square(_: Any, to: Any, to_step: Any, source: Any, source_step: Any) -> Any:
    """Transpose `to.lanes` rows of as many scalars. Steps are in bytes."""

    def emit(context: Any, b: Any, target: Any, target_step: Any, first: Any, step: Any) -> Any:
        rows = [_load(b, to, b.gep(first, [b.mul(step, I64(i))])) for i in range(to.lanes)]
        for i, row in enumerate(simd.emit_transpose(b, rows)):
            _store(b, b.gep(target, [b.mul(target_step, I64(i))]), row)
        return context.get_dummy_value()

    return types.none, emit


@primitive
def prefetch(_: Any, address: Any) -> Any:
    """Start to fetch a cache line. Any address will do."""

    def emit(context: Any, builder: Any, address: Any) -> Any:
        hints = I32(0), I32(2), I32(1)  # for reading; into the L2 cache; data
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), as_bytes(builder, address), *hints)
        return context.get_dummy_value()

    return types.none, emit


@primitive
def call_address(_: Any, address: Any, words: Any) -> Any:
    """Call the C function at an address with a tuple of integers."""

    def emit(context: Any, builder: Any, address: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(words))
        function = builder.inttoptr(address, kind.as_pointer())
        builder.call(function, cgutils.unpack_tuple(builder, values))
        return context.get_dummy_value()

    return types.none, emit


@primitive
def malloc(_: Any, size: Any) -> Any:
    return types.int64, lambda _, b, size: b.ptrtoint(call_llvm(b, "malloc", BYTES, size), I64)


@primitive
def free(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, address: Any) -> Any:
        call_llvm(builder, "free", ir.VoidType(), as_bytes(builder, address))
        return context.get_dummy_value()

    return types.none, emit


@primitive
def on_stack(_: Any, like: Any, count: Any) -> Any:
    """Room for `count` rows, until the calling routine returns."""
    room = ir.ArrayType(I64, like.row_bytes * count.literal_value // 8)
    return like, lambda _, builder, *__: builder.bitcast(cgutils.alloca_once(builder, room), BYTES)
