"""exp and tanh on vectors, to about an ulp."""

import math
from functools import cache
from typing import Any

from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from .simd import VecType, call_llvm, emit_fma, primitive, suffix

# By the float's width. Results below 2**-_FLUSH become 0, as denormals are slow.
_MANTISSA, _EXPONENT_BIAS, _FLUSH = {32: 23, 64: 52}, {32: 127, 64: 1023}, {32: 64, 64: 512}
_EXP_TERMS = {32: 5, 64: 12}


@cache
def _coefficients(terms: int) -> list[float]:
    """(2**f - 1) / f on [-1/2, 1/2], highest power first. This form makes exp(0) exactly 1."""
    taylor = Polynomial([math.log(2) ** n / math.factorial(n) for n in range(1, 20)])
    short = taylor.convert(kind=Chebyshev, domain=(-0.5, 0.5)).truncate(terms)
    return short.convert(kind=Polynomial, domain=(-1, 1)).coef[::-1].tolist()


def _constant(vec: VecType, value: float) -> Any:
    return vec.llvm([float(value)] * vec.lanes)


def _split(b: Any, vec: VecType, x: Any, terms: int) -> tuple[Any, Any, Any, Any]:
    """(power, f, slope, tiny) with exp(x) = power * (1 + f * slope), or about 0 where tiny."""
    bits = vec.element.bitwidth
    log2e = _constant(vec, math.log2(math.e))
    # Adding this leaves round(x * log2e), with the exponent's bias, in the lowest bits.
    rounder = _constant(vec, 1.5 * 2 ** _MANTISSA[bits] + _EXPONENT_BIAS[bits])
    shifted = emit_fma(b, x, log2e, rounder)
    f = emit_fma(b, x, log2e, b.fsub(rounder, shifted))
    slope, *lower = (_constant(vec, c) for c in _coefficients(terms))
    for coefficient in lower:
        slope = emit_fma(b, slope, f, coefficient)
    words = ir.VectorType(ir.IntType(bits), vec.lanes)
    power = b.shl(b.bitcast(shifted, words), words([_MANTISSA[bits]] * vec.lanes))
    tiny = b.fcmp_ordered("<", x, _constant(vec, -_FLUSH[bits] * math.log(2)))
    return b.bitcast(power, vec.llvm), f, slope, tiny


@primitive
def exp(_: Any, vec: VecType) -> Any:
    """For x <= 0. NaN stays NaN."""
    return vec, lambda _, b, x: emit_exp(b, vec, x)


def emit_exp(b: Any, vec: VecType, x: Any) -> Any:
    power, f, slope, tiny = _split(b, vec, x, _EXP_TERMS[vec.element.bitwidth])
    result = b.fmul(emit_fma(b, slope, f, _constant(vec, 1)), power)
    return b.select(tiny, _constant(vec, 0), result)


@primitive
def tanh(_: Any, vec: VecType) -> Any:
    return vec, lambda _, b, x: emit_tanh(b, vec, x)


def emit_tanh(b: Any, vec: VecType, x: Any) -> Any:
    """-m / (2 + m) for m = exp(-2|x|) - 1, which keeps its relative accuracy near 0."""
    size = call_llvm(b, f"llvm.fabs.{suffix(x)}", x.type, x)
    terms = _EXP_TERMS[vec.element.bitwidth] + 1
    power, f, slope, tiny = _split(b, vec, b.fmul(size, _constant(vec, -2)), terms)
    m = emit_fma(b, b.fmul(slope, f), power, b.fsub(power, _constant(vec, 1)))
    m = b.select(tiny, _constant(vec, -1), m)
    ratio = b.fdiv(m, b.fadd(m, _constant(vec, 2)))
    return call_llvm(b, f"llvm.copysign.{suffix(x)}", x.type, ratio, x)
