"""The one point that a converted model's attention passes, where it can be watched or changed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from headwise import functional
from headwise.core.arrays import Array

# handler(proceed, module, q, k, v, **options) -> (..., heads, n_q, d_v), where
# proceed(q, k, v, **options) is what would have run without it.
Handler = Callable[..., Array]

_active: list[tuple[frozenset[int], Handler]] = []


def attend(module: Any, q: Array, k: Array, v: Array, **options: Any) -> Array:
    """`headwise.attention`, on behalf of one of a model's attention modules."""
    return route(module, functional.attention)(q, k, v, **options)


def route(module: Any, run: Callable[..., Array]) -> Callable[..., Array]:
    """`run`, wrapped in the handlers that watch `module`."""
    for watched, handler in _active:
        if id(module) in watched:
            run = partial(handler, run, module)
    return run


@contextmanager
def intercept(modules: Iterable[Any], handler: Handler) -> Iterator[None]:
    """Route these modules' attention through `handler`. Later handlers wrap earlier ones."""
    entry = frozenset(map(id, modules)), handler
    _active.append(entry)
    try:
        yield
    finally:
        _active.remove(entry)
