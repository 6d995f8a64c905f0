"""Putting an existing model's attention on the fused kernels, and taking it off again."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, TypeVar

from headwise.core import tracing
from headwise.core.errors import needs_extra

with needs_extra("torch"):
    from torch import nn

from headwise.compat import adapters, multihead, scope
from headwise.nn import MultiHeadAttention

__all__ = ["accelerate", "restore"]

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Run `model`'s attention on headwise's kernels. Works in place, and returns the model.

    It takes a transformers model, and any module that holds one, holds `nn.MultiheadAttention`,
    or calls `F.scaled_dot_product_attention`. Parameters and the `state_dict` stay as they are.

    Raises:
        ValueError: Nothing in the model can be converted. It is left unchanged.
    """
    _convert(model)
    if left := _bypassing(model):
        warnings.warn(
            f"headwise left {', '.join(left)} as it was: it computes its attention itself. "
            "The rest of the model is converted",
            stacklevel=2,
        )
    if not _layers(model) and _warn_if_idle not in model._forward_hooks.values():
        model.register_forward_hook(_warn_if_idle)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, also in a copy or an unpickled model. Works in place, and returns it."""
    _check_is_module(model)
    for module in model.modules():
        scope.swap_out(module)
        _remove_warning(module)
    multihead.swap_out(model)
    adapters.swap_out(model)
    if backend := _transformers_backend(model):
        backend.deselect(model)
    return model


@contextmanager
def accelerated(model: Model) -> Iterator[Model]:
    """`accelerate` for the length of a block, after which the model is as it was.

    Where `accelerate` would warn that a pass ran no attention, this raises ValueError.
    """
    with _convert(model) as undo:
        if not _layers(model):
            undo.enter_context(model.register_forward_hook(_raise_if_idle))
        yield model


def attention_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that a converted model passes to `hooks.wrap`, by qualified name.

    Those that call F.scaled_dot_product_attention come last.
    """
    layers = _layers(model)
    callers = _callers(model, layers)
    return layers | {name: module for name, module in model.named_modules() if module in callers}


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that attend for certain."""
    backend = _transformers_backend(model)
    return {
        name: module
        for name, module in model.named_modules()
        if _is_multihead(module)
        or adapters.is_adapter(module)
        or (backend and backend.calls_interface(module))
    }


def _callers(model: nn.Module, layers: dict[str, nn.Module]) -> scope.Found:
    known = set(layers.values())
    others = [module for module in model.modules() if module not in known]
    found = scope.find(others)
    return found if found or layers or _bypassing_parts(model) else scope.guess(others)


def _is_multihead(module: nn.Module) -> bool:
    """Our own layer, or one that `swap_in` has converted or would: it keeps the same object."""
    if isinstance(module, MultiHeadAttention | multihead.MultiheadAttention):
        return True
    return isinstance(module, nn.MultiheadAttention) and not multihead._has_own_forward(module)


def _check_is_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        parts = [x for x in ("model", "unet", "transformer") if hasattr(model, x)]
        fix = f"pass its .{parts[0]}" if parts else "load the model first"
        raise TypeError(f"the model must be a torch module, not a {type(model).__name__}; {fix}")


def _convert(model: nn.Module) -> ExitStack:
    """Convert all that can be, or nothing. Closing the result undoes it."""
    _check_is_module(model)
    with ExitStack() as undo:
        for swap_back in *multihead.swap_in(model), *adapters.swap_in(model):
            undo.callback(swap_back)
        if backend := _transformers_backend(model):
            undo.callback(backend.select(model))
        layers = _layers(model)
        callers = _callers(model, layers)
        if not (layers or callers):
            raise ValueError(_nothing_to_convert(model))
        for swap_back in scope.swap_in(callers):
            undo.callback(swap_back)
        return undo.pop_all()


def _transformers_backend(model: nn.Module) -> ModuleType | None:
    """Only for a model with a transformers config: loading is slow, and refuses an old version."""
    configs = {type(vars(module).get("config")) for module in model.modules()}
    sources = {base.__module__ for config in configs for base in config.__mro__}
    if "transformers.configuration_utils" not in sources:
        return None
    from headwise.compat.transformers import registration

    return registration


def _bypassing_parts(model: nn.Module) -> list[nn.Module]:
    backend = _transformers_backend(model)
    return [module for module in model.modules() if backend and backend.bypasses_interface(module)]


def _bypassing(model: nn.Module) -> list[str]:
    """The classes of the transformers models in `model` that keep their own attention."""
    names = [type(x).__name__ for x in _bypassing_parts(model) if not attention_modules(x)]
    return list(dict.fromkeys(names))


def _nothing_to_convert(model: nn.Module) -> str:
    if (backend := _transformers_backend(model)) and (left := _bypassing(model)):
        return f"{backend.bypass_message(left[0])}, so headwise cannot run it. It is unchanged"
    return (
        f"{type(model).__name__} holds no attention that headwise can convert: no "
        "nn.MultiheadAttention, no call of F.scaled_dot_product_attention, and no module that uses "
        "transformers' attention interface"
    )


def _idle_message(model: nn.Module) -> str:
    return (
        f"{type(model).__name__} ran no attention that headwise can convert: its pass made no call "
        "of F.scaled_dot_product_attention. If it has a setting that does, turn that on"
    )


def _warn_if_idle(model: nn.Module, inputs: Any, output: Any) -> None:
    """A hook for the first pass. Pickles name it."""
    if not tracing.is_intercepting():
        _remove_warning(model)
        if not scope.may_have_attended(model):
            warnings.warn(_idle_message(model), stacklevel=5)


def _raise_if_idle(model: nn.Module, inputs: Any, output: Any) -> None:
    if not (tracing.is_intercepting() or scope.may_have_attended(model)):
        raise ValueError(_idle_message(model))


def _remove_warning(module: nn.Module) -> None:
    for key, hook in list(module._forward_hooks.items()):
        if hook is _warn_if_idle:
            del module._forward_hooks[key]
