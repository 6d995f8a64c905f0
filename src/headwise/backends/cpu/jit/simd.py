"""A SIMD vector type for Numba, over LLVM's vectors.

A vector may be wider than a register; LLVM then spreads it over several. Operators work lane by
lane, and a scalar operand is repeated in every lane.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from .contexts import Intrinsic, contexts

Vec: TypeAlias = Any  # for annotations; to Numba it is a VecType

I32, I64 = ir.IntType(32), ir.IntType(64)


class VecType(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vec({element}, {lanes})")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(llvm_scalar(self.element), self.lanes)


@register_model(VecType)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vec: VecType) -> None:
        super().__init__(manager, vec, vec.llvm)


def llvm_scalar(element: Any) -> Any:
    if isinstance(element, types.Float):
        return ir.FloatType() if element.bitwidth == 32 else ir.DoubleType()
    return ir.IntType(1 if element == types.boolean else element.bitwidth)


def primitive(typer: Callable[..., Any]) -> Any:
    """An intrinsic from `typer(_, *types)`, which gives the result's type and `emit`.

    `emit(context, builder, *values)` writes the instructions.
    """

    def define(*given: Any) -> Any:
        result, emit = typer(contexts()[0], *given)
        return result(*given), emit

    return Intrinsic(typer.__name__, define)


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def shuffle(builder: Any, x: Any, y: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(x, y, ir.VectorType(I32, len(order))(list(order)))


def spread(context: Any, builder: Any, value: Any, given: Any, vec: VecType) -> Any:
    """`value` as a `vec`, repeating it if it is a scalar."""
    if isinstance(given, VecType):
        assert given == vec, f"{given} is not {vec}"
        return value
    scalar = context.cast(builder, value, given, vec.element)
    first = builder.insert_element(vec.llvm(None), scalar, I32(0))
    return shuffle(builder, first, first, [0] * vec.lanes)


def emit_fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.{suffix(x)}", x.type, x, y, z)


def suffix(x: Any) -> str:
    return f"v{x.type.count}{x.type.element.intrinsic_name}"


def _vec_among(*given: Any) -> Any:
    return next((kind for kind in given if isinstance(kind, VecType)), None)


def _define_operator(op: Any, on_floats: str, on_integers: str, compare: bool = False) -> None:
    def typer(x: Any, y: Any) -> Any:
        vec = _vec_among(x, y)
        return VecType(types.boolean, vec.lanes) if vec and compare else vec

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vec = _vec_among(*signature.args)
        x, y = (spread(context, builder, *z, vec) for z in zip(values, signature.args, strict=True))
        floats = isinstance(vec.element, types.Float)
        if not compare:
            return getattr(builder, on_floats if floats else on_integers)(x, y)
        if floats:  # as in Python, NaN is unequal to everything and no other comparison holds
            test = builder.fcmp_unordered if op is operator.ne else builder.fcmp_ordered
            return test(on_floats, x, y)
        return builder.icmp_signed(on_integers, x, y)

    type_callable(op)(lambda _: typer)
    for pair in (VecType, VecType), (VecType, types.Number), (types.Number, VecType):
        lower_builtin(op, *pair)(lower)


for _ops, _on_floats, _on_integers in [
    ((operator.add, operator.iadd), "fadd", "add"),
    ((operator.sub,), "fsub", "sub"),
    ((operator.mul,), "fmul", "mul"),
    ((operator.truediv,), "fdiv", ""),
    ((operator.and_,), "", "and_"),
    ((operator.or_, operator.ior), "", "or_"),
    ((operator.xor,), "", "xor"),
    ((operator.rshift,), "", "lshr"),  # brings in zeros
]:
    for _op in _ops:
        _define_operator(_op, _on_floats, _on_integers)
for _name, _symbol in {
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}.items():
    _define_operator(getattr(operator, _name), _symbol, _symbol, compare=True)


def _lanewise(given: Sequence[Any], emit: Callable[..., Any], vec: Any = None) -> Any:
    vec = vec or _vec_among(*given)

    def spread_all(context: Any, builder: Any, *values: Any) -> Any:
        pairs = zip(values, given, strict=True)
        return emit(builder, *(spread(context, builder, *pair, vec) for pair in pairs))

    return vec, spread_all


@primitive
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """x * y + z."""
    return _lanewise((x, y, z), emit_fma)


@primitive
def maximum(_: Any, x: Any, y: Any) -> Any:
    """Returns y where either is NaN."""
    return _lanewise((x, y), lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@primitive
def absolute(_: Any, x: Any) -> Any:
    return _lanewise((x,), lambda b, x: call_llvm(b, f"llvm.fabs.{suffix(x)}", x.type, x))


@primitive
def where(_: Any, condition: Any, x: Any, y: Any) -> Any:
    def emit(context: Any, builder: Any, chosen: Any, *values: Any) -> Any:
        return _lanewise((x, y), lambda b, x, y: b.select(chosen, x, y))[1](
            context, builder, *values
        )

    return _vec_among(x, y), emit


@primitive
def any_lane(_: Any, condition: Any) -> Any:
    return types.boolean, lambda _, b, x: call_llvm(
        b, f"llvm.vector.reduce.or.{suffix(x)}", x.type.element, x
    )


def _fold(builder: Any, x: Any, lanes: int, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine the halves of `x` until `lanes` are left."""
    while (count := x.type.count) > lanes:
        halves = range(count // 2), range(count // 2, count)
        x = combine(*(shuffle(builder, x, x, half) for half in halves))
    return x


@primitive
def sum_lanes(_: Any, x: Any) -> Any:
    return x.element, lambda _, b, x: b.extract_element(_fold(b, x, 1, b.fadd), I32(0))


@primitive
def max_lanes(_: Any, x: Any) -> Any:
    def emit(_: Any, b: Any, x: Any) -> Any:
        largest = _fold(b, x, 1, lambda x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
        return b.extract_element(largest, I32(0))

    return x.element, emit


@primitive
def sum_fours(_: Any, vecs: Any) -> Any:
    """The sums of 4n vectors, as n vectors of four lanes."""
    result = types.UniTuple(VecType(vecs.dtype.element, 4), len(vecs) // 4)

    def add_neighbours(b: Any, x: Any, y: Any) -> Any:
        n = x.type.count  # within each four lanes, which is what one shuffle instruction does
        evens = [i // 4 * 4 + i % 2 * 2 + n * (i % 4 // 2) for i in range(n)]
        return b.fadd(shuffle(b, x, y, evens), shuffle(b, x, y, [i + 1 for i in evens]))

    def emit(context: Any, b: Any, values: Any) -> Any:
        sums = cgutils.unpack_tuple(b, values)
        for _ in range(2):
            sums = [add_neighbours(b, *sums[i : i + 2]) for i in range(0, len(sums), 2)]
        return context.make_tuple(b, result, [_fold(b, x, 4, b.fadd) for x in sums])

    return result, emit


@primitive
def add_outer(_: Any, sums: Any, xs: Any, ys: Any) -> Any:
    """sums[i * len(ys) + j] + xs[i] * ys[j], for tuples that stay in registers."""
    vec = _vec_among(xs.dtype, ys.dtype, sums.dtype)
    multiply_add = getattr(vec.element, "emit_fma", emit_fma)  # pairs of bfloat16s have their own

    def emit(context: Any, b: Any, *values: Any) -> Any:
        old, left, right = (cgutils.unpack_tuple(b, value) for value in values)
        left = [spread(context, b, x, xs.dtype, vec) for x in left]
        right = [spread(context, b, y, ys.dtype, vec) for y in right]
        pairs = [(x, y) for x in left for y in right]
        new = [multiply_add(b, x, y, z) for (x, y), z in zip(pairs, old, strict=True)]
        return context.make_tuple(b, sums, new)

    return sums, emit


def emit_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose a square by swapping its off-diagonal blocks, at every block size."""
    n, rows, block = len(rows), list(rows), 1
    while block < n:
        low = [j + n - block if j & block else j for j in range(n)]
        high = [j + n if j & block else j + block for j in range(n)]
        for i in range(n):
            if not i & block:
                pair = rows[i], rows[i + block]
                rows[i], rows[i + block] = (shuffle(builder, *pair, side) for side in (low, high))
        block *= 2
    return rows
