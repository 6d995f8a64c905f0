"""Atomic file writes."""

import os
import secrets
import shutil
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: str | bytes, mode: int = 0o666) -> None:
    """Text is written as UTF-8. A failure leaves any earlier file as it was.

    A new file gets `mode`, less the umask. An earlier one keeps its own.
    """
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    target = Path(path)
    if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
        target.write_bytes(data)
        return
    target = target.resolve()  # through a link, not over it
    temporary = target.with_name(f".headwise-{secrets.token_hex(8)}")
    try:
        temporary.touch(mode)
        temporary.write_bytes(data)
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if temporary.exists():
            temporary.unlink()
