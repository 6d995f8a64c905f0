"""torch's elementwise operations, with its promotion and its signs, as primitives of the graph."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from headwise.core.errors import Unsupported, Untraceable
from headwise.core.expression.graph import DTYPES, ELEMENTARY, ROUNDINGS, is_float
from headwise.core.expression.symbols import (
    ARITHMETIC,
    COMPUTED_AS,
    OPERATIONS,
    Subtensor,
    tape_of,
)

Operation = Callable[..., Any]


def _promote(*values: Any, least: str = "bool") -> list[Any]:
    tape = tape_of(values)
    rank = max([DTYPES.index(least), *[DTYPES.index(tape.dtype_of(x)) for x in values]])
    return [tape.lift(x, DTYPES[rank]) for x in values]


def _primitive(op: str, least: str = "int64", gives: str = "") -> Operation:
    def record(input: Any, other: Any = None) -> Any:
        args = _promote(*([input] if other is None else [input, other]), least=least)
        return args[0].tape.record(op, gives or args[0].kind, args)

    return record


def _bitwise(op: str, least: str = "bool") -> Operation:
    def record(input: Any, other: Any) -> Any:
        x, y = _promote(input, other, least=least)
        if is_float(x.kind):
            raise Untraceable(f"{x.tape.name} uses the bit operation `{op}` on floats")
        return x.tape.record(op, x.kind, [x, y])

    return record


def _logical(op: str) -> Operation:
    def record(input: Any, other: Any) -> Any:
        tape = tape_of([input, other])
        return tape.record(op, "bool", [tape.lift(input, "bool"), tape.lift(other, "bool")])

    return record


def _swapped(operation: Operation) -> Operation:
    return lambda input, other: operation(other, input)


def _rounding(op: str) -> Operation:
    return lambda x: _primitive(op)(x) if is_float(x.tape.dtype_of(x)) else x


def _or_on_booleans(op: str, logical: str) -> Operation:
    def record(input: Any, other: Any) -> Any:
        x, y = _promote(input, other)
        return x.tape.record(logical if x.kind == "bool" else op, x.kind, [x, y])

    return record


def where(condition: Any, input: Any, other: Any) -> Any:
    tape = tape_of([condition, input, other])
    if tape.dtype_of(condition) != "bool":
        raise Untraceable(f"{tape.name} gives torch.where a condition that is not boolean")
    dtype = DTYPES[max([DTYPES.index(tape.dtype_of(x)) for x in (input, other)])]
    args = [tape.lift(condition, "bool"), tape.lift(input, dtype), tape.lift(other, dtype)]
    return tape.record("where", dtype, args)


def _add(input: Any, other: Any, *, alpha: Any = None) -> Any:
    return _or_on_booleans("add", "or")(input, other if alpha is None else other * alpha)


def _sub(input: Any, other: Any, *, alpha: Any = None) -> Any:
    return _primitive("sub")(input, other if alpha is None else other * alpha)


def _fmod(input: Any, other: Any) -> Any:
    x, y = _promote(input, other, least="int64")
    return _primitive("fmod")(x, y) if is_float(x.kind) else x - _primitive("quotient")(x, y) * y


def _rounds_up(rest: Any, divisor: Any) -> Any:
    """Whether a division toward zero that leaves `rest` gave more than the floor."""
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


def _remainder(input: Any, other: Any) -> Any:
    x, y = _promote(input, other, least="int64")
    rest = _fmod(x, y)
    return where(_rounds_up(rest, y), rest + y, rest)


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _primitive("div", "float32")(input, other)
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    x, y = _promote(input, other, least="int64")
    if is_float(x.kind):
        if rounding_mode == "trunc":
            return (x / y).trunc()
        return where(y == 0, x / y, ((x - _remainder(x, y)) / y).round()).detach()
    quotient = _primitive("quotient")(x, y)
    return quotient if rounding_mode == "trunc" else quotient - _rounds_up(x - quotient * y, y)


def _power(input: Any, exponent: Any) -> Any:
    return _primitive("pow")(input, exponent)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    tape = tape_of([input, min, max])
    x = tape.lift(input, tape.dtype_of(input))
    x = x if min is None else where(_less(x, min), min, x)
    return x if max is None else where(_less(max, x), max, x)


def _extreme(name: str, elementwise: Operation) -> Operation:
    def record(input: Any, other: Any = None) -> Any:
        if other is None or isinstance(other, int):
            raise Unsupported(
                f"{tape_of([input]).name} calls {name} as a reduction, which is not supported"
            )
        return elementwise(input, other)

    return record


def _sign(x: Any) -> Any:
    return x.tape.lift(_sub(x > 0, x < 0), x.kind)


def _filled(x: Any, fill_value: Any, dtype: Any = None, size: Any = (), **_placement: Any) -> Any:
    if math.prod([size] if isinstance(size, int) else size) != 1:
        raise Untraceable(f"{x.tape.name} makes a tensor of shape {size}; it computes one number")
    return x.tape.lift(fill_value, x.kind if dtype is None else COMPUTED_AS[dtype])


def _index(source: Any, index: Any) -> Any:
    tape = tape_of([source, index])
    if not isinstance(source, (Tensor, Subtensor)):
        raise Untraceable(f"{tape.name} indexes a score or an index, which is one number")
    tensor, indices = (
        (source, []) if isinstance(source, Tensor) else (source.tensor, source.indices)
    )
    indices = [*indices, *(index if isinstance(index, tuple) else [index])]
    if any(x is None or x is Ellipsis or isinstance(x, (slice, tuple)) for x in indices):
        raise Unsupported(
            f"{tape.name} mixes an index with a slice, None or `...`, which is not supported; "
            "give one integer for each axis"
        )
    if len(indices) > tensor.ndim:
        raise IndexError(
            f"{tape.name} gives {len(indices)} indices to a tensor of shape {tuple(tensor.shape)}"
        )
    if len(indices) < tensor.ndim:
        return Subtensor(tape, tensor, indices)
    return tape.load(tensor, indices)


def _embedding(
    x: Any,
    weight: Tensor,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if padding_idx is not None or max_norm is not None or scale_grad_by_freq or sparse:
        raise Unsupported(
            f"{x.tape.name} calls embedding with padding_idx, max_norm, scale_grad_by_freq or "
            "sparse, which is not supported"
        )
    return _index(weight, where(x < 0, weight.shape[0], x))  # an embedding does not wrap


def _invert(x: Any) -> Any:
    return x ^ (True if x.tape.dtype_of(x) == "bool" else -1)


def _softplus(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    scaled = x * beta
    return where(_less(threshold, scaled), x, _clamp(scaled, max=threshold).exp().log1p() / beta)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _elu(x: Any, alpha: Any = 1.0) -> Any:
    return where(x > 0, x, alpha * _clamp(x, max=0).expm1())


def _leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    return where(x > 0, x, x * negative_slope)


def _hardtanh(x: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    return where(_at_most(x, min_val), min_val, where(_at_most(max_val, x), max_val, x))


def _pure(name: str, activation: Operation) -> Operation:
    """An activation whose `inplace` would change a value that the function may use again."""

    def record(x: Any, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
        if inplace:
            raise Unsupported(f"{x.tape.name} calls {name} in place, which is not supported")
        return activation(x, *args, **kwargs)

    return record


_minimum, _maximum = _or_on_booleans("minimum", "and"), _or_on_booleans("maximum", "or")
_less, _at_most = _primitive("lt", gives="bool"), _primitive("le", gives="bool")
_ACTIVATIONS: dict[str, Operation] = {
    "relu": lambda x: where(x <= 0, 0, x),
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "silu": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * _softplus(x).tanh(),
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "elu": _elu,
    "leaky_relu": _leaky_relu,
    "hardtanh": _hardtanh,
}
_BY_NAMES: dict[str, Operation] = {
    "add": _add,
    "sub subtract": _sub,
    "mul multiply": _or_on_booleans("mul", "and"),
    "truediv div divide true_divide": _divide,
    "floordiv floor_divide": lambda input, other: _divide(input, other, rounding_mode="floor"),
    "mod remainder": _remainder,
    "fmod": _fmod,
    "pow": _power,
    "neg negative": _primitive("neg"),
    "abs absolute": _primitive("abs"),
    "pos positive clone contiguous": lambda x: x,
    "detach": _primitive("detach", "bool"),
    "sign sgn": _sign,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "exp2 special_exp2": lambda x: _power(2.0, x),
    "frac": lambda x: x - x.trunc(),
    "lerp": lambda input, end, weight: input + weight * (end - input),
    "atan2 arctan2": _primitive("atan2", "float32"),
    "minimum": _minimum,
    "maximum": _maximum,
    "min": _extreme("min", _minimum),
    "max": _extreme("max", _maximum),
    "clamp clip": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "where": where,
    "Tensor.where": lambda input, condition, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "lt less": _less,
    "le less_equal": _at_most,
    "gt greater": _swapped(_less),
    "ge greater_equal": _swapped(_at_most),
    "eq": _primitive("eq", gives="bool"),
    "ne not_equal": _primitive("ne", gives="bool"),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "and bitwise_and and_": _bitwise("and"),
    "or bitwise_or or_": _bitwise("or"),
    "xor bitwise_xor": _bitwise("xor"),
    "invert bitwise_not": _invert,
    "lshift bitwise_left_shift": _bitwise("lshift", "int64"),
    "rshift bitwise_right_shift": _bitwise("rshift", "int64"),
    "logical_and": _logical("and"),
    "logical_or": _logical("or"),
    "logical_xor": _logical("xor"),
    "logical_not": lambda x: x == 0,
    "sigmoid special_expit": _primitive("sigmoid", "float32"),
    "softplus": _softplus,
    "log_sigmoid logsigmoid": lambda x: -_softplus(-x, threshold=40.0),
    "softsign": lambda x: x / (1 + abs(x)),
    "gelu": _gelu,
    "full_like": _filled,
    "zeros_like": lambda x, **named: _filled(x, False, **named),
    "ones_like": lambda x, **named: _filled(x, True, **named),
    "new_full": lambda x, size, fill_value, **named: _filled(x, fill_value, size=size, **named),
    "new_zeros": lambda x, size, **named: _filled(x, False, size=size, **named),
    "new_ones": lambda x, size, **named: _filled(x, True, size=size, **named),
    "new_tensor": _filled,
    "getitem": _index,
    "embedding": _embedding,
    **{name: _pure(name, activation) for name, activation in _ACTIVATIONS.items()},
    **{name: _primitive(name, "float32") for name in ELEMENTARY},
    **{name: _rounding(name) for name in ROUNDINGS},
}
OPERATIONS.update({name: x for names, x in _BY_NAMES.items() for name in names.split()})
OPERATIONS.update({f"r{name}": _swapped(OPERATIONS[name]) for name in ARITHMETIC})
OPERATIONS["rdiv"] = OPERATIONS["rtruediv"]
