"""`min`, `max` and `range` in kernels. Numba's own compile slowly, and to many instructions."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model

from .contexts import OVERRIDES
from .simd import I64, primitive

_RANGE = ir.LiteralStructType([I64, I64, I64])  # the next value, how many are left, and the step


def _extreme(replaces: Any) -> Any:
    def extreme(typing: Any, *given: Any) -> Any:
        result = typing.unify_types(*map(types.unliteral, given))
        if len(given) < 2 or not isinstance(result, types.Number):
            raise TypeError(f"min and max take two or more numbers, not {given}")

        def emit(context: Any, b: Any, *values: Any) -> Any:
            test = context.get_function(replaces, types.boolean(result, result))
            best, *rest = (context.cast(b, *x, result) for x in zip(values, given, strict=True))
            for value in rest:
                best = b.select(test(b, (value, best)), value, best)
            return best

        return result, emit

    return primitive(extreme)


class _RangeIterator(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("RangeIterator", types.int64)


class _Range(types.SimpleIterableType):
    def __init__(self) -> None:
        super().__init__("Range", _RangeIterator())


register_model(_Range)(lambda manager, kind: models.PrimitiveModel(manager, kind, _RANGE))
register_model(_RangeIterator)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _RANGE.as_pointer())
)


@primitive
def _range(_: Any, *given: Any) -> Any:
    if not all(isinstance(kind, types.Integer) for kind in given):
        raise TypeError(f"range takes integers, not {given}")

    def emit(context: Any, b: Any, *values: Any) -> Any:
        bounds = [context.cast(b, *x, types.int64) for x in zip(values, given, strict=True)]
        start, stop, step = (I64(0), *bounds, I64(1)) if len(bounds) == 1 else (*bounds, I64(1))[:3]
        count = b.sub(stop, start)
        if len(bounds) == 3:
            sign = b.or_(b.ashr(step, I64(63)), I64(1))
            count = b.sdiv(b.add(count, b.sub(step, sign)), step)
        return cgutils.make_anonymous_struct(b, (start, count, step), _RANGE)

    return _Range(), emit


@lower_builtin("getiter", _Range)
def _start(_: Any, builder: Any, signature: Any, values: Any) -> Any:
    with builder.goto_entry_block():
        state = builder.alloca(_RANGE)
    builder.store(values[0], state)
    return state


@lower_builtin("iternext", _RangeIterator)
def _advance(_: Any, b: Any, signature: Any, values: Any) -> Any:
    state = b.load(values[0])
    value, left, step = (b.extract_value(state, i) for i in range(3))
    state = b.insert_value(state, b.add(value, step, flags=["nsw"]), 0)
    b.store(b.insert_value(state, b.sub(left, I64(1), flags=["nsw"]), 1), values[0])
    return cgutils.make_anonymous_struct(b, (value, b.icmp_signed(">", left, I64(0))))


def install() -> None:
    OVERRIDES.update({min: _extreme(operator.lt), max: _extreme(operator.gt), range: _range})
