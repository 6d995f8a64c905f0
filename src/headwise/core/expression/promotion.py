"""torch's results for the dtypes that are narrower than the graph's.

The graph computes in int64, float32 and float64. Where torch's result would have a narrower dtype,
it is wrapped or rounded to that dtype, once for each operation that the user's function calls.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwise.core.errors import Unsupported
from headwise.core.expression import symbols
from headwise.core.expression.symbols import COMPUTED_AS, Symbol, Tape, tape_of

_SIGNED_BITS = {torch.int8: 8, torch.int16: 16, torch.int32: 32}
_ROUNDINGS = {torch.float16: "round_to_float16", torch.bfloat16: "round_to_bfloat16"}
_NARROW = {torch.uint8, *_SIGNED_BITS, *_ROUNDINGS}
_REALS = float, torch.SymFloat, np.floating
_NUMBERS = int, torch.SymInt, np.integer, *_REALS

# By the method's name. With None, an argument gives the dtype.
CASTS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
    **dict.fromkeys(("to", "type", "type_as")),
}
# Their result has the dtype of their first argument, unless they are given one.
_LIKE_INPUT = {
    *("full_like", "zeros_like", "ones_like", "new_full", "new_zeros", "new_ones", "new_tensor"),
    "masked_fill",
}
_TRUE_DIVISIONS = {"div", "divide", "truediv", "true_divide", "rdiv", "rtruediv"}
# torch's 16-bit kernels round a Python number for these, and keep it in float32 for the others.
_ROUND_THEIR_NUMBERS = {
    *("add", "radd", "sub", "subtract", "rsub", "mod", "rmod", "remainder", "fmod"),
    *("lt", "le", "gt", "ge", "eq", "ne", "less", "less_equal", "greater", "greater_equal"),
    "not_equal",
}


def apply(name: str, args: Any, kwargs: Any, given: Any, named: Any) -> tuple[Any, torch.dtype]:
    """Record an operation. Gives its result, and the dtype that torch's would have.

    `args` and `kwargs` have tensors of torch's dtypes where `given` and `named` have symbols.
    """
    if name in CASTS:
        dtype = CASTS[name] or _target_of(given[0].tape, [*args[1:], *kwargs.values()], args[0])
        return cast(given[0].tape, given[0], dtype), dtype
    operands = [*args, *kwargs.values()]
    dtypes = [x.dtype for x in operands if isinstance(x, Tensor)]
    if name in ("getitem", "embedding"):  # a loaded value is exact
        return symbols.apply(name, *given, **named), dtypes[1 if name == "embedding" else 0]
    if name in _LIKE_INPUT:
        result, dtype = symbols.apply(name, *given, **named), kwargs.get("dtype") or dtypes[0]
        return cast(result.tape, result, dtype), dtype
    common = _common_dtype(name, operands, kwargs) if _NARROW.intersection(dtypes) else None
    if common not in _NARROW:
        result = symbols.apply(name, *given, **named)
        return result, result.dtype

    tape = tape_of([given, *named.values()])
    with_numbers = name in _ROUND_THEIR_NUMBERS or not common.is_floating_point

    def converted(original: Any, x: Any) -> Any:
        if isinstance(original, Tensor):
            return x if original.dtype in (common, torch.bool) else cast(tape, x, common)
        return cast(tape, x, common) if with_numbers and isinstance(x, _NUMBERS) else x

    given = [converted(original, given[index]) for index, original in enumerate(args)]
    named = {key: converted(kwargs[key], x) for key, x in named.items()}
    result = symbols.apply(name, *given, **named)
    if result.kind != COMPUTED_AS[common]:  # a comparison, or a function of integers such as exp
        return result, result.dtype
    return cast(tape, result, common), common


def cast(tape: Tape, x: Any, dtype: torch.dtype) -> Symbol:
    """The value that `x` would have in this dtype."""
    if dtype not in COMPUTED_AS:
        raise Unsupported(f"{tape.name} casts to {dtype}, which is not supported")
    wide: Any = tape.lift(x, COMPUTED_AS[dtype])
    if dtype in _ROUNDINGS:
        return tape.record(_ROUNDINGS[dtype], "float32", [wide])
    if dtype in _SIGNED_BITS:
        unused_bits = 64 - _SIGNED_BITS[dtype]
        return symbols.apply("rshift", symbols.apply("lshift", wide, unused_bits), unused_bits)
    return symbols.apply("and", wide, 255) if dtype == torch.uint8 else wide


def _target_of(tape: Tape, targets: list[Any], source: Tensor) -> torch.dtype:
    """Devices and memory formats mean nothing here."""
    for target in targets:
        if isinstance(target, (Tensor, torch.dtype)):
            return target.dtype if isinstance(target, Tensor) else target
        if isinstance(target, type) or (isinstance(target, str) and "Tensor" in target):
            raise Unsupported(f"{tape.name} casts to {target}; pass one of torch's dtypes")
    return source.dtype


def _common_dtype(name: str, operands: list[Any], kwargs: Any) -> Any:
    """Each tensor stands for one element, so only Python's numbers count for less."""
    common = torch.bool
    for x in operands:
        if isinstance(x, Tensor):
            common = torch.promote_types(common, x.dtype)
    divides = name in _TRUE_DIVISIONS and kwargs.get("rounding_mode") is None
    has_float = any(isinstance(x, _REALS) for x in operands)
    return torch.float32 if (divides or has_float) and not common.is_floating_point else common
