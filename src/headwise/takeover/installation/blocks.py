"""Under `install`, the listed blocks' classes get another `forward`, once they are imported."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from headwise.core import torch_internals, versions
from headwise.takeover import patching
from headwise.takeover.blocks import forward
from headwise.takeover.blocks.families import FAMILIES
from headwise.takeover.converters.blocks import BLOCKS


def divert(undo: ExitStack) -> None:
    classes: dict[str, set[str]] = {}
    for file, name in (block for family in FAMILIES for block in family.blocks()):
        classes.setdefault(file, set()).add(name)
    for file, names in classes.items():
        patching.when_imported(undo, file, partial(_divert_classes, undo, names))


def _divert_classes(undo: ExitStack, names: set[str], file: ModuleType) -> None:
    if file.__name__.startswith("transformers."):
        try:
            versions.check("transformers", "models")
        except ImportError:  # its attention is still taken over, as SDPA
            return
    for name in names & vars(file).keys():
        # Inside its wrappers, one of which checkpoints only if it is the class's own `forward`.
        innermost = SimpleNamespace(forward=inspect.unwrap(vars(file)[name].forward))
        patching.divert(undo, innermost, "forward", _run)


def _run(own: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    # In an accelerated model, the block's own forward has already been chosen.
    if torch_internals.is_intercepting() or BLOCKS.is_converted(module):
        return own(module, *args, **kwargs)
    return forward.run(own, module, *args, **kwargs)
