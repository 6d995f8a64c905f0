"""Whether a class computes what a listed one does: its code is the same, and nobody has patched it.

Many models look like Llama and clip, scale or rotate in another way, so names prove nothing.
"""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

from torch import nn

_LIBRARIES = "torch", "transformers", "sentence_transformers", "kernels", "headwise"
# Those of `torch.nn.functional` that a block's own forward would call.
FUNCTIONALS = (
    *("linear", "layer_norm", "gelu", "relu", "silu", "softmax", "dropout"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
)
_NOT_COMPUTING = "__init__", "__init_subclass__", "__setstate__", "__repr__", "extra_repr"


def is_same(kind: type, listed: type) -> bool:
    return all(
        _is_same_function(getattr(kind, name, None), getattr(listed, name))
        for name in methods(listed)
    )


def is_unpatched(function: Any) -> bool:
    """Whether it, and whatever wraps it, is built in or comes from one of the libraries."""
    layers = _wrappers_first(getattr(function, "__func__", function))
    return all(isinstance(x, BuiltinFunctionType) or _is_from_a_library(x) for x in layers)


@cache
def methods(listed: type) -> tuple[str, ...]:
    """The names of those that a pass may run."""
    own = [name for name, x in vars(listed).items() if isinstance(x, FunctionType)]
    return tuple({"forward", "__call__", *own} - {*_NOT_COMPUTING})


def globals_used(function: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Where a method looks up the functions that it calls, and those of its file theirs."""
    function = _wrappers_first(function)[-1]
    waiting, seen = [function], {function}
    while waiting:
        caller = waiting.pop()
        for name in _helpers(caller):
            yield caller.__globals__, name
            helper = _wrappers_first(caller.__globals__[name])[-1]
            if helper not in seen and helper.__module__ == function.__module__:
                seen.add(helper)
                waiting.append(helper)


def _helpers(function: Any) -> list[str]:
    if not isinstance(function, FunctionType) or function.__module__ == nn.Module.__module__:
        return []
    space = function.__globals__
    named = [name for name in function.__code__.co_names if callable(space.get(name))]
    return [name for name in named if not isinstance(space[name], type)]


def _is_same_function(function: Any, listed: Any) -> bool:
    layers, listed_layers = _wrappers_first(function), _wrappers_first(listed)
    if not all(map(_is_from_a_library, (*layers[:-1], *listed_layers))):
        return False
    function, listed = layers[-1], listed_layers[-1]
    if function is not listed and _outline(function) != _outline(listed):
        return False
    for name in _helpers(listed):
        ours, theirs = function.__globals__.get(name), listed.__globals__[name]
        is_shared = _wrappers_first(theirs)[-1].__module__ != listed.__module__
        if is_shared or name.startswith("eager_attention"):  # the latter differ only in form
            if not all(map(_is_from_a_library, _wrappers_first(ours))):
                return False
        elif theirs is not listed and not _is_same_function(ours, theirs):
            return False
    return True


def _wrappers_first(function: Any) -> list[Any]:
    layers = [function]
    if isinstance(function, nn.Module) and _library_of(type(function).forward) == "kernels":
        # With the `kernels` package installed, transformers makes some functions into modules.
        layers.append(inspect.getclosurevars(type(function).forward).nonlocals.get("func"))
    while hasattr(layers[-1], "__wrapped__"):
        layers.append(layers[-1].__wrapped__)
    return layers


def _is_from_a_library(function: Any) -> bool:
    return _library_of(function) in _LIBRARIES


def _library_of(function: Any) -> str:
    """By where it was defined, since `functools.wraps` copies a function's `__module__`."""
    source = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    return source.partition(".")[0]


def _outline(function: Any) -> Any:
    if not isinstance(function, FunctionType):
        return function
    return _instructions(function.__code__), function.__defaults__


@cache
def _instructions(code: CodeType) -> Any:
    """Without its docstring and its lines, which differ between copies."""
    steps = []
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        steps.append(
            (instruction.opname, _instructions(value) if isinstance(value, CodeType) else value)
        )
    return steps, code.co_varnames[: code.co_argcount]
