"""Finds the modules that can call F.scaled_dot_product_attention, by reading their code objects.

No pass is needed, so a model's layers have the same indices whatever has run. From each function
the search follows every name that it uses, on every object that it can reach. That finds a call
in a helper, an alias, a diffusers processor or a registry. It does not enter another module.
"""

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from headwise.core import torch_internals

_NAME = "scaled_dot_product_attention"
_SDPA = torch_internals.builtin_sdpa()
_NOT_FOLLOWED = {"torch", "transformers", "headwise", "numpy", *sys.stdlib_module_names}
_LARGEST_REGISTRY = 64
_EMPTY_CELL = CellType()


def package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def has_users_forward(kind: type) -> bool:
    is_torchs = package(getattr(kind, "forward", None)) in ("torch", "transformers")
    return is_users(kind) and not is_torchs


def is_users(kind: type) -> bool:
    """Whether a module's class may attend in a way that neither we nor the search can tell."""
    return any(package(base) not in _NOT_FOLLOWED for base in kind.__mro__)


class CallSearch:
    """One search through one model. What it learns would go stale once code is redefined."""

    def __init__(self) -> None:
        self._by_class: dict[type, dict[str, tuple[bool, frozenset[str]]]] = {}

    def calling_methods(self, module: nn.Module, kind: type) -> tuple[str, ...]:
        """The methods through which `module`, of class `kind`, can reach the function."""
        if kind not in self._by_class:
            self._by_class[kind] = {name: _read_method(kind, name) for name in _entry_points(kind)}
        own = vars(module) if is_users(kind) else {}
        return tuple(
            method
            for method, (calls, names) in self._by_class[kind].items()
            if calls or _reaches([own[name] for name in names & own.keys()], names)
        )


def _entry_points(kind: type) -> list[str]:
    """A mixin without a forward holds loading and settings, which name attention but run none."""
    bases = [x for x in kind.__mro__ if x is kind or "forward" in vars(x)]
    return sorted(
        {
            name
            for base in bases
            if package(base) not in ("torch", "headwise")
            for name, member in vars(base).items()
            if isinstance(member, FunctionType) and (name == "__call__" or name[:2] != "__")
        }
    )


def _read_method(kind: type, method: str) -> tuple[bool, frozenset[str]]:
    """Whether its code reaches the function, and the names used by it and the methods it calls."""
    names, waiting, members = {method}, [method], []
    while waiting:
        name = waiting.pop()
        for base in kind.__mro__:
            if name in vars(base) and package(base) not in ("torch", "builtins"):
                members.append(member := vars(base)[name])
                used = _names_in(member) - names
                names |= used
                waiting += used
    return _reaches(members, frozenset(names)), frozenset(names)


def _names_in(member: Any) -> set[str]:
    names: set[str] = set()
    function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    while isinstance(function, FunctionType):
        names.update(_names(function.__code__))
        function = getattr(function, "__wrapped__", None)
    return names


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str) and constant == _NAME and "getattr" in code.co_names:
            yield constant


def _reaches(things: Iterable[Any], names: frozenset[str]) -> bool:
    waiting = [(thing, names) for thing in things]
    seen: dict[tuple[int, frozenset[str] | None], Any] = {}  # keeps each alive, and its id its own
    while waiting:
        thing, names = waiting.pop()
        is_function = type(thing) is FunctionType
        if (key := (id(thing), None if is_function else names)) in seen:
            continue
        seen[key] = thing
        if thing is _SDPA:
            return True
        if is_function:
            names = frozenset(_names(thing.__code__))
            if _NAME in names and package(thing) not in ("torch", "headwise"):
                return True
        waiting += [(part, names) for part in _parts(thing, names)]
    return False


def _parts(thing: Any, names: frozenset[str]) -> list[Any]:
    """What code that uses `names` can get from `thing`. No property or __getattr__ is run."""
    kind = type(thing)
    if kind is FunctionType:
        if package(thing) in _NOT_FOLLOWED:
            return [vars(thing).get("__wrapped__")]
        parts = [*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
        parts += [x[name] for x in (thing.__globals__, sys.modules) for name in names if name in x]
        return parts + [x.cell_contents for x in thing.__closure__ or () if x != _EMPTY_CELL]
    if kind in (MethodType, staticmethod, classmethod):
        return [thing.__func__]
    if kind is property:
        return [thing.fget]
    if kind is partial:
        return [thing.func, *thing.args, *thing.keywords.values()]
    if kind in (dict, list, tuple):
        values = thing.values() if kind is dict else thing
        return list(values) if len(values) <= _LARGEST_REGISTRY else []
    if issubclass(kind, ModuleType):
        followed = str(vars(thing).get("__name__")).partition(".")[0] not in _NOT_FOLLOWED
        spaces = [vars(thing)] if followed else []
    elif issubclass(kind, type):
        spaces = [vars(base) for base in thing.__mro__ if package(base) not in _NOT_FOLLOWED]
    elif issubclass(kind, nn.Module) or not is_users(kind):
        return []
    else:
        spaces = [vars(thing)] if kind.__dictoffset__ else []
        spaces += [vars(base) for base in kind.__mro__]
        names = names | {"__call__"}
        names = names.union(*[_names_in(x[name]) for x in spaces for name in names if name in x])
    return [space[name] for space in spaces for name in names if name in space]
