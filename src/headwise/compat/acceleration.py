"""Putting an existing model's attention on the fused kernels."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import TypeVar

from headwise.compat import multihead
from headwise.core.errors import needs_extra
from headwise.nn import MultiHeadAttention

with needs_extra("torch"):
    from torch import nn

__all__ = ["accelerate"]

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Run `model`'s attention on headwise's kernels. Works in place, and returns the model.

    It takes a transformers model, a module that wraps one, or any module that holds
    `nn.MultiheadAttention`. Parameters and the `state_dict` stay as they are.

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
    return model


@contextmanager
def accelerated(model: Model) -> Iterator[Model]:
    """`accelerate` for the length of a block, after which the model is as it was."""
    with _convert(model):
        yield model


def attention_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that a converted model passes to `hooks.wrap`, by qualified name."""
    backend = _transformers_backend(model)
    return {
        name: module
        for name, module in model.named_modules()
        if _is_multihead(module) or (backend and backend.calls_interface(module))
    }


def _is_multihead(module: nn.Module) -> bool:
    """Our own layer, or one that `swap_in` has converted or would: it keeps the same object."""
    if isinstance(module, MultiHeadAttention | multihead.MultiheadAttention):
        return True
    return isinstance(module, nn.MultiheadAttention) and not multihead._has_own_forward(module)


def _convert(model: nn.Module) -> ExitStack:
    """Convert all that can be, or nothing. Closing the result undoes it."""
    if not isinstance(model, nn.Module):
        fix = "pass its .model" if hasattr(model, "model") else "load the model first"
        raise TypeError(f"the model must be a torch module, not a {type(model).__name__}; {fix}")
    with ExitStack() as undo:
        for swap_back in multihead.swap_in(model):
            undo.callback(swap_back)
        if backend := _transformers_backend(model):
            undo.callback(backend.select(model))
        if not attention_modules(model):
            raise ValueError(_nothing_to_convert(model))
        return undo.pop_all()


def _transformers_backend(model: nn.Module) -> ModuleType | None:
    """Only for a model with a transformers config: loading is slow, and refuses an old version."""
    configs = {type(vars(module).get("config")) for module in model.modules()}
    sources = {base.__module__ for config in configs for base in config.__mro__}
    if "transformers.configuration_utils" not in sources:
        return None
    from headwise.compat.transformers import registration

    return registration


def _bypassing(model: nn.Module) -> list[str]:
    """The classes of the transformers models in `model` that keep their own attention."""
    backend = _transformers_backend(model)
    names = [
        type(module).__name__
        for module in model.modules()
        if backend and backend.bypasses_interface(module) and not attention_modules(module)
    ]
    return list(dict.fromkeys(names))


def _nothing_to_convert(model: nn.Module) -> str:
    if (backend := _transformers_backend(model)) and (left := _bypassing(model)):
        return f"{backend.bypass_message(left[0])}. The model is unchanged"
    return (
        f"{type(model).__name__} holds no attention that headwise can convert: neither "
        "nn.MultiheadAttention nor a module that uses transformers' attention interface. "
        "In code of your own, call headwise.compat.scaled_dot_product_attention"
    )
