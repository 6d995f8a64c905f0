"""What pickles of accelerated models from the first two releases name."""

from importlib import import_module
from typing import Any, NamedTuple

from headwise.takeover import acceleration, subclasses
from headwise.takeover.converters import backend

_warn_if_idle = acceleration._warn_if_idle


class _Selection(NamedTuple):
    previous: str | None


class Selection(_Selection):
    """The backend that a config had before it named ours."""

    def __new__(cls, previous: str | None) -> Any:
        backend.load()
        return super().__new__(cls, previous)


def sdpa_caller(original: type, methods: tuple[str, ...]) -> Any:
    return acceleration._rebuild_converted(original, (("sdpa", *methods),))


def __getattr__(name: str) -> type:
    """An adapter, as FAMILY/CLASS."""
    family, found, own = name.partition("/")
    if not found:
        raise AttributeError(name)
    original = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), own)
    return subclasses.subclass(original, (("adapter",),))
