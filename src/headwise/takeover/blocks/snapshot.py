"""Tells, in a few microseconds, whether anything that a block was read from has changed."""

import weakref
from operator import getitem, is_
from typing import Any

from torch import nn

from headwise.core import torch_internals
from headwise.takeover.blocks import code

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) | {"_is_hf_initialized"}
_TABLES = *torch_internals.MODULE_CONTENTS, *torch_internals.MODULE_HOOKS
_WITHOUT_SETTINGS = nn.Linear, nn.Identity


class Snapshot:
    """The settings, parts, parameters and hooks of each module, and the functions that it calls.

    Each is an entry of some dict, which must still hold the very same object. No attribute or hook
    may have been added.
    The values of the weights are not here, since the kernels read those in place. Nor are the
    block's own hooks and wrappers, which still run, and would keep the model alive.
    """

    def __init__(
        self, block: nn.Module, classes: list[tuple[type, type]], others: list[tuple[Any, str]]
    ) -> None:
        self._parts = list(block.modules())[1:]
        self._tables: list[dict[Any, Any]] = []
        self._own_names = [name for name, x in vars(block).items() if _is_setting(x)]
        entries = [*others, *[(vars(nn.functional), name) for name in code.FUNCTIONALS]]
        entries += _contents(block)
        for module in self._parts:
            state = vars(module)
            hooks = [state[name] for name in torch_internals.MODULE_HOOKS]
            self._tables += state, *hooks
            names = [*torch_internals.MODULE_HOOKS]
            if type(module) not in _WITHOUT_SETTINGS:
                names += "training", *(state.keys() - _OF_EVERY_MODULE)
            entries += [(state, name) for name in names]
            entries += *_contents(module), *[(table, name) for table in hooks for name in table]
        methods = {(kind, name) for kind, listed in classes for name in code.methods(listed)}
        for kind, name in methods:
            entries += code.globals_used(getattr(kind, name))
        unique = {(id(table), name): (table, name) for table, name in entries}.values()
        self._owners, self._names = zip(*unique, strict=True)
        self._classes, self._methods = zip(*methods, strict=True)
        self._objects = self._current(block)
        self._sizes = [len(vars(block)), *map(len, self._tables)]

    def holds(self, block: nn.Module) -> bool:
        if [len(vars(block)), *map(len, self._tables)] != self._sizes:
            return False
        try:
            return all(map(is_, self._current(block), self._objects))
        except (KeyError, AttributeError):
            return False

    def _current(self, block: nn.Module) -> list[Any]:
        return [
            type(block),
            *map(vars(block).__getitem__, self._own_names),
            *map(type, self._parts),
            *map(getitem, self._owners, self._names),
            *map(getattr, self._classes, self._methods),
        ]


class Refusal:
    """Why a block cannot run whole, until it changes. It holds no module, hook or setting.

    A change that this misses costs only speed.
    """

    def __init__(self, block: nn.Module, reason: str) -> None:
        self.reason, self._parts = reason, list(map(weakref.ref, block.modules()))
        self._identities = self._current()

    def holds(self) -> bool:
        return self._current() == self._identities

    def _current(self) -> list[Any]:
        found: list[Any] = []
        for reference in self._parts:
            if (module := reference()) is None:
                return []
            state = vars(module)
            found += id(type(module).forward), *map(id, state.values())
            for name in _TABLES:
                found += map(id, state[name].values())
            if "config" in state:
                found.append(getattr(state["config"], "_attn_implementation_internal", None))
        return found


def _contents(module: nn.Module) -> list[tuple[Any, str]]:
    tables = [vars(module)[name] for name in torch_internals.MODULE_CONTENTS]
    return [(table, name) for table in tables for name in table]


def _is_setting(x: Any) -> bool:
    is_functional = any(x is getattr(nn.functional, name) for name in code.FUNCTIONALS)
    return is_functional or isinstance(x, int | float | str | None)
