"""`headwise check`: test a learner's own function, and name its mistake."""

import runpy
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from headwise.cli import console
from headwise.cli.console import flag, option
from headwise.tutorial.grader import grading, learner
from headwise.tutorial.grader.report import screen_of

_MODULE = "checked_file"  # not __main__, so that the file's own demonstration does not run
_KIND_HELP = f"{grading.KINDS}. By default the signature decides."


def check(
    target: Annotated[
        str, typer.Argument(metavar="FILE.py:FUNCTION", help="The file is run, as by an import.")
    ],
    kind: Annotated[str | None, option("KIND", _KIND_HELP)] = None,
    torch: Annotated[bool, flag("--torch", "Pass torch tensors.")] = False,
    as_json: Annotated[bool, flag("--json", "Print the report as JSON.")] = False,
) -> None:
    """Test your own attention function, and name its mistake.

    The exit status is 0 if the function is right.
    """
    with redirect_stdout(sys.stderr):  # what the file prints is not the result
        report = grading.check(_load(target), kind, library="torch" if torch else None)
    if as_json:
        console.print_json(report.to_dict())
    else:
        out = console.stdout()
        out.print(screen_of(report, out.width).text(), soft_wrap=True)
    if not report.ok:
        raise typer.Exit(1)


def _load(target: str) -> Callable[..., Any]:
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        file, name = target, ""
    path = Path(file)
    if not path.is_file():
        raise ValueError(f"file not found: {file}; expected FILE.py:FUNCTION")
    if path.suffix == ".ipynb":
        raise ValueError("check reads Python files; in a notebook, call headwise.check(function)")
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE.py` does
    try:
        names = runpy.run_path(file, run_name=_MODULE)
    except (Exception, SystemExit) as error:
        fix = "; save it as UTF-8" if "null bytes" in str(error) else ""
        raise ValueError(f"{file} cannot be run: {learner.describe(error)}{fix}") from None
    if not callable(names.get(name)):
        functions = {n: x for n, x in names.items() if callable(x)}
        own = [n for n, x in functions.items() if getattr(x, "__module__", "") == _MODULE]
        problem = f"{file} has no function {name}" if name else f"expected {file}:FUNCTION"
        raise ValueError(f"{problem}; its functions are: {', '.join(own) or 'none'}")
    return names[name]
