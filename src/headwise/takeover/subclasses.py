"""Converts an object by giving it a subclass of the same name. Its state and identity stay."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Protocol

from headwise.core import torch_internals
from headwise.takeover import holds

# A converter's name, then the arguments of its `mixin`. Pickles hold these.
Conversion = tuple[Any, ...]


class Extension(holds.Change, Protocol):
    def mixin(self, base: Any, *details: Any) -> type | dict[str, Any]: ...


converters: dict[str, Extension] = {}


def original_class(target: Any) -> Any:
    return vars(_own_class(target)).get("_headwise_original") or _own_class(target)


def conversions(target: Any) -> tuple[Conversion, ...]:
    """In the order in which they were made. A later one wraps the earlier ones."""
    return vars(_own_class(target)).get("_headwise_conversions", ())


def add(target: Any, name: str, *details: Any) -> None:
    set_class(target, subclass(original_class(target), (*conversions(target), (name, *details))))


def remove(target: Any, name: str) -> None:
    others = tuple(conversion for conversion in conversions(target) if conversion[0] != name)
    set_class(target, subclass(original_class(target), others))


@cache
def subclass(original: type, chain: tuple[Conversion, ...]) -> type:
    if not chain:
        return original
    base, (name, *details) = subclass(original, chain[:-1]), chain[-1]
    mixin = converters[name].mixin(base, *details)
    bases, members = ((base,), dict(mixin)) if isinstance(mixin, dict) else ((mixin, base), {})
    for attribute in "__module__", "__qualname__", "__doc__", "__init__":
        members[attribute] = getattr(original, attribute)
    members |= {"_headwise_original": original, "_headwise_conversions": chain}
    return type(original.__name__, bases, members | {"__reduce_ex__": _reduce})


class _EqualsOriginal(type):
    def __eq__(cls, other: object) -> bool:
        return other is cls or other is vars(cls).get("_headwise_original")

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_headwise_original", cls))


def equal_to_original(base: type, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    """A mixin for a class that is looked up in tables, such as AutoModel's and quantisation's."""
    metaclass = type("EqualsOriginal", (_EqualsOriginal, type(base)), {})
    return metaclass("Converted", bases, members)


def set_class(target: Any, kind: type) -> None:
    if _is_parametrized(target):  # the class that torch generates for it has to stay outermost
        members = dict(vars(type(target)))
        if "__deepcopy__" in members:
            members["__deepcopy__"] = _lasting_only(inspect.unwrap(members["__deepcopy__"]))
        kind = type(type(target).__name__, (kind,), members)
    vars(object)["__class__"].__set__(target, kind)  # past any __setattr__
    # In torch 2.9, Dynamo's guards skip a module's class until its __dict__ has changed.
    vars(target)["_headwise_changed"] = None
    del vars(target)["_headwise_changed"]


def _rebuild_converted(original: type, chain: tuple[Conversion, ...]) -> Any:
    """An empty instance, for pickle to fill."""
    return object.__new__(subclass(original, chain))


_rebuild_converted.__module__ = "headwise"  # the one path that these pickles name


def _reduce(target: Any, protocol: int) -> tuple[Any, ...]:
    """A copy or a pickle gets the lasting conversions only."""
    with holds.lock:
        twin = object.__new__(type(target))
        vars(twin).update(torch_internals.with_own_hooks(vars(target)))
        for converter in _temporary(target):
            converter.revert(twin)
    if chain := conversions(twin):
        return _rebuild_converted, (original_class(twin), chain), twin.__getstate__()
    return object.__new__, (type(twin),), twin.__getstate__()


def _lasting_only(deepcopy: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(deepcopy)
    def copied(target: Any, memo: dict[int, Any]) -> Any:
        with holds.lock:
            twin = deepcopy(target, memo)
            for converter in _temporary(target):
                converter.revert(twin)
        return twin

    return copied


def _temporary(target: Any) -> list[Extension]:
    own = [converters[name] for name, *_ in conversions(target)]
    return [converter for converter in own if not holds.is_lasting(converter, target)]


def _own_class(target: Any) -> type:
    return type(target).__bases__[0] if _is_parametrized(target) else type(target)


def _is_parametrized(target: Any) -> bool:
    return type(target).__module__ == "torch.nn.utils.parametrize"
