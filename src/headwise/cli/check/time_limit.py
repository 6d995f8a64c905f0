"""Ending the command when the learner's code does not return."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from headwise.cli import console
from headwise.cli.check.loader import MODULE_NAME
from headwise.tutorial.grader.submission import place

SECONDS = 20.0  # for one statement of the file, or one call of the code
_INTERVAL = 0.1


@contextmanager
def time_limit() -> Iterator[None]:
    """The process ends, since the code might catch an exception, or be waiting outside Python."""
    done = threading.Event()
    threading.Thread(target=_watch, args=(threading.get_ident(), done), daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _watch(thread: int, done: threading.Event) -> None:
    running, elapsed = None, 0.0
    while not done.wait(_INTERVAL):
        stack = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[thread])]
        own = [frame for frame in stack if frame.f_globals.get("__name__") == MODULE_NAME]
        outermost = own[-1] if own else None
        if outermost is None or outermost is not running:
            running, elapsed = outermost, 0.0
        elif not any("importlib._bootstrap" in frame.f_code.co_filename for frame in stack):
            elapsed += _INTERVAL  # importing a large library is no fault of the file's
        if elapsed >= SECONDS:
            code, line = own[0].f_code, own[0].f_lineno
            where = place(code.co_filename, line, code.co_name).replace("\n", "\n      ")
            console.progress(
                f"headwise: stopped after {SECONDS:g} s in your code, which may loop for ever, "
                f"train, or wait for something {where}"
            )
            os._exit(1)
