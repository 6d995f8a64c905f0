"""Pairs of bfloat16s in 32-bit words, and the two AVX512-BF16 instructions that work on them.

Each instruction also has an emulation, which follows its definition in Intel's manual and runs on
any CPU. Nothing outside this file differs between the two. Their bits are the same, but for a sum
just under 2**-126, which the instruction flushes and the emulation may round up.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from .pointers import PointerType
from .routines import if_type
from .simd import I32, I64, VecType, call_llvm, primitive, shuffle, suffix

_I16, _F32 = ir.IntType(16), ir.FloatType()
_REGISTER_WORDS = 16
_SIGN, _EXPONENT, _HIGH_HALF = -(2**31), 0x7F800000, -(2**16)


class _LlvmBfloat(ir.Type):
    """llvmlite has no class for it."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _LlvmBfloat()


class PairType(types.Type):
    """Two bfloat16s. The first is in the low half, as it is in memory."""

    bitwidth, accumulator = 32, types.float32

    def __init__(self, native: bool) -> None:
        self.native = native
        super().__init__(f"Pair({native})")

    def emit_fma(self, builder: Any, x: Any, y: Any, total: Any) -> Any:
        """total + x.high * y.high + x.low * y.low, added in that order."""
        return (_dot if self.native else _emulate_dot)(builder, x, y, total)

    def emit_round(self, builder: Any, x: Any) -> Any:
        """The bits of the nearest bfloat16s, with ties to even. Denormals become 0."""
        return (_round if self.native else _emulate_round)(builder, x)


@register_model(PairType)
class _PairModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pair: PairType) -> None:
        super().__init__(manager, pair, I32)


def _split(b: Any, x: Any, size: int) -> list[Any]:
    return [shuffle(b, x, x, range(i, i + size)) for i in range(0, x.type.count, size)]


def _join(b: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        order = range(2 * parts[0].type.count)
        parts = [shuffle(b, parts[i], parts[i + 1], order) for i in range(0, len(parts), 2)]
    return parts[0]


def _interleave(b: Any, low: Any, high: Any) -> Any:
    n = low.type.count
    halves = shuffle(b, low, high, [i // 2 + i % 2 * n for i in range(2 * n)])
    return b.bitcast(halves, ir.VectorType(I32, n))


def _dot(b: Any, x: Any, y: Any, total: Any) -> Any:
    size = min(total.type.count, _REGISTER_WORDS)
    name, halves = f"llvm.x86.avx512bf16.dpbf16ps.{32 * size}", ir.VectorType(_BFLOAT, 2 * size)
    parts = zip(*(_split(b, value, size) for value in (total, x, y)), strict=True)
    sums = [
        call_llvm(b, name, old.type, old, b.bitcast(left, halves), b.bitcast(right, halves))
        for old, left, right in parts
    ]
    return _join(b, sums)


def _round(b: Any, x: Any) -> Any:
    size = min(x.type.count // 2, _REGISTER_WORDS)
    name, parts = f"llvm.x86.avx512bf16.cvtne2ps2bf16.{32 * size}", _split(b, x, size)
    rounded = [  # the second operand fills the low half of the result
        call_llvm(b, name, ir.VectorType(_BFLOAT, 2 * size), parts[i + 1], parts[i])
        for i in range(0, len(parts), 2)
    ]
    return _join(b, [b.bitcast(part, ir.VectorType(_I16, 2 * size)) for part in rounded])


def _words(like: Any, value: int) -> Any:
    return ir.VectorType(I32, like.type.count)([value] * like.type.count)


def _flush(b: Any, x: Any) -> Any:
    """Floats or their bits, as floats, with each denormal turned into a zero of its sign."""
    zero = _words(x, 0)
    bits = b.bitcast(x, zero.type)
    denormal = b.icmp_unsigned("==", b.and_(bits, _words(x, _EXPONENT)), zero)
    flushed = b.select(denormal, b.and_(bits, _words(x, _SIGN)), bits)
    return b.bitcast(flushed, ir.VectorType(_F32, x.type.count))


def _emulate_dot(b: Any, x: Any, y: Any, total: Any) -> Any:
    total = _flush(b, total)
    for half, amount in (b.and_, _HIGH_HALF), (b.shl, 16):
        factors = (_flush(b, half(pairs, _words(x, amount))) for pairs in (x, y))
        total = _flush(b, call_llvm(b, f"llvm.fma.{suffix(total)}", total.type, *factors, total))
    return total


def _emulate_round(b: Any, x: Any) -> Any:
    sixteen = _words(x, 16)
    bits = b.bitcast(_flush(b, x), sixteen.type)
    odd = b.and_(b.lshr(bits, sixteen), _words(x, 1))
    nearest, quiet = b.add(b.add(bits, odd), _words(x, 0x7FFF)), b.or_(bits, _words(x, 2**22))
    chosen = b.select(b.fcmp_unordered("uno", x, x), quiet, nearest)
    return b.trunc(b.lshr(chosen, sixteen), ir.VectorType(_I16, x.type.count))


def _pair_of(rows: PointerType) -> PairType:
    return PairType(rows.machine.bfloat16 == "native")


@primitive
def as_pairs(_: Any, rows: Any) -> Any:
    """The same memory, with a pair in each lane. `add_outer` takes such rows' dot products."""
    return rows.view(rows.lanes, _pair_of(rows)), lambda _, __, pointer: pointer


@primitive
def as_bits(_: Any, rows: Any) -> Any:
    """The same memory as single bfloat16s, each a uint16."""
    return rows.view(1, types.uint16), lambda _, __, pointer: pointer


@primitive
def round_rows(_: Any, like: Any, low: Any, high: Any) -> Any:
    """Two rows of floats as one row of pairs."""
    pair = _pair_of(like)

    def emit(_: Any, b: Any, __: Any, *rows: Any) -> Any:
        return _interleave(b, *_split(b, pair.emit_round(b, _join(b, list(rows))), low.lanes))

    return VecType(pair, low.lanes), emit


@primitive
def round_lanes(_: Any, like: Any, row: Any) -> Any:
    """A row of floats as half a row of pairs, each from two neighbouring lanes."""
    pair = _pair_of(like)
    result = VecType(pair, row.lanes // 2)
    return result, lambda _, b, __, x: b.bitcast(pair.emit_round(b, x), result.llvm)


@primitive
def load_interleaved(_: Any, pointer: Any, step: Any, count: Any, available: Any) -> Any:
    """A tuple of `count` consecutive rows of bfloat16s, each paired with the row `step` bytes on.

    Past `available` rows the last is repeated.
    """
    result = types.UniTuple(VecType(_pair_of(pointer), pointer.lanes), count.literal_value)
    stored = ir.VectorType(_I16, pointer.lanes).as_pointer()

    def emit(context: Any, b: Any, first: Any, step: Any, _: Any, available: Any) -> Any:
        last, rows = b.sub(available, I64(1)), []
        for i in range(result.count):
            index = b.select(b.icmp_signed("<", I64(i), last), I64(i), last) if i else I64(0)
            low = b.gep(first, [b.mul(index, I64(2 * pointer.lanes))])
            halves = (b.load(b.bitcast(x, stored), align=1) for x in (low, b.gep(low, [step])))
            rows.append(_interleave(b, *halves))
        return context.make_tuple(b, result, rows)

    return result, emit


def if_paired(paired: Any, otherwise: Any = None) -> Any:
    """The routine `paired` in the bfloat16 kernels. Others get `otherwise`, or no call at all."""
    return if_type(lambda first: getattr(first, "rows", first).machine.bfloat16, paired, otherwise)
