"""Putting an existing model's attention on the kernels, and taking it off again."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from headwise.backends import warm_up
from headwise.core import torch_internals, tracing
from headwise.core.errors import needs_extra

with needs_extra("torch"):
    from torch import nn

from headwise.takeover import holds, routing
from headwise.takeover.converters import CONVERTERS, backend, blocks, layers, sdpa_callers
from headwise.takeover.converters.base import Converter
from headwise.takeover.subclasses import _rebuild_converted as _rebuild_converted

__all__ = ["accelerate", "restore"]

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, *, unpad: bool | None = None) -> Model:
    """Run `model` on headwise's kernels. Works in place, and returns the model.

    It takes a transformers model, and any module that holds one, holds `nn.MultiheadAttention`,
    or calls `F.scaled_dot_product_attention`. Parameters and the `state_dict` stay as they are.
    For inference on the CPU, many architectures run whole blocks, not only attention.

    Args:
        unpad: With True, those blocks skip the padded positions, and give zeros there. With False
            they give the model's own values. By default they skip them only where the result drops
            them anyway, as in `SentenceTransformer.encode` or a sequence classifier.

    Raises:
        ValueError: Nothing in the model can be converted. It is left unchanged.
    """
    if not (unpad is None or isinstance(unpad, bool)):
        raise TypeError(f"unpad must be True, False or None, not {unpad!r}")
    with holds.lock, ExitStack() as undo:
        found = _hold(undo, model, [x for x in CONVERTERS if unpad in x.unpad])
        if unpad and not any(converter is blocks.BLOCKS for converter, _ in found):
            raise ValueError(
                f"unpad=True is for models that run whole blocks, and {type(model).__name__} has "
                "none that headwise knows; leave it out"
            )
        for converter, target in found:
            holds.keep(converter, target)
        for converter in CONVERTERS:
            if unpad not in converter.unpad:  # an earlier call may have had another value
                converter.restore(model)
    if left := _unconverted_models(model):
        warnings.warn(
            f"headwise left {', '.join(left)} as it was: it computes its attention itself. "
            "The rest of the model is converted",
            stacklevel=2,
        )
    if not layers.find(model) and _warn_if_idle not in torch_internals.forward_hooks(model):
        model.register_forward_hook(_warn_if_idle)
    if not routing.why_no_compiler():
        warm_up.precompile_inference(model.parameters())
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, also in a copy or an unpickled model. Works in place, and returns it."""
    _check_is_module(model)
    with holds.lock:
        for converter in reversed(CONVERTERS):
            converter.restore(model)
        for module in model.modules():
            torch_internals.remove_forward_hook(module, _warn_if_idle)
    return model


@contextmanager
def accelerated(model: Model) -> Iterator[Model]:
    """Within the block, the model's attention goes through `hooks`. Blocks may overlap.

    Where `accelerate` would warn that a pass ran no attention, this raises ValueError.
    """
    with ExitStack() as undo:
        _hold(undo, model, [converter for converter in CONVERTERS if converter.needed_by_hooks])
        yield model
        if sdpa_callers.ran_without_attending(model) and not layers.find(model):
            raise ValueError(_idle_message(model))


@contextmanager
def switchable(model: nn.Module) -> Iterator[Callable[[bool], None]]:
    """A function that turns the model's acceleration on and off. Afterwards it is as it was."""
    _check_is_module(model)
    configs = backend.with_configs(model)
    targets = [*model.modules(), *{id(config): config for _, config in configs}.values()]
    changes = [(x, target) for x in CONVERTERS for target in targets if x.is_converted(target)]
    defaults = backend.defaults_where_named(model)
    was_on = bool(changes or defaults)
    if not was_on:
        with ExitStack() as undo:
            changes = _hold(undo, model, [x for x in CONVERTERS if None in x.unpad])

    def switch(on: bool) -> None:
        with holds.lock:
            for converter, target in changes if on else reversed(changes):
                (holds.keep if on else holds.drop)(converter, target)
            for config, default in defaults:
                backend.configs.set_own_backend(config, backend.configs.NAME if on else default)

    try:
        yield switch
    finally:
        switch(was_on)


def attention_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that a converted model passes to `hooks.wrap`, by qualified name.

    Those that call F.scaled_dot_product_attention come last.
    """
    with holds.lock:
        callers = set(sdpa_callers.CONVERTER.find(model))
    return layers.find(model) | {name: x for name, x in model.named_modules() if x in callers}


def _hold(undo: ExitStack, model: nn.Module, converters: Any) -> list[tuple[Converter, Any]]:
    """Convert all that can be, until `undo` closes."""
    _check_is_module(model)
    with holds.lock:
        found = [
            (converter, target) for converter in converters for target in converter.find(model)
        ]
        has_callers = any(converter is sdpa_callers.CONVERTER for converter, _ in found)
        if not (has_callers or layers.find(model)):
            raise ValueError(_nothing_to_convert(model))
        for converter, target in found:
            holds.hold(undo, converter, target)
    return found


def _check_is_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        parts = [x for x in ("model", "unet", "transformer") if hasattr(model, x)]
        fix = f"pass its .{parts[0]}" if parts else "load the model first"
        raise TypeError(f"the model must be a torch module, not a {type(model).__name__}; {fix}")


def _unconverted_models(model: nn.Module) -> list[str]:
    """The classes of the transformers models in `model` that keep their own attention."""
    bypassing = filter(backend.bypasses_interface, model.modules())
    return list(dict.fromkeys(type(x).__name__ for x in bypassing if not attention_modules(x)))


def _nothing_to_convert(model: nn.Module) -> str:
    if left := _unconverted_models(model):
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
    """A hook for the first pass."""
    if not tracing.is_intercepting():
        torch_internals.remove_forward_hook(model, _warn_if_idle)
        if not sdpa_callers.may_have_attended(model):
            warnings.warn(_idle_message(model), stacklevel=5)


_warn_if_idle.__module__ = "headwise"  # as pickles name it
