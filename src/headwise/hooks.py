"""The one point where a module's attention can be observed or changed."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

# hook(attention, module, q, k, v, **options) -> (..., heads, n_q, d_v), where
# attention(q, k, v, **options) is what would have run without it.
Hook = Callable[..., Any]


class _Registration(NamedTuple):
    modules: frozenset[int]
    hook: Hook
    thread: int | None


_registered: list[_Registration] = []


def wrap(module: Any, attention: Callable[..., Any]) -> Callable[..., Any]:
    """`attention`, inside the hooks on `module`."""
    for modules, hook, thread in tuple(_registered):
        if id(module) in modules and (thread is None or thread == threading.get_ident()):
            attention = partial(hook, attention, module)
    return attention


def is_hooked(module: Any) -> bool:
    return bool(_registered) and any(id(module) in x.modules for x in tuple(_registered))


@contextmanager
def register(modules: Iterable[Any], hook: Hook, *, all_threads: bool = False) -> Iterator[None]:
    """Hook these modules' attention, on this thread by default. Later hooks wrap earlier ones."""
    thread = None if all_threads else threading.get_ident()
    registration = _Registration(frozenset(map(id, modules)), hook, thread)
    _registered.append(registration)
    try:
        yield
    finally:
        _registered.remove(registration)
