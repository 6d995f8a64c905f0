"""Every change that `install` makes to torch, each with its undo.

Operators are overridden in the dispatcher, and Python functions get another body. Both keep their
identity, so references taken earlier follow, and TorchScript and Dynamo still know them.
"""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any

import torch

from headwise.compat.installation import takeovers
from headwise.compat.installation.import_hooks import when_imported

_FUNCTIONS = [
    ("torch.nn.functional", "multi_head_attention_forward", takeovers.multihead_forward),
    ("torch.nn.attention.flex_attention", "flex_attention", takeovers.flex_attention),
    ("torch.nn.attention.varlen", "varlen_attn", takeovers.varlen_attn),
]


def apply(undo: ExitStack) -> None:
    _separate_compiled_graphs(undo)
    _override_operators(undo)
    for module, name, replacement in _FUNCTIONS:
        when_imported(undo, module, partial(_divert, undo, name, replacement))
    when_imported(undo, "headwise.autograd.ops", partial(_observe, undo))


def _override_operators(undo: ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    # Inference mode skips the Autograd keys. Other devices pay nothing.
    # NestedTensorCPU is left out: removing it would leave torch's table inconsistent.
    for key in "AutogradCPU", "CPU", "AutogradNestedTensor":
        library.impl("scaled_dot_product_attention", takeovers.sdpa, key)
    # The fast paths of both nn.MultiheadAttention and nn.TransformerEncoderLayer call this.
    name = "aten::_native_multi_head_attention"
    for key in "CPU", "NestedTensorCPU":
        kernel = partial(takeovers.native_multihead, torch.library.get_kernel(name, key))
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            library.impl(name, kernel, key, with_keyset=True)


def _divert(undo: ExitStack, name: str, replacement: Callable[..., Any], module: Any) -> None:
    """Calls of the module's function become `replacement(original, *args, **kwargs)`."""
    function = getattr(module, name)
    original = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    _set(undo, function, "__kwdefaults__", {"_replacement": replacement, "_original": original})
    _set(undo, function, "__code__", _diversion.__code__)
    _set(undo, function, "__defaults__", None)
    function.__wrapped__ = original  # for its signature and source
    undo.callback(delattr, function, "__wrapped__")


def _diversion(*args: Any, _replacement: Any, _original: Any, **kwargs: Any) -> Any:
    return _replacement(_original, *args, **kwargs)


def _observe(undo: ExitStack, ops: Any) -> None:
    ops.observers.append(takeovers.observe_op)
    undo.callback(ops.observers.remove, takeovers.observe_op)


def _separate_compiled_graphs(undo: ExitStack) -> None:
    """A graph that calls SDPA has the same cache key, whichever kernel it was compiled to."""
    config: Any = import_module("torch.compiler.config")
    entry = config._config["cache_key_tag"]  # setting the attribute would reach one thread only
    undo.callback(_forget_compiled)
    _set(undo, entry, "env_value_force", f"{config.cache_key_tag}+headwise")
    _forget_compiled()


def _set(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _forget_compiled() -> None:
    torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache.clear()  # used by tracing
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()
        torch._dynamo.variables.functions._spec_cache.clear()  # each function's parameters
