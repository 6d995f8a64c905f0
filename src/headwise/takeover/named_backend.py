"""`attn_implementation="headwise"`: a model that names our backend is converted as it is built."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from headwise.takeover import holds, patching, subclasses
from headwise.takeover.converters import backend
from headwise.takeover.transformers import configs


def enable() -> None:
    """For the rest of the process."""
    backend.load()
    holds.keep(_PATCHES)


def select_in_place_of_flash(model: Any) -> str:
    enable()
    _select(model, "flash")
    return model.get_correct_attn_implementation(configs.NAME)


def _select(model: Any, *details: str) -> None:
    with holds.lock:
        if not backend.CONVERTER.is_converted(model.config):
            configs.set_own_backend(model.config, configs.NAME)
            subclasses.add(model.config, configs.CONVERTER, *details)
        for module in backend.FALCON.find(model):
            holds.keep(backend.FALCON, module)


def _patch(undo: ExitStack) -> None:
    from transformers import PreTrainedModel

    patching.wrap(undo, PreTrainedModel, "get_correct_attn_implementation", _check_name)
    patching.wrap(undo, PreTrainedModel, "post_init", _finish)


def _check_name(check: Callable[..., str], model: nn.Module, *args: Any, **kwargs: Any) -> str:
    """transformers accepts a registered name for any model, even one that will never call it."""
    name = check(model, *args, **kwargs)
    if name == configs.NAME:
        if backend.bypasses_interface(model):
            raise ValueError(
                f"{backend.bypass_message(type(model).__name__)}. Load it without "
                "attn_implementation and call headwise.accelerate, which has adapters for MPNet "
                "and DeBERTa, and converts the other parts of a larger model"
            )
        _select(model)
    return name


def _finish(post_init: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """Only now does the model have its modules."""
    post_init(model, *args, **kwargs)
    if configs.own_backend(model.config) == configs.NAME:
        _select(model)


_PATCHES = holds.Patches(_patch)
