"""Adapters for transformers models that compute attention themselves, with a position term.

An adapter is a subclass with the same name and no state of its own. Only a module's class is
swapped, so its parameters, hooks and references to it stay as they are.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from types import ModuleType

from headwise.core.errors import needs_extra

with needs_extra("torch"):
    from torch import nn

__all__: list[str] = []

# Each has ADAPTERS, from transformers' classes to ours, and ATTENTION, the one that attends.
_FILES = {
    f"transformers.models.{name}.modeling_{name}": f"{__name__}.{name}"
    for name in ("mpnet", "deberta", "deberta_v2")
}


def swap_in(model: nn.Module) -> list[Callable[[], None]]:
    """Convert what has an adapter, in place. Returns an undo for each change."""
    undos: list[Callable[[], None]] = []
    left: dict[str, list[str]] = {}
    for name, module, file in _with_adapters(model):
        original = type(module)
        if _attends(module, file) and (reason := _obstacle(module, file)):
            left.setdefault(reason, []).append(name or "the model")
        elif original in file.ADAPTERS:
            module.__class__ = file.ADAPTERS[original]
            undos.append(partial(setattr, module, "__class__", original))
    for reason, names in left.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        warnings.warn(f"headwise leaves {names[0]}{others} unconverted: {reason}", stacklevel=4)
    return undos


def swap_out(model: nn.Module) -> None:
    """Give every adapter its transformers class back, also in a copy of a converted model."""
    for _, module, file in _with_adapters(model):
        for original, adapter in file.ADAPTERS.items():
            if type(module) is adapter:
                module.__class__ = original


def is_adapter(module: nn.Module) -> bool:
    """Whether it passes itself to `hooks.wrap`, now or after `swap_in`."""
    file = _file_of(module)
    return file is not None and _attends(module, file) and not _obstacle(module, file)


def _with_adapters(model: nn.Module) -> Iterator[tuple[str, nn.Module, ModuleType]]:
    for name, module in model.named_modules():
        if file := _file_of(module):
            yield name, module, file


def _file_of(module: nn.Module) -> ModuleType | None:
    for base in type(module).__mro__:
        if base.__module__ in _FILES:
            with needs_extra("models", "transformers"):
                return import_module(_FILES[base.__module__])
    return None


def _attends(module: nn.Module, file: ModuleType) -> bool:
    return isinstance(module, file.ATTENTION.__base__)


def _obstacle(module: nn.Module, file: ModuleType) -> str | None:
    if isinstance(module, file.ATTENTION):
        return None
    if type(module) not in file.ADAPTERS:
        return f"{type(module).__name__} is a subclass, which may attend in another way"
    if "forward" in vars(module):
        return "its forward has been replaced, as device_map does"
    if getattr(module, "talking_head", False):
        return "talking_head mixes the heads' scores, which needs all of them at once"
    return None
