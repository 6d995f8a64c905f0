"""Gives MPNet's and DeBERTa's attention modules and encoders their adapters."""

import warnings
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from headwise.core.errors import needs_extra
from headwise.takeover import subclasses
from headwise.takeover.converters.base import Converter

# Each has ADAPTERS, from transformers' classes to ours, and ATTENTION, the one that attends.
_FILES = {
    f"transformers.models.{name}.modeling_{name}": f"headwise.takeover.adapters.{name}"
    for name in ("mpnet", "deberta", "deberta_v2")
}


def attends(module: nn.Module) -> bool:
    """Whether it passes itself to `hooks.wrap`, once converted."""
    file = _file_of(type(module))
    return file is not None and _is_attention(module, file) and not _why_left(module, file)


class _Adapters(Converter):
    name = "adapter"

    def find(self, model: nn.Module) -> Iterator[nn.Module]:
        left: dict[str, list[str]] = {}
        for name, module in model.named_modules():
            if (file := _file_of(type(module))) is None:
                continue
            if _is_attention(module, file) and (reason := _why_left(module, file)):
                left.setdefault(reason, []).append(name or "the model")
            elif subclasses.original_class(module) in file.ADAPTERS:
                yield module
        for reason, names in left.items():
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            warnings.warn(f"headwise leaves {names[0]}{others} unconverted: {reason}", stacklevel=4)

    def mixin(self, base: Any, *details: Any) -> type:
        file: Any = _file_of(base)
        return next(ours for theirs, ours in file.ADAPTERS.items() if issubclass(base, theirs))


def _file_of(kind: type) -> ModuleType | None:
    for base in kind.__mro__:
        if base.__module__ in _FILES:
            with needs_extra("models", "transformers"):
                return import_module(_FILES[base.__module__])
    return None


def _is_attention(module: nn.Module, file: ModuleType) -> bool:
    return isinstance(module, file.ATTENTION.__base__)


def _why_left(module: nn.Module, file: ModuleType) -> str | None:
    if isinstance(module, file.ATTENTION):
        return None
    if subclasses.original_class(module) not in file.ADAPTERS:
        return f"{type(module).__name__} is a subclass, which may attend in another way"
    if "forward" in vars(module):
        return "its forward has been replaced, as device_map does"
    if getattr(module, "talking_head", False):
        return "talking_head mixes the heads' scores, which needs all of them at once"
    return None


CONVERTER = _Adapters()
