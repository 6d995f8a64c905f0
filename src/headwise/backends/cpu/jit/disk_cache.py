"""Compiled kernels: those that this process has loaded, else those on disk, else new ones."""

import ctypes
import logging
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from headwise.core.arrays import Array, accumulation_bytes, dtype_name

from .. import isa
from ..isa import KernelSpec
from . import cache_folder, fingerprint, linker

# Small, and needed only by some masks and shapes. They come with the others, so that none of those
# ever waits for the compiler.
_COMPANIONS = "combine", "scan"
_PAIRED = "prefill", "decode", "backward"  # these have a bfloat16 form

_ENTRY_TYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)


class Kernel(NamedTuple):
    address: int
    run: Callable[..., None]  # releases the GIL


_loaded: dict[KernelSpec, Kernel] = {}
_lock = threading.Lock()


def load(name: str, q: Array) -> Kernel:
    """The kernel in `kernels/<name>.py`, for inputs like `q` on this machine."""
    spec = KernelSpec(name, "float64" if accumulation_bytes(q) == 8 else "float32", isa.current())
    if name in _PAIRED and dtype_name(q) == "bfloat16" and isa.bfloat16_mode() != "off":
        spec = spec._replace(dtype="bfloat16", bfloat16=isa.bfloat16_mode())
    if spec not in _loaded:
        for companion in () if name in _COMPANIONS else _COMPANIONS:
            load(companion, q)
        with _lock:
            if spec not in _loaded:
                address = linker.link(_object_code(spec), isa.target())
                _loaded[spec] = Kernel(address, _ENTRY_TYPE(address))
    return _loaded[spec]


def _object_code(spec: KernelSpec) -> bytes:
    def build() -> bytes:
        _announce_compiling()
        from . import compiler

        return compiler.compile_object(spec, isa.target())

    label = "-".join(filter(None, (spec.name, spec.dtype, spec.bfloat16, spec.isa.name)))
    return cached(label, build, spec.name)


def cached(label: str, build: Callable[[], bytes], kernel: str | None = None) -> bytes:
    """The object code under this label, of that kernel or of a user's function, built if absent."""
    name = f"{label}-{fingerprint.digest(kernel)}.{'kernel' if kernel else 'function'}"
    if code := cache_folder.read(name):
        return code
    with cache_folder.locked(name):
        if code := cache_folder.read(name):  # from the process that held the lock
            return code
        code = build()
        if not fingerprint.is_outdated(kernel):
            cache_folder.write(name, code)
    return code


@cache
def _announce_compiling() -> None:
    # A warning, since that is the lowest level that a program shows before it sets up logging.
    logging.getLogger("headwise").warning(
        "headwise: compiling kernels for this CPU. Each takes a few seconds, once, and is cached "
        "on disk."
    )


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
