"""Runs one model's calls of F.scaled_dot_product_attention on the kernels.

A calling module gets a subclass whose methods enter a TorchFunctionMode. Nothing in torch is
patched, so other models and threads are untouched, and torch.compile finds our op in its graph.
"""

import sys
import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from headwise import functional, hooks
from headwise.autograd import onnx
from headwise.compat import callers, routing
from headwise.compat.routing import SdpaCall
from headwise.compat.subclassing import class_of, set_class
from headwise.core import tracing

Found = dict[nn.Module, tuple[str, ...]]  # modules, and the methods of each that need the scope

_SDPA = torch._C._nn.scaled_dot_product_attention
_ATEN_SDPA = torch.ops.aten.scaled_dot_product_attention
_ATEN_SDPA_DEFAULT = _ATEN_SDPA.default
_ORIGINAL = "_headwise_original"
_ATTENDED = "_headwise_attended"
_compiled: set[str] = set()


def find(modules: Iterable[nn.Module]) -> Found:
    """Those that have the scope, or whose code shows that they need it."""
    search = callers.Search()
    found: Found = {}
    for module in modules:
        if is_scoped(module):
            found[module] = ()
        elif methods := search.calling_methods(module, class_of(module)):
            found[module] = methods
    return found


def guess(modules: Iterable[nn.Module]) -> Found:
    """For a model in which no attention is found: every module whose forward is the user's."""
    return {
        module: ("forward",)
        for module in modules
        if callers.is_users(kind := class_of(module))
        and callers.package(getattr(kind, "forward", None)) not in ("torch", "transformers")
    }


def swap_in(found: Found) -> list[Callable[[], None]]:
    undos: list[Callable[[], None]] = []
    for module, methods in found.items():
        if not is_scoped(module):
            if "forward" in vars(module):  # as offloading hooks set it, bound to the old method
                methods = (*methods, "__call__")
            set_class(module, _scoped_class(class_of(module), methods))
            undos.append(partial(swap_out, module))
    return undos


def swap_out(module: nn.Module) -> None:
    if original := vars(class_of(module)).get(_ORIGINAL):
        set_class(module, original)
    vars(module).pop(_ATTENDED, None)


def is_scoped(module: nn.Module) -> bool:
    return hasattr(type(module), _ORIGINAL)


def may_have_attended(model: nn.Module) -> bool:
    """Compiled code marks no module, so for a class that has been compiled we cannot tell."""
    return any(_ATTENDED in vars(x) or _class_name(x) in _compiled for x in model.modules())


@cache
def _scoped_class(original: type, methods: tuple[str, ...]) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original, methods), self.__getstate__()

    members = {
        name: _in_scope(getattr(original, name)) for name in methods if hasattr(original, name)
    }
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__reduce_ex__": reduce, _ORIGINAL: original, **names}
    return type(original.__name__, (original,), members)


def _blank(original: type, methods: tuple[str, ...]) -> Any:
    """Pickles name this function."""
    return object.__new__(_scoped_class(original, methods))


def _in_scope(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def scoped(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (
            tracing.is_dynamo_tracing()
        ):  # inside a checkpoint, entering a mode would count as a side effect
            unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
            return unchecked(_enter, method, self, args, kwargs)
        outer = torch.overrides._get_current_function_mode()
        if type(outer) is not _Scope:
            return _enter(method, self, args, kwargs)
        caller, outer.module = outer.module, self  # a second mode would slow every operation
        try:
            return method(self, *args, **kwargs)
        finally:
            outer.module = caller

    return scoped


_SCOPED_CODE = _in_scope(print).__code__


def _enter(method: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    with _Scope(module):
        return method(module, *args, **kwargs)


class _Scope(TorchFunctionMode):
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _SDPA or func is _ATEN_SDPA or func is _ATEN_SDPA_DEFAULT:
            return _attend(self.module, SdpaCall(*args, **(kwargs or {})))
        return func(*args, **kwargs) if kwargs else func(*args)


def _attend(module: nn.Module, call: SdpaCall) -> Tensor:
    if tracing.is_dynamo_tracing():
        _note_compilation(_class_name(module))
    else:
        vars(module)[_ATTENDED] = True
        _keep_for_recomputation(module)
    hooked = hooks.is_hooked(module)
    reason = routing.obstacle(call.query, call.key, call.value)
    if hooked:
        if reason:
            raise NotImplementedError(f"{type(module).__name__} attends over {reason}")
        return _attend_hooked(module, call)
    if reason is None and not onnx.is_exporting():
        return routing.run(call)
    if reason and not (tracing.is_compiling_or_exporting() or call.query.is_meta):
        warnings.warn(f"headwise leaves this call to torch, since it has {reason}", stacklevel=3)
    return _SDPA(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa)


def _attend_hooked(module: nn.Module, call: SdpaCall) -> Tensor:
    attention = hooks.wrap(module, functional.attention)
    if call.query.ndim == call.key.ndim == call.value.ndim == 4:
        return routing.run(call, attention)
    folded, lead = routing.as_heads(call)
    out = routing.run(folded, attention).contiguous()
    has_heads = max([x.ndim for x in call[:3]]) > 3
    return out.reshape(*lead, *out.shape[1 if has_heads else 2 :])


def _keep_for_recomputation(module: nn.Module) -> None:
    """A checkpoint that began inside the method reruns its function in backward, outside it.

    It must get the same kernel, or its saved tensors and dropout would not match.
    """
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not _SCOPED_CODE:
        if frame.f_code.co_filename == checkpoint.__file__:
            if (steps := frame.f_locals.get("gen")) is not None:
                owner, name = steps.gi_frame.f_locals.get("new_frame"), "recompute_fn"
            else:  # use_reentrant=True
                owner, name = frame.f_locals.get("ctx"), "run_function"
            function = getattr(owner, name, None)
            if function is not None and getattr(function, "func", None) is not _recompute:
                setattr(owner, name, partial(_recompute, module, function))
        frame = frame.f_back


def _recompute(
    module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return _in_scope(lambda _: function(*args, **kwargs))(module)


def _class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


@routing.runs_while_compiling
def _note_compilation(class_name: str) -> None:
    _compiled.add(class_name)
