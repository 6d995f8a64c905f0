"""Who needs each change to a module, a config or the process. The last to let go undoes it.

A temporary holder, such as `survey`, is counted. The lasting holder, `accelerate`, is not: a change
without temporary holders is its, so a copy of an accelerated model needs no entry here.
"""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

lock = threading.RLock()


class Change(Protocol):
    def is_converted(self, target: Any) -> bool: ...

    def convert(self, target: Any) -> None: ...

    def revert(self, target: Any) -> None: ...


class Patches:
    """A change to the process. `apply` pushes each step's undo, so it is all or nothing."""

    def __init__(self, apply: Callable[[ExitStack], None]) -> None:
        self._apply = apply
        self._undo: ExitStack | None = None

    def is_converted(self, target: None) -> bool:
        return self._undo is not None

    def convert(self, target: None) -> None:
        self._undo = ExitStack()  # a step that waits for an import pushes its undo later
        try:
            self._apply(self._undo)
        except BaseException:
            self.revert(target)
            raise

    def revert(self, target: None) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()


@dataclass
class _Holders:
    lasting: bool
    temporary: int = 0


_holders: dict[tuple[Change, int], _Holders] = {}


def hold(undo: ExitStack, change: Change, target: Any = None) -> None:
    """Make the change if need be, and hold it until `undo` closes."""
    with lock:
        was_converted = change.is_converted(target)
        if not was_converted:
            change.convert(target)
        _holders.setdefault((change, id(target)), _Holders(was_converted)).temporary += 1
        undo.callback(_release, change, target)


def keep(change: Change, target: Any = None) -> None:
    """Make the change if need be, and hold it until `drop`."""
    with lock, ExitStack() as undo:
        hold(undo, change, target)
        _holders[change, id(target)].lasting = True


def drop(change: Change, target: Any = None) -> None:
    with lock:
        if holders := _holders.get((change, id(target))):
            holders.lasting = False
        elif change.is_converted(target):
            change.revert(target)


def has_temporary_holder(change: Change, target: Any) -> bool:
    return (change, id(target)) in _holders


def is_lasting(change: Change, target: Any) -> bool:
    """Whether a change that has been made will outlast its temporary holders."""
    holders = _holders.get((change, id(target)))
    return holders is None or holders.lasting


def _release(change: Change, target: Any) -> None:
    with lock:
        holders = _holders[change, id(target)]
        holders.temporary -= 1
        if not holders.temporary:
            del _holders[change, id(target)]
            if not holders.lasting:
                change.revert(target)


def hold_across_forks(lock: Any) -> None:
    """So that a child never inherits the lock from a thread that it does not have."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


hold_across_forks(lock)
