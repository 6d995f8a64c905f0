"""What the commands share. Results go to stdout; progress and errors go to stderr."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import typer
from rich.console import Console

from headwise.core.errors import Unsupported
from headwise.viewer.text import printable

_USER_ERRORS = ValueError, TypeError, OSError, ImportError, MemoryError, Unsupported


def option(metavar: str, meaning: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=meaning, show_default=False, **settings)


def flag(name: str, meaning: str) -> Any:
    return typer.Option(name, help=meaning)


def stdout() -> Console:
    """A console that takes no string for markup. Pass users' text through `printable` first."""
    return _with_a_width(Console(markup=False, emoji=False, highlight=False))


def stderr() -> Console:
    return _with_a_width(Console(stderr=True))


def progress(message: str) -> None:
    try:
        print("\n".join(map(printable, message.splitlines())), file=sys.stderr, flush=True)
    except OSError:  # the result may still have a reader
        _discard(sys.stderr)


def print_json(fields: dict[str, Any]) -> None:
    """Strict JSON, in ASCII. NaN and infinity are refused; see `viewer.text.plain_numbers`."""
    print(json.dumps({"format": 1, **fields}, allow_nan=False), flush=True)


@contextmanager
def short_errors() -> Iterator[None]:
    """Turn a user's error into a short message and exit status 1. Every command runs in this."""
    try:
        yield
    except BrokenPipeError:
        raise  # the reader left, as `head` does; Typer ends quietly
    except _USER_ERRORS as error:
        progress(f"headwise: {_describe(error)}")
        raise typer.Exit(1) from None


@contextmanager
def standard_streams() -> Iterator[None]:
    """Handle a stdout or stderr that is closed or full. The whole process runs in this."""
    if sys.stderr is None:  # print(file=None) would write to stdout
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if sys.stdout is None:  # read-only, so that a lost result is an error
        sys.stdout = os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    try:
        yield
    except OSError as error:  # from --help or --version, which are no commands
        progress(f"headwise: {_describe(error)}")
        sys.exit(1)
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            _discard(sys.stdout)
            sys.exit(1)


def _discard(stream: TextIO) -> None:
    """Otherwise Python writes its buffer again on exit, and reports "Exception ignored"."""
    with open(os.devnull, "w") as null:
        os.dup2(null.fileno(), stream.fileno())


def _with_a_width(console: Console) -> Console:
    if console.width < 1:  # COLUMNS=0 means unknown, but rich would print nothing
        console.width = shutil.get_terminal_size().columns
    return console


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory; use smaller sizes or a shorter input. {error}".strip()
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)
