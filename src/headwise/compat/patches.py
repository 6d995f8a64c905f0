"""Every change that `install` makes to torch, each with its undo.

Operators are overridden in the dispatcher, and Python functions get another body. Both keep their
identity, so references taken earlier follow, and TorchScript and Dynamo still know them.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch

from headwise.compat import takeovers
from headwise.compat.import_hooks import when_imported

_FUNCTIONS = [
    ("torch.nn.functional", "multi_head_attention_forward", takeovers.multihead_forward),
    ("torch.nn.attention.flex_attention", "flex_attention", takeovers.flex_attention),
    ("torch.nn.attention.varlen", "varlen_attn", takeovers.varlen_attn),
]


@contextmanager
def applied() -> Iterator[None]:
    with ExitStack() as undo:

        def divert(name: str, replacement: Callable[..., Any], module: ModuleType) -> None:
            undo.enter_context(_diverted(getattr(module, name), replacement))

        def observe(ops: ModuleType) -> None:
            ops.observers.append(takeovers.observe_op)
            undo.callback(ops.observers.remove, takeovers.observe_op)

        undo.enter_context(_compiling_apart())
        undo.enter_context(_operators_overridden())
        for module, name, replacement in _FUNCTIONS:
            undo.enter_context(when_imported(module, partial(divert, name, replacement)))
        undo.enter_context(when_imported("headwise.autograd.ops", observe))
        yield


@contextmanager
def _operators_overridden() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        # Inference mode skips the first key. Other devices pay nothing.
        # NestedTensorCPU is left out: removing it would leave torch's table inconsistent.
        for key in "AutogradCPU", "CPU", "AutogradNestedTensor":
            library.impl("scaled_dot_product_attention", takeovers.sdpa, key)
        # The fast paths of both nn.MultiheadAttention and nn.TransformerEncoderLayer call this.
        name = "aten::_native_multi_head_attention"
        for key in "CPU", "NestedTensorCPU":
            kernel = partial(takeovers.native_multihead, torch.library.get_kernel(name, key))
            with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                library.impl(name, kernel, key, with_keyset=True)
        yield
    finally:
        library._destroy()


@contextmanager
def _diverted(function: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """Calls of `function` become `replacement(original, *args, **kwargs)`."""
    before = function.__code__, function.__defaults__, function.__kwdefaults__
    original = FunctionType(before[0], function.__globals__, function.__name__, before[1])
    original.__kwdefaults__, original.__annotations__ = before[2], function.__annotations__
    function.__kwdefaults__ = {"_replacement": replacement, "_original": original}
    function.__code__, function.__defaults__ = _diversion.__code__, None
    function.__wrapped__ = original  # for its signature and source
    try:
        yield
    finally:
        function.__code__, function.__defaults__, function.__kwdefaults__ = before
        del function.__wrapped__


def _diversion(*args: Any, _replacement: Any, _original: Any, **kwargs: Any) -> Any:
    return _replacement(_original, *args, **kwargs)


@contextmanager
def _compiling_apart() -> Iterator[None]:
    """A graph that calls SDPA has the same cache key, whichever kernel it was compiled to."""
    import torch.compiler.config

    config: Any = torch.compiler.config
    entry = config._config["cache_key_tag"]  # setting the attribute would reach one thread only
    before, entry.env_value_force = entry.env_value_force, f"{config.cache_key_tag}+headwise"
    _forget_compiled()
    try:
        yield
    finally:
        entry.env_value_force = before
        _forget_compiled()


def _forget_compiled() -> None:
    torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache.clear()  # used by tracing
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()
        torch._dynamo.variables.functions._spec_cache.clear()  # each function's parameters
