"""A digest of what shapes one kernel, taken without importing Numba.

A kernel is shaped by its own file and the compiler's, and by the files in kernels/ and jit/ that
those import. Of any other module, only the names that they import count, and those by value. So a
reworded error, an edit to another kernel or a field in another kernel's struct recompiles nothing.
"""

import ctypes
import hashlib
import inspect
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module, metadata
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from .. import isa

_ROOT = Path(__file__).parents[4]
_COMPILER = "headwise.backends.cpu.jit.compiler"
_KERNELS = "headwise.backends.cpu.kernels"
_READ_AS_TEXT = _KERNELS, "headwise.backends.cpu.jit"  # importing these would load Numba
_IMPORT = re.compile(r"^ *from (\.[\w.]*|headwise[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


def digest(kernel: str | None) -> str:
    """For the kernel of this name, or with None for the compiler alone."""
    parts = [repr((_versions(), isa.target()))]
    for module in modules(kernel):
        parts.append(_source(module))
        parts += _imported_values(module)
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def modules(kernel: str | None) -> list[str]:
    """Those whose whole text is in the digest."""
    found: set[str] = set()
    pending = [_COMPILER, f"{_KERNELS}.{kernel}"] if kernel else [_COMPILER]
    while pending:
        module = pending.pop()
        if module not in found and module.startswith(_READ_AS_TEXT) and _source(module):
            found.add(module)
            for origin, names in _imports(module):
                pending += [origin, *(f"{origin}.{name}" for name in names)]
    return sorted(found)


def is_outdated(kernel: str | None) -> bool:
    """Whether a file has changed since its digest was taken, as in an upgrade."""
    return any(_source(module) != _source.__wrapped__(module) for module in modules(kernel))


@cache
def _versions() -> tuple[str, str]:
    return metadata.version("numba"), metadata.version("llvmlite")


@cache
def _source(module: str) -> str:
    """Empty for a package, and for a name that is not a module."""
    path = _ROOT.joinpath(*module.split(".")).with_suffix(".py")
    return path.read_text("utf-8") if path.is_file() else ""


@cache
def _imports(module: str) -> list[tuple[str, list[str]]]:
    package = module.rpartition(".")[0]
    return [
        (resolve_name(origin, package), re.findall(r"\w+", names))
        for origin, names in _IMPORT.findall(_source(module))
    ]


def _imported_values(module: str) -> Iterator[str]:
    for origin, names in _imports(module):
        if not origin.startswith(_READ_AS_TEXT):
            members = vars(import_module(origin))
            for name in names:
                if name in members:
                    yield _describe(members[name])
                else:
                    yield _source(f"{origin}.{name}")


def _describe(value: Any) -> str:
    if callable(value):
        return _describe_definition(inspect.unwrap(value))
    return _source(value.__name__) if inspect.ismodule(value) else repr(value)


@cache
def _describe_definition(value: Any) -> str:
    if inspect.isfunction(value) and value.__module__.startswith("headwise"):
        used = [name for name in value.__code__.co_names if name != value.__name__]
        known = [value.__globals__[name] for name in used if name in value.__globals__]
        return repr((inspect.getsource(value), [_describe(other) for other in known]))
    if inspect.isclass(value) and issubclass(value, ctypes.Structure):
        fields = [field for cls in value.__mro__ for field in vars(cls).get("_fields_", ())]
        return repr([(name, _describe(kind)) for name, kind in fields])
    if inspect.isclass(value) and issubclass(value, ctypes.Array):
        return repr((_describe(value._type_), value._length_))
    return getattr(value, "__name__", "") + _source(value.__module__)
