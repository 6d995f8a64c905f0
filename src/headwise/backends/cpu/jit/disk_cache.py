"""Compiled kernels, kept on disk.

Numba's own cache misses edits to other files and trusts damaged ones, and either can crash. Here a
file's name is a digest of everything that shaped it, and its content carries a checksum.
"""

import contextlib
import ctypes
import hashlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from headwise.core.arrays import Array, accumulation_bytes, dtype_name

from .. import isa
from ..isa import KernelSpec
from . import linker

# Small, and needed only by some masks and shapes. They come with the others, so that none of those
# ever waits for the compiler.
_COMPANIONS = "combine", "scan"
_PAIRED = "prefill", "decode", "backward"  # these have a bfloat16 form

_ENTRY_TYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)
_CHECKSUM_BYTES = 32
_IMPORT = re.compile(r"^ *from (\.+|headwise\.)([\w.]*) import (\([^)]*|.*)", re.MULTILINE)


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


def folder() -> Path:
    chosen = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(chosen or os.path.expanduser("~/.cache")) / "headwise"


def sources() -> set[Path]:
    """The kernels, the compiler, and all that they import from the package, wherever it lies."""
    jit, found = Path(__file__).parent, set()
    pending = [jit / "compiler.py", *jit.parent.glob("kernels/*.py")]
    while pending:
        if (path := pending.pop()) not in found and path.is_file():
            found.add(path)
            for start, module, names in _IMPORT.findall(path.read_text("utf-8")):
                package = jit.parents[2] if start == "headwise." else path.parents[len(start) - 1]
                base = package.joinpath(*module.split("."))
                pending.append(base.with_suffix(".py"))
                pending += [base / f"{name}.py" for name in re.findall(r"\w+", names)]
    return found


def _object_code(spec: KernelSpec) -> bytes:
    def build() -> bytes:
        _announce_compiling()
        from . import compiler

        return compiler.compile_object(spec, isa.target())

    label = "-".join(filter(None, (spec.name, spec.dtype, spec.bfloat16, spec.isa.name)))
    return cached(label, build)


def cached(label: str, build: Callable[[], bytes]) -> bytes:
    """The object code that is kept under this label, which is built if there is none."""
    path = folder() / f"{label}-{_fingerprint()}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(path, stored[_CHECKSUM_BYTES:]):
            return stored[_CHECKSUM_BYTES:]
    code = build()
    try:
        _write_atomically(path, _checksum(path, code) + code)
    except OSError as error:
        _say(f"cannot cache {label} ({error}); set NUMBA_CACHE_DIR to a writable folder")
    return code


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


@cache
def _fingerprint() -> str:
    versions = metadata.version("numba"), metadata.version("llvmlite")
    digest = hashlib.sha256(repr((versions, isa.target())).encode())
    for source in sorted(sources()):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.replace(path)


@cache
def _announce_compiling() -> None:
    _say("compiling kernels for this CPU. Each takes a few seconds, once, and is cached on disk.")


def _say(message: str) -> None:
    if sys.stderr:
        print(f"headwise: {message}", file=sys.stderr, flush=True)


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
