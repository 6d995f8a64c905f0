"""The folder that keeps object code between processes.

Numba's own cache misses edits to other files and trusts damaged ones, and either can crash. Here a
file's name holds a digest of everything that shaped it, and its content carries a checksum.
"""

import hashlib
import logging
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from headwise.core.files import write_atomically

# Of kernels, and apart from them of users' functions. Those used longest ago go first.
MAX_FILES = 400
_CHECKSUM_BYTES = 32
_LOCK_SECONDS = 180.0  # after this long, the process that holds the lock may have been stopped

_logger = logging.getLogger("headwise")


def folder() -> Path:
    chosen = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(chosen or os.path.expanduser("~/.cache")) / "headwise"


def read(name: str) -> bytes | None:
    """The code, unless the file is missing or damaged, or another user could have written it."""
    path = folder() / name
    try:
        if not _is_trusted(folder().stat()):
            return None
        with path.open("rb") as file:
            stored = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(name, code):
        return None
    with suppress(OSError):  # the folder may be read-only
        os.utime(path)
    return code


def write(name: str, code: bytes) -> None:
    try:
        path = _own_folder() / name
        path.unlink(missing_ok=True)  # or the new file would inherit its permissions
        write_atomically(path, _checksum(name, code) + code, mode=0o644)
    except OSError as error:
        _warn_uncached(folder(), error.strerror or str(error))
    else:
        _prune(path.suffix)


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Keep other processes from compiling this file meanwhile, except on Windows."""
    with ExitStack() as held:
        if sys.platform != "win32":
            with suppress(OSError):
                path = _own_folder() / f"{name}.lock"
                _wait_for_lock(held.enter_context(path.open("ab")).fileno())
                held.callback(_remove, path)
        yield


def _wait_for_lock(descriptor: int) -> None:
    """A POSIX record lock, because a forked child does not inherit it."""
    import fcntl

    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError, PermissionError):
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.05)


def _own_folder() -> Path:
    folder().mkdir(0o755, parents=True, exist_ok=True)
    if not _is_trusted(folder().stat()):
        raise PermissionError("another user can write to it")
    return folder()


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user or root can have written it.

    A group may write to the folder, as is usual under a umask of 002: its members' files are
    refused one by one. Root's group may write to a file too, as in images built for OpenShift.
    """
    if sys.platform == "win32":  # whose access lists are not in `status`
        return True
    allows_group = stat.S_ISDIR(status.st_mode) or status.st_gid == 0
    forbidden = stat.S_IWOTH if allows_group else stat.S_IWOTH | stat.S_IWGRP
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & forbidden


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _prune(suffix: str) -> None:
    with suppress(OSError):  # another process may be pruning too
        for path in sorted(folder().glob(f"*{suffix}"), key=os.path.getmtime)[:-MAX_FILES]:
            _remove(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


@cache
def _warn_uncached(where: Path, reason: str) -> None:
    _logger.warning(
        "headwise: cannot cache kernels in %s (%s), so each process compiles them. "
        "Set NUMBA_CACHE_DIR to a folder of your own.",
        where,
        reason,
    )
