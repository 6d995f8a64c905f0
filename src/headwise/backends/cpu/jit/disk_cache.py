"""Compiled kernels, kept on disk.

Numba's own cache misses edits to other files and trusts damaged ones, and either can crash. Here a
file's name is a digest of everything that shaped it, and its content carries a checksum.
"""

import contextlib
import ctypes
import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from headwise.backends.cpu import isa
from headwise.backends.cpu.jit import linker
from headwise.core.problem import MAX_LEADING_AXES

# Small, and needed only by some masks and shapes. They come with the others, so that none of those
# ever waits for the compiler.
_COMPANIONS = "combine", "scan"

_ENTRY_TYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)
_CHECKSUM_BYTES = 32


class Kernel(NamedTuple):
    address: int
    run: Callable[..., None]  # releases the GIL


_loaded: dict[tuple[str, bool, isa.Isa], Kernel] = {}
_lock = threading.Lock()


def kernel(name: str, double: bool) -> Kernel:
    key = name, double, isa.current()
    if key not in _loaded:
        for companion in () if name in _COMPANIONS else _COMPANIONS:
            kernel(companion, double)
        with _lock:
            if key not in _loaded:
                address = linker.link(_object_code(*key), isa.target())
                _loaded[key] = Kernel(address, _ENTRY_TYPE(address))
    return _loaded[key]


def folder() -> Path:
    chosen = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(chosen or os.path.expanduser("~/.cache")) / "headwise"


def _object_code(name: str, double: bool, width: isa.Isa) -> bytes:
    label = f"{name}-float{64 if double else 32}-{width.name}"
    path = folder() / f"{label}-{_fingerprint()}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(path, stored[_CHECKSUM_BYTES:]):
            return stored[_CHECKSUM_BYTES:]
    _announce_compiling()
    from headwise.backends.cpu.jit import compiler

    code = compiler.compile_object(name, double, width, isa.target())
    try:
        _write_whole(path, _checksum(path, code) + code)
    except OSError as error:
        _say(f"cannot keep {label} ({error}); set NUMBA_CACHE_DIR to a writable folder")
    return code


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


@cache
def _fingerprint() -> str:
    import llvmlite

    here = Path(__file__).parent.parent
    shaping = ("isa.py",)
    digest = hashlib.sha256(repr((llvmlite.__version__, isa.target(), MAX_LEADING_AXES)).encode())
    for source in *sorted(here.glob("kernels/*.py")), *(here / name for name in shaping):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.replace(path)


@cache
def _announce_compiling() -> None:
    _say("compiling kernels for this CPU. Each takes some seconds, once, and is kept on disk.")


def _say(message: str) -> None:
    if sys.stderr:
        print(f"headwise: {message}", file=sys.stderr, flush=True)


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
