"""Tells, in a few microseconds, whether anything that a block was read from has changed."""

from operator import getitem, is_
from typing import Any

from torch import nn

from headwise.core import torch_internals
from headwise.takeover.blocks import code

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) | {"_is_hf_initialized"}
_WITHOUT_SETTINGS = nn.Linear, nn.Identity


class Snapshot:
    """The settings, parts, parameters and hooks of each module, and the functions that it calls.

    Each is an entry of some dict, which must still hold the very same object. No attribute or hook
    may have been added.
    The values of the weights are not here, since the kernels read those in place.
    """

    def __init__(
        self, block: nn.Module, classes: list[tuple[type, type]], others: list[tuple[Any, str]]
    ) -> None:
        self._parts = list(block.modules())[1:]
        self._tables: list[dict[Any, Any]] = []
        entries = list(others)
        for module in block, *self._parts:
            state = vars(module)
            contents = [state[name] for name in torch_internals.MODULE_CONTENTS]
            hooks = [state[name] for name in torch_internals.MODULE_HOOKS]
            self._tables += state, *hooks
            names = [*torch_internals.MODULE_HOOKS]
            if type(module) not in _WITHOUT_SETTINGS:
                names += "training", *(state.keys() - _OF_EVERY_MODULE)
            entries += [(state, name) for name in names]
            entries += [(table, name) for table in (*contents, *hooks) for name in table]
        methods = {(kind, name) for kind, listed in classes for name in code.methods(listed)}
        for kind, name in methods:
            entries += code.globals_used(getattr(kind, name))
        unique = {(id(table), name): (table, name) for table, name in entries}.values()
        self._owners, self._names = zip(*unique, strict=True)
        self._classes, self._methods = zip(*methods, strict=True)
        self._objects, self._sizes = self._current(block), list(map(len, self._tables))

    def holds(self, block: nn.Module) -> bool:
        if list(map(len, self._tables)) != self._sizes:
            return False
        try:
            return all(map(is_, self._current(block), self._objects))
        except (KeyError, AttributeError):
            return False

    def _current(self, block: nn.Module) -> list[Any]:
        return [
            type(block),
            *map(type, self._parts),
            *map(getitem, self._owners, self._names),
            *map(getattr, self._classes, self._methods),
        ]
