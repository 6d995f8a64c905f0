"""What must be settled before a fork, for the child to be able to compile and to use threads."""

import sys
from contextlib import ExitStack

from ..jit import disk_cache
from . import openmp

_held = ExitStack()


def prepare() -> None:
    """Wait for any compiler, whose locks and half-imported modules the child would inherit.

    Handlers run in the reverse of the order in which they were registered. This one so runs before
    those of `logging` and of Python's thread pools, whose locks a compiling thread may need.
    """
    _held.enter_context(disk_cache.lock)
    numba = sys.modules.get("numba.core.compiler_lock")
    if lock := getattr(numba, "global_compiler_lock", None):
        _held.enter_context(lock)
    openmp.release_threads()


def finish() -> None:
    _held.pop_all().close()
