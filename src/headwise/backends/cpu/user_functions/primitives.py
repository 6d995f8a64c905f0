"""The arithmetic primitives of a function's graph as LLVM instructions, with torch's results.

Every value is a vector. One that is the same in all lanes has a single lane. No operand, however
wrong, traps or gives an undefined result.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from headwise.core.expression.graph import ELEMENTARY, is_float

from ..jit import elementary
from ..jit.simd import I32, I64, VecType, call_llvm, shuffle, suffix

I1, I8 = ir.IntType(1), ir.IntType(8)
ELEMENTS = {"bool": I1, "int64": I64, "float32": ir.FloatType(), "float64": ir.DoubleType()}

_INSTRUCTIONS = {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "div": ("fdiv", ""),
    "fmod": ("frem", ""),
    "and": ("", "and_"),
    "or": ("", "or_"),
    "xor": ("", "xor"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INTRINSICS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint", "sqrt": "sqrt"}


def like(x: Any, value: Any) -> Any:
    return x.type([value] * x.type.count)


def vector(element: Any, x: Any) -> Any:
    """The type with as many lanes as `x`."""
    return ir.VectorType(element, x.type.count)


def single(b: Any, scalar: Any) -> Any:
    return b.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))


def widened(b: Any, x: Any, lanes: int) -> Any:
    return x if x.type.count == lanes else shuffle(b, x, x, [0] * lanes)


def aligned(b: Any, values: list[Any]) -> list[Any]:
    lanes = max((x.type.count for x in values), default=1)
    return [widened(b, x, lanes) for x in values]


def any_lane(b: Any, x: Any) -> Any:
    return call_llvm(b, f"llvm.vector.reduce.or.{suffix(x)}", I1, x)


def emit(b: Any, op: str, dtype: str, args: list[Any]) -> Any:
    """`dtype` is the result's."""
    x, *rest = args = aligned(b, args)
    floats = not isinstance(x.type.element, ir.IntType)
    if op in ("result", "detach", "cast"):
        return convert(b, x, dtype)
    if op == "where":
        return b.select(*args)
    if op in _INSTRUCTIONS:
        return getattr(b, _INSTRUCTIONS[op][not floats])(*args)
    if op in _COMPARISONS:
        compare = b.fcmp_unordered if op == "ne" else b.fcmp_ordered
        return (compare if floats else b.icmp_signed)(_COMPARISONS[op], *args)
    if op in _INTRINSICS:
        return _intrinsic(b, _INTRINSICS[op], x)
    if op in (special := _ON_FLOATS if floats else _ON_INTEGERS):
        return special[op](b, x, *rest)
    if op in (*ELEMENTARY, "atan2"):
        return _c_library(b, op, *args)
    raise ValueError(f"a function's graph holds an unknown primitive, {op}")


def convert(b: Any, x: Any, dtype: str, signed: bool = True) -> Any:
    source, to = x.type.element, vector(ELEMENTS[dtype], x)
    if source == to.element:
        return x
    if isinstance(source, ir.IntType):
        if dtype == "bool":
            return b.icmp_signed("!=", x, like(x, 0))
        if signed and source != I1:
            return b.sitofp(x, to) if is_float(dtype) else b.sext(x, to)
        return b.uitofp(x, to) if is_float(dtype) else b.zext(x, to)
    if dtype == "bool":
        return b.fcmp_unordered("!=", x, like(x, 0.0))
    if dtype == "int64":
        fits = b.fcmp_ordered("<", _intrinsic(b, "fabs", x), like(x, 2.0**63))
        return b.fptosi(b.select(fits, x, like(x, -(2.0**63))), to)
    return b.fpext(x, to) if dtype == "float64" else b.fptrunc(x, to)


def _intrinsic(b: Any, name: str, *args: Any) -> Any:
    return call_llvm(b, f"llvm.{name}.{suffix(args[0])}", args[0].type, *args)


def _c_library(b: Any, name: str, *args: Any) -> Any:
    """Lane by lane."""
    element, result = args[0].type.element, args[0]
    name += "f" if element == ELEMENTS["float32"] else ""
    for lane in map(I32, range(result.type.count)):
        value = call_llvm(b, name, element, *(b.extract_element(x, lane) for x in args))
        result = b.insert_element(result, value, lane)
    return result


def _either(b: Any, rare: Any, slow: Callable[[], Any], fast: Callable[[], Any]) -> Any:
    """`fast`, unless `rare` holds in some lane."""
    incoming = []
    with b.if_else(any_lane(b, rare)) as branches:
        for branch, compute in zip(branches, (slow, fast), strict=True):
            with branch:
                incoming.append((compute(), b.block))
    result = b.phi(incoming[0][0].type)
    for pair in incoming:
        result.add_incoming(*pair)
    return result


def _vec(x: Any) -> VecType:
    wide = x.type.element == ELEMENTS["float64"]
    return VecType(types.float64 if wide else types.float32, x.type.count)


def _exp(b: Any, x: Any) -> Any:
    """The kernels' own holds for x of either sign, while the result is far from the limits."""
    far = b.fcmp_ordered(">", _intrinsic(b, "fabs", x), like(x, 40.0))
    return _either(
        b, far, lambda: _c_library(b, "exp", x), lambda: elementary.emit_exp(b, _vec(x), x)
    )


def _sigmoid(b: Any, x: Any) -> Any:
    return b.fdiv(like(x, 1.0), b.fadd(like(x, 1.0), _exp(b, b.fneg(x))))


