"""Calling a user's function on empty tensors that each carry a symbol.

The function then gets real tensors of the dtypes that torch would give it, so `isinstance` and `+=`
mean what they mean there, and Dynamo can follow every operator. A TorchFunctionMode records what
is done with them. If an operation slips past the mode, its result is empty too, and so is refused.
"""

from typing import Any

import torch
from torch import Tensor

from headwise.core.errors import Unsupported, Untraceable
from headwise.core.expression import promotion
from headwise.core.expression.symbols import ARITHMETIC, Symbol, name_of, tape_of
from headwise.core.tracing import is_dynamo_tracing

_IN_PLACE = {
    **{f"i{name}": name for name in ARITHMETIC},
    **{f"{name}_": name for name in ("add", "sub", "mul", "div", "pow", "remainder")},
    "floor_divide_": "floordiv",
}
_AS_NUMBER = "__index__", "__int__", "__float__", "__array__"
_ONE_ELEMENT = {"shape": torch.Size(), "ndim": 0}


class _FailedAssertion(Untraceable, AssertionError):
    """It may be about the empty tensors, and hold for those that torch passes."""


def call(function: Any, symbols: list[Symbol]) -> Any:
    carriers = [_carrier(x, x.dtype) for x in symbols]
    if is_dynamo_tracing():
        with _Recording():
            return _carried(function(*carriers))
    mode = _EagerRecording()
    try:
        with mode:
            return _carried(function(*carriers))
    except AssertionError as error:
        raise _FailedAssertion(f"{symbols[0].tape.name} fails an assertion: {error}") from error
    finally:
        if mode.refusal is not None:  # operators, NumPy and the function itself may swallow it
            raise mode.refusal from None


class _Recording(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        given, named = _carried(args), {name: _carried(x) for name, x in kwargs.items()}
        tape = tape_of([given, *named.values()])
        if tape is None:
            return function(*args, **kwargs)
        return self.record(tape.name, function, args, kwargs, given, named)

    def record(
        self, user: str, function: Any, args: Any, kwargs: Any, given: Any, named: Any
    ) -> Any:
        """`given` and `named` are the arguments, with symbols in place of their carriers."""
        name = name_of(function)
        if name == "get" or (name in promotion.CASTS and given[0] is args[0]):
            return function(*args, **kwargs)  # it reads only a carrier's dtype or device
        if name not in _IN_PLACE:
            return _carrier(*promotion.apply(name, args, kwargs, given, named))
        target = args[0]
        if given[0] is target:
            raise Unsupported(f"{user} changes a captured tensor in place, which is not supported")
        result, dtype = promotion.apply(_IN_PLACE[name], args, kwargs, given, named)
        if dtype.is_floating_point != target.dtype.is_floating_point:  # as `distance /= 2`
            target.headwise_symbol = result
            return _carrier(result, dtype)
        if dtype != target.dtype:
            result = promotion.cast(result.tape, result, target.dtype)
        target.headwise_symbol = result
        return target


class _EagerRecording(_Recording):
    """It also sees what Dynamo would answer by itself, and keeps the first refusal."""

    refusal: Unsupported | None = None

    def record(
        self, user: str, function: Any, args: Any, kwargs: Any, given: Any, named: Any
    ) -> Any:
        name = function.__name__
        if name == "__get__" and function.__self__.__name__ in _ONE_ELEMENT:
            return _ONE_ELEMENT[function.__self__.__name__]
        if name in ("__repr__", "__format__", "__hash__"):
            return function(*args, **kwargs)
        try:
            if name == "__bool__":
                raise Untraceable(
                    f"{user} uses Python's `if`, `and`, `or`, `not`, `min` or `max` on a score or "
                    "an index, which has no single value; use torch.where, &, |, ~ or torch.minimum"
                )
            if name in _AS_NUMBER:
                raise Untraceable(
                    f"{user} uses a score or an index as a Python number, but it has no single "
                    "value; use torch's functions for those of math, and index tensors, not lists "
                    "or NumPy arrays"
                )
            return super().record(user, function, args, kwargs, given, named)
        except Unsupported as error:
            self.refusal = self.refusal or error
            raise
        except (TypeError, AttributeError) as error:  # torch's function takes more than ours
            refusal = Untraceable(f"{user} calls {name} in a way that is not supported: {error}")
            self.refusal = self.refusal or refusal
            raise refusal from error


def _carrier(x: Any, dtype: torch.dtype) -> Tensor:
    tensor: Any = torch.empty(0, dtype=dtype, device="cpu")
    tensor.headwise_symbol = x
    return tensor


def _carried(x: Any) -> Any:
    if isinstance(x, Tensor):
        return getattr(x, "headwise_symbol", x)
    if isinstance(x, (tuple, list)):
        return tuple([_carried(item) for item in x])
    if isinstance(x, slice):  # so that a symbol among its bounds is found, and refused
        bounds = _carried((x.start, x.stop, x.step))
        return x if tape_of(bounds) is None else bounds
    return x
