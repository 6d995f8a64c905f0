"""Tracing a function while torch.compile traces its caller.

Dynamo supports only some of Python's operators on an object such as a symbol, and all of them on
a tensor. So the function is called with empty tensors that each carry a symbol. If Dynamo
runs an operation on one without asking the mode, the result is empty too, and so is refused.
"""

from typing import Any

import torch
from torch import Tensor

from headwise.core.expression.symbols import Subtensor, Symbol, apply, name_of, tape_of


def call(function: Any, symbols: list[Symbol]) -> Any:
    carriers = [_carrier(x) for x in symbols]
    with _Recording():
        result = function(*carriers)
    return _carried(result)


class _Recording(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        given, named = _carried(args), {name: _carried(x) for name, x in kwargs.items()}
        if tape_of([given, *named.values()]) is None or function.__name__ == "__get__":
            return function(*args, **kwargs)
        name = name_of(function)
        # `score += x` on a symbol makes a new one, but on a tensor it comes as add_ or __iadd__.
        return _carrier(apply(_AUGMENTED.get(name, name), *given, **named))


_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_AUGMENTED = {
    **{form.format(name): name for name in _OPERATORS for form in ("i{}", "__i{}__")},
    **{f"{name}_": name for name in ("add", "sub", "mul", "div", "pow", "remainder")},
    "floor_divide_": "floordiv",
}


def _carrier(x: Any) -> Any:
    if not isinstance(x, (Symbol, Subtensor)):
        return x
    tensor: Any = torch.empty(0, dtype=x.dtype if isinstance(x, Symbol) else x.tensor.dtype)
    tensor.headwise_symbol = x
    return tensor


def _carried(x: Any) -> Any:
    if isinstance(x, (tuple, list)):
        return tuple([_carried(item) for item in x])
    return getattr(x, "headwise_symbol", x) if isinstance(x, Tensor) else x