def _float_power(b: Any, x: Any, y: Any) -> Any:
    """Squares, and their derivatives, need no call."""
    once, twice = (b.fcmp_ordered("==", y, like(y, n)) for n in (1.0, 2.0))
    other = b.not_(b.or_(once, twice))
    return _either(
        b, other, lambda: _c_library(b, "pow", x, y), lambda: b.select(once, x, b.fmul(x, x))
    )


def _float_extreme(comparison: str) -> Callable[..., Any]:
    def choose(b: Any, x: Any, y: Any) -> Any:
        first = b.or_(b.fcmp_ordered(comparison, x, y), b.fcmp_unordered("!=", x, x))
        return b.select(first, x, y)

    return choose


def _integer_power(b: Any, x: Any, y: Any) -> Any:
    """It wraps round, as torch's does. Below 0, only 1 and -1 have a power that is not 0."""

    def by_squaring() -> Any:
        beyond = any_lane(b, b.icmp_unsigned(">", y, like(y, 63)))
        result, base, rest = (cgutils.alloca_once_value(b, z) for z in (like(x, 1), x, y))
        with cgutils.for_range(b, b.select(beyond, I64(63), I64(6))):
            old, factor, bits = map(b.load, (result, base, rest))
            b.store(b.select(b.trunc(bits, vector(I1, y)), b.mul(old, factor), old), result)
            b.store(b.mul(factor, factor), base)
            b.store(b.lshr(bits, like(y, 1)), rest)
        large = b.icmp_unsigned(">", b.add(x, like(x, 1)), like(x, 2))
        vanishes = b.and_(large, b.icmp_signed("<", y, like(y, 0)))
        return b.select(vanishes, like(x, 0), b.load(result))

    return _either(b, b.icmp_signed("!=", y, like(y, 2)), by_squaring, lambda: b.mul(x, x))


def _round_to_bfloat16(b: Any, x: Any) -> Any:
    """To the nearest, and in a tie to the even one."""
    bits = b.bitcast(x, vector(I32, x))
    odd = b.and_(b.lshr(bits, like(bits, 16)), like(bits, 1))
    rounded = b.and_(b.add(bits, b.add(odd, like(bits, 0x7FFF))), like(bits, -(2**16)))
    return b.select(b.fcmp_unordered("!=", x, x), x, b.bitcast(rounded, x.type))


def _round_to_float16(b: Any, x: Any) -> Any:
    """Adding 2**13 times a number's power of two rounds off the 13 bits that float16 lacks."""
    size, words = _intrinsic(b, "fabs", x), vector(I32, x)
    power = b.and_(b.bitcast(size, words), words([0x7F800000] * words.count))
    least, most = (like(power, (127 + exponent) << 23) for exponent in (-14, 16))
    power = _intrinsic(b, "smin", _intrinsic(b, "smax", power, least), most)
    addend = b.fmul(b.bitcast(power, x.type), like(x, 2.0**13))
    rounded = b.fsub(b.fadd(size, addend), addend)
    rounded = b.select(b.fcmp_ordered(">", rounded, like(x, 65504.0)), like(x, math.inf), rounded)
    return _intrinsic(b, "copysign", rounded, x)


def _quotient(b: Any, x: Any, y: Any) -> Any:
    """Toward zero. There is no SIMD integer division, but that of doubles is exact for int32."""
    y = b.select(b.icmp_signed("==", y, like(y, 0)), like(y, 1), y)

    def of_integers() -> Any:
        negates = b.icmp_signed("==", y, like(y, -1))  # the one case that can overflow, and trap
        return b.select(negates, b.sub(like(x, 0), x), b.sdiv(x, b.select(negates, like(y, 1), y)))

    def of_doubles() -> Any:
        words, doubles = vector(I32, x), vector(ELEMENTS["float64"], x)
        ratio = b.fdiv(*(b.sitofp(b.trunc(z, words), doubles) for z in (x, y)))
        return b.sext(b.fptosi(ratio, words), x.type)

    if x.type.count == 1:
        return of_integers()
    biased = b.or_(*(b.add(z, like(z, 2**30)) for z in (x, y)))
    return _either(b, b.icmp_unsigned(">=", biased, like(x, 2**31)), of_integers, of_doubles)


def _left_shift(b: Any, x: Any, y: Any) -> Any:
    shifted = b.shl(x, b.and_(y, like(y, 63)))
    return b.select(b.icmp_unsigned(">", y, like(y, 63)), like(x, 0), shifted)


_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "neg": lambda b, x: b.fneg(x),
    "abs": lambda b, x: _intrinsic(b, "fabs", x),
    "minimum": _float_extreme("<"),
    "maximum": _float_extreme(">"),
    "pow": _float_power,
    "round_to_float16": _round_to_float16,
    "round_to_bfloat16": _round_to_bfloat16,
    "exp": _exp,
    "sigmoid": _sigmoid,
    "tanh": lambda b, x: elementary.emit_tanh(b, _vec(x), x),
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "neg": lambda b, x: b.sub(like(x, 0), x),
    "abs": lambda b, x: call_llvm(b, f"llvm.abs.{suffix(x)}", x.type, x, I1(0)),
    "minimum": lambda b, x, y: _intrinsic(b, "smin", x, y),
    "maximum": lambda b, x, y: _intrinsic(b, "smax", x, y),
    "pow": _integer_power,
    "quotient": _quotient,
    "lshift": _left_shift,
    "rshift": lambda b, x, y: b.ashr(x, _intrinsic(b, "umin", y, like(y, 63))),
}
