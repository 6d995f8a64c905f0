"""Runs one model's calls of F.scaled_dot_product_attention on the kernels.

A calling module's methods enter a TorchFunctionMode. Nothing in torch is patched, so other models
and threads are untouched, and torch.compile finds our op in its graph.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from headwise import functional, hooks
from headwise.autograd import onnx
from headwise.core import torch_internals, tracing
from headwise.takeover import routing, sdpa, subclasses
from headwise.takeover.converters import backend, call_search, layers
from headwise.takeover.converters.base import Converter
from headwise.takeover.sdpa import SdpaCall

_SDPA = torch_internals.builtin_sdpa()
_ATEN_SDPA = torch.ops.aten.scaled_dot_product_attention
_ATEN_SDPA_DEFAULT = _ATEN_SDPA.default

_ran: WeakSet[nn.Module] = WeakSet()
_attended: WeakSet[nn.Module] = WeakSet()
_compiled_classes: set[str] = set()  # compiled code marks no module
_dropped_in_reentrant_checkpoint: WeakSet[nn.Module] = WeakSet()


def may_have_attended(model: nn.Module) -> bool:
    return any(x in _attended or _class_name(x) in _compiled_classes for x in model.modules())


def ran_without_attending(model: nn.Module) -> bool:
    return any(x in _ran for x in model.modules()) and not may_have_attended(model)


class _SdpaCallers(Converter):
    name = "sdpa"
    _search = call_search.CallSearch()

    def find(self, model: nn.Module) -> list[nn.Module]:
        """If nothing else attends and no code shows a call: each module with a user's forward."""
        self._search, known = call_search.CallSearch(), set(layers.find(model).values())
        others = [module for module in model.modules() if module not in known]
        found = [x for x in others if self.is_converted(x) or self._calling_methods(x)]
        if found or known or any(map(backend.bypasses_interface, others)):
            return found
        return [x for x in others if call_search.has_users_forward(subclasses.original_class(x))]

    def mixin(self, base: Any, *methods: str) -> dict[str, Any]:
        return {name: _in_scope(getattr(base, name)) for name in methods if hasattr(base, name)}

    def convert(self, target: nn.Module) -> None:
        methods = self._calling_methods(target) or ("forward",)
        if "forward" in vars(target):  # as offloading hooks set it, bound to the old method
            methods = (*methods, "__call__")
        subclasses.add(target, self.name, *methods)

    def revert(self, target: nn.Module) -> None:
        super().revert(target)
        _ran.discard(target)
        _attended.discard(target)
        vars(target).pop("_headwise_attended", None)  # in older pickles

    def _calling_methods(self, module: nn.Module) -> tuple[str, ...]:
        return self._search.calling_methods(module, subclasses.original_class(module))


class _Caller(NamedTuple):
    """The running method's module, and autograd's state when that method began."""

    module: nn.Module
    saved_tensors_hooks: Any = None
    records_gradients: bool = False


class _Scope(TorchFunctionMode):
    def __init__(self, caller: _Caller) -> None:
        self.caller = caller

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _SDPA or func is _ATEN_SDPA or func is _ATEN_SDPA_DEFAULT:
            return _attend(self.caller, SdpaCall(*args, **(kwargs or {})))
        return func(*args, **kwargs) if kwargs else func(*args)


def _in_scope(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def scoped(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if tracing.is_dynamo_tracing():  # in a checkpoint, entering a mode counts as a side effect
            entering = _enter, method, _Caller(self), args, kwargs
            return torch_internals.call_allowing_side_effects(*entering)
        caller = _Caller(self, torch_internals.saved_tensors_hooks(), torch.is_grad_enabled())
        scope = torch_internals.innermost_function_mode()
        if type(scope) is not _Scope:
            result = _enter(method, caller, args, kwargs)
            _ran.add(self)
            return result
        outer, scope.caller = scope.caller, caller  # a second mode would slow every operation
        try:
            return method(self, *args, **kwargs)
        finally:
            scope.caller = outer

    return scoped


def _enter(method: Callable[..., Any], caller: _Caller, args: Any, kwargs: Any) -> Any:
    with _Scope(caller):
        return method(caller.module, *args, **kwargs)


def _attend(caller: _Caller, call: SdpaCall) -> Tensor:
    module, described = caller.module, call.describe()
    hooked = hooks.is_hooked(module)
    reason = routing.why_torch(*call[:3], keys=described[2], versus_sdpa=True, needed=hooked)
    if tracing.is_dynamo_tracing():
        _note_compilation(_class_name(module))
    else:
        _attended.add(module)
        reason = reason or _why_not_replayable(caller, call, hooked)
    theirs = partial(_SDPA, *call[:6], scale=call.scale, enable_gqa=call.enable_gqa)
    if hooked:
        ours = partial(sdpa.run_with_heads, call, hooks.wrap(module, functional.attention))
        return routing.either(ours, theirs, reason, described, module)
    if onnx.is_exporting():
        return theirs()
    return routing.either(partial(sdpa.run, call), theirs, reason, described)


def _why_not_replayable(caller: _Caller, call: SdpaCall, hooked: bool) -> str | None:
    """A checkpoint that begins inside the method reruns its function in backward, outside it.

    That call is torch's, so this one must be, or its saved tensors and dropout would not match.
    """
    reentrant = torch_internals.is_in_function_forward()
    has_new_hooks = torch_internals.saved_tensors_hooks() != caller.saved_tensors_hooks
    if has_new_hooks or (reentrant and caller.records_gradients):
        return "a checkpoint begins inside the module that attends"
    if call.dropout_p and not hooked:
        # A reentrant checkpoint round the module hides one inside it, until backward.
        if reentrant:
            _dropped_in_reentrant_checkpoint.add(caller.module)
        if caller.module in _dropped_in_reentrant_checkpoint:
            return "dropout in a reentrant checkpoint"
    return None


def _class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


@torch_internals.runs_while_compiling
def _note_compilation(class_name: str) -> None:
    _compiled_classes.add(class_name)


CONVERTER = _SdpaCallers()
