"""What the commands share. Results go to stdout; progress and errors go to stderr."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console

from headwise.viewer.text import printable

_USER_ERRORS = ValueError, TypeError, OSError, ImportError, MemoryError


def option(metavar: str, meaning: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=meaning, show_default=False, **settings)


def flag(name: str, meaning: str) -> Any:
    return typer.Option(name, help=meaning)


def stdout() -> Console:
    """A console that takes no string for markup. Pass users' text through `printable` first."""
    return Console(markup=False, emoji=False, highlight=False)


def progress(message: str) -> None:
    print("\n".join(map(printable, message.splitlines())), file=sys.stderr)


def print_json(fields: dict[str, Any]) -> None:
    """Strict JSON, in ASCII. NaN and infinity are refused; see `viewer.text.plain_numbers`."""
    print(json.dumps({"format": 1, **fields}, allow_nan=False))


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


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory; use smaller sizes or a shorter input. {error}".strip()
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)
