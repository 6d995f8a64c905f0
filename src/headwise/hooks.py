"""The one point where a module's attention can be observed or changed."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

# hook(attention, module, q, k, v, **options) -> (..., heads, n_q, d_v), where
# attention(q, k, v, **options) is what would have run without it.
Hook = Callable[..., Any]


class Stage(IntEnum):
    """What a hook does, from the innermost to the outermost. So a watcher sees every change."""

    CHANGES_OUTPUT = 0
    WATCHES = 1
    CHANGES_INPUTS = 2


class _Registration(NamedTuple):
    hook: Hook
    stage: Stage
    thread: int | None


# By the id of a module, innermost first. Readers take no lock, so an entry is replaced whole.
_registered: dict[int, tuple[_Registration, ...]] = {}
_lock = threading.Lock()


def wrap(module: Any, attention: Callable[..., Any]) -> Callable[..., Any]:
    """`attention`, inside the hooks on `module`."""
    for hook, _, thread in _registered.get(id(module), ()) if _registered else ():
        if thread is None or thread == threading.get_ident():
            attention = partial(hook, attention, module)
    return attention


def is_hooked(module: Any) -> bool:
    return bool(_registered) and id(module) in _registered


def changed_scores(options: dict[str, Any], own: dict[str, Any]) -> bool:
    """For an `attention` that computes from the model's own masks, and not from its options."""
    return any(options.get(name) is not own.get(name) for name in ("mask", "score_mod"))


@contextmanager
def register(
    modules: Iterable[Any], hook: Hook, stage: Stage = Stage.WATCHES, *, all_threads: bool = False
) -> Iterator[None]:
    """Hook these modules' attention, on this thread by default. Earlier changes apply first."""
    new = _Registration(hook, stage, None if all_threads else threading.get_ident())
    hooked = {id(module): module for module in modules}  # kept, so that no id is used again
    with _lock:
        for key in hooked:
            earlier = _registered.get(key, ())
            joined = (new, *earlier) if stage == Stage.CHANGES_INPUTS else (*earlier, new)
            _registered[key] = tuple(sorted(joined, key=lambda entry: entry.stage))
    try:
        yield
    finally:
        with _lock:
            for key in hooked:
                if rest := tuple(entry for entry in _registered[key] if entry is not new):
                    _registered[key] = rest
                else:
                    del _registered[key]
