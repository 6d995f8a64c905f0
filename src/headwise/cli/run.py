"""`headwise run`: Python itself, with `headwise.install()` in it and in each Python it starts."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from headwise.cli.console import flag, progress
from headwise.takeover.installation import workers

# From the first argument that is not ours, all are Python's.
SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}
_STARTUP = Path(__file__).with_name("startup")
_FORWARDED = "SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"


def run(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT",
            help="What you would give to python: a script or -m MODULE, and its arguments.",
            show_default=False,
        ),
    ],
    report: Annotated[bool, flag("--report", "At the end, say what ran where, and why.")] = False,
    flash_attn: Annotated[
        bool, flag("--flash-attn/--no-flash-attn", "Stand in for a missing flash-attn.")
    ] = False,
) -> None:
    """Run a PyTorch program, unedited, with its CPU attention on headwise's kernels."""
    _refuse_isolation(arguments)
    command, environment = [sys.executable, *arguments], dict(os.environ)
    paths = [str(_STARTUP), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if flash_attn:
        environment[workers.FLASH_ATTN] = "1"
    if not report and os.name == "posix" and sys.stdout is sys.__stdout__:
        os.execve(sys.executable, command, environment)
    with tempfile.TemporaryDirectory(prefix="headwise-", ignore_cleanup_errors=True) as folder:
        status = _wait_for(
            command, environment | ({workers.REPORT_FOLDER: folder} if report else {})
        )
        if report:
            progress(f"\n{workers.collect(folder)}")
    if status < 0:  # end by the same signal
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    raise typer.Exit(status)


def _refuse_isolation(arguments: list[str]) -> None:
    options = iter(arguments)
    for option in options:
        if option in ("-W", "-X"):
            next(options, None)
        elif found := re.match(r"-[^-WXcm]*([EIS])", option):
            raise ValueError(f"with -{found[1]}, Python would not load headwise; leave it out")
        elif not re.fullmatch(r"-([^-cm]+|[WX].+)", option):
            return


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    program = subprocess.Popen(command, env=environment, close_fds=False)

    def forward(number: int, frame: Any) -> None:
        from_keyboard = signal.Signals(number).name in ("SIGINT", "SIGQUIT") and _in_foreground()
        if not from_keyboard:  # which has reached the program too
            program.send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    handlers = {number: signal.signal(number, forward) for number in numbers}
    try:
        return program.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    if os.name != "posix":
        return True
    with suppress(OSError), open(os.ctermid(), "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
