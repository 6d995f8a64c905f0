"""Compiled kernels: those that this process has loaded, else those on disk, else new ones."""

import ctypes
import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache, partial
from importlib import import_module
from typing import NamedTuple

from headwise.backends.verification import WrongKernel
from headwise.core.arrays import Array, dtype_name
from headwise.core.errors import Unsupported

from .. import isa
from ..isa import KernelSpec
from . import cache_folder, fingerprint, linker

_FORWARD = "prefill", "decode"
# Small, and needed only by some masks and shapes. They come with a forward kernel, so that none of
# those ever waits for the compiler.
_COMPANIONS = "combine", "driver", "scan"
_WITH_BFLOAT16 = "prefill", "decode", "backward"
_CHECKS = "headwise.backends.cpu.checks"  # imported by name: it makes calls, which come back here

_ENTRY_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Kernel(NamedTuple):
    address: int
    run: Callable[..., None]  # releases the GIL


lock = threading.RLock()  # held to compile or link anything. A fork waits for it
_loaded: dict[KernelSpec, Kernel] = {}
_being_checked: dict[KernelSpec, Kernel] = {}  # only the thread that holds the lock sees these
_refused: dict[KernelSpec, Unsupported] = {}


def load(name: str, q: Array) -> Kernel:
    """The kernel in `kernels/<name>.py`, for inputs like `q` on this machine."""
    return load_for(name, dtype_name(q))


def load_for(name: str, dtype: str) -> Kernel:
    """Raises `Unsupported` if the kernel cannot be compiled, or gives wrong results."""
    spec = _spec(name, dtype)
    if kernel := _loaded.get(spec):
        return kernel
    with lock:
        if kernel := _loaded.get(spec) or _being_checked.get(spec):
            return kernel
        if error := _refused.get(spec):
            raise type(error)(*error.args)
        label = "-".join(filter(None, (spec.name, spec.dtype, spec.bfloat16, spec.isa.name)))
        try:
            _loaded[spec] = _link(cached(label, partial(_build, spec), name))
        except Unsupported as error:
            _refused[spec] = type(error)(*error.args)  # without the frames, which hold arrays
            raise
        for companion in _COMPANIONS if name in _FORWARD else ():
            with suppress(Unsupported):  # raised again for a call that needs it
                load_for(companion, dtype)
    return _loaded[spec]


def is_loaded(name: str, dtype: str) -> bool:
    spec = _spec(name, dtype)
    return spec.dtype == dtype and spec in _loaded


def cached(label: str, build: Callable[[], bytes], kernel: str | None = None) -> bytes:
    """The object code under this label, of that kernel or of a user's function, built if absent."""
    name = f"{label}-{fingerprint.digest(kernel)}.{'kernel' if kernel else 'function'}"
    if code := cache_folder.read(name):
        return code
    # A kernel's check may need another. To wait for that one while holding a lock could deadlock.
    with nullcontext() if _being_checked else cache_folder.locked(name):
        if code := cache_folder.read(name):  # from the process that held the lock
            return code
        code = build()
        if not fingerprint.is_outdated(kernel):
            cache_folder.write(name, code)
    return code


def _spec(name: str, dtype: str) -> KernelSpec:
    if dtype == "bfloat16" and name in _WITH_BFLOAT16 and isa.bfloat16_mode() != "off":
        return KernelSpec(name, dtype, isa.current(), isa.bfloat16_mode())
    return KernelSpec(name, "float64" if dtype == "float64" else "float32", isa.current())


def _link(code: bytes) -> Kernel:
    address = linker.link(code, isa.target())
    return Kernel(address, _ENTRY_TYPE(address))


def _build(spec: KernelSpec) -> bytes:
    _announce_compiling()
    try:
        from . import compiler
    except ImportError as error:
        raise Unsupported(f"cannot compile the {spec.name} kernel: {error}") from error
    code = compiler.compile_object(spec, isa.target())
    _check(spec, code)
    return code


def _check(spec: KernelSpec, code: bytes) -> None:
    checks = import_module(_CHECKS)
    if spec.name not in checks.CASES:  # a test requires one of every kernel in kernels/
        return
    _being_checked[spec] = _link(code)
    try:
        finding = checks.run(spec.name, spec.dtype)
    finally:
        del _being_checked[spec]
    if not finding.ok:
        raise WrongKernel(
            f"{spec.dtype} {spec.name} kernel for {spec.isa.name}",
            f"its {finding.what} has a relative error of {finding.error:.1e}",
        )


@cache
def _announce_compiling() -> None:
    # A warning, since that is the lowest level that a program shows before it sets up logging.
    logging.getLogger("headwise").warning(
        "headwise: compiling kernels for this CPU. Each takes a few seconds, once, and is cached "
        "on disk."
    )
