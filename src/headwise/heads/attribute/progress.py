"""Progress through a run of many passes, on stderr, once the run has proved to be long."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

LONG_SECONDS = 2.0
_SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def passes(title: str, total: int, always: bool = False) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each pass."""
    console = Console(stderr=True, force_jupyter=False)  # in a notebook, rich needs ipywidgets
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(title, total=total)
    due, shown = time.monotonic() + LONG_SECONDS, False

    def advance() -> None:
        nonlocal due, shown
        bar.advance(task)
        if time.monotonic() < due or bar.finished:
            return
        due, shown = time.monotonic() + _SECONDS_BETWEEN_LINES, True
        with suppress(OSError):  # the result matters more than its progress
            bar.start()
            if not console.is_interactive:  # a log or a notebook cannot redraw a line
                console.print(bar.get_renderable())

    try:
        if always:
            bar.start()
        yield advance
    finally:
        if shown or always:
            with suppress(OSError):
                bar.stop()
