"""`headwise check`: test a learner's own function or module, and name its mistake."""

import re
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
_TARGET_HELP = "A function, a module or a module's class. The file is run, as by an import."
_MASK_HELP = (
    "What the mask must mean: True is visible or hidden; or it is additive, a (batch, n_k) padding "
    "mask, or lengths. By default any will do."
)
_LAYOUT_HELP = "bhnd for (batch, heads, n, d), or bnhd. By default either will do."
_WEIGHTS_HELP = "A layer's matrices are in_out or out_in. By default either will do."


def check(
    target: Annotated[str, typer.Argument(metavar="FILE.py:NAME", help=_TARGET_HELP)],
    kind: Annotated[str | None, option("KIND", _KIND_HELP)] = None,
    torch: Annotated[bool, flag("--torch", "Pass torch tensors.")] = False,
    as_json: Annotated[bool, flag("--json", "Print the report as JSON.")] = False,
    mask: Annotated[str | None, option("MEANING", _MASK_HELP)] = None,
    layout: Annotated[str | None, option("AXES", _LAYOUT_HELP)] = None,
    weights: Annotated[str | None, option("AXES", _WEIGHTS_HELP)] = None,
) -> None:
    """Test your own attention, and name its mistake.

    The exit status is 0 if it is right, and 1 if it is wrong or could not be judged.
    """
    with redirect_stdout(sys.stderr):  # what the file prints is not the result
        code = _load(target)
    library = "torch" if torch else None
    report = grading.check(code, kind, library=library, mask=mask, layout=layout, weights=weights)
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
        raise ValueError(f"file not found: {file}; expected FILE.py:NAME")
    if path.suffix == ".ipynb":
        raise ValueError("check reads Python files; in a notebook, call headwise.check(function)")
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE.py` does
    try:
        names = runpy.run_path(file, run_name=_MODULE)
    except (Exception, SystemExit) as error:
        undecoded = isinstance(error, SyntaxError) and re.search("null bytes|utf-8", str(error))
        fix = "; save it as UTF-8" if undecoded else ""
        raise ValueError(f"{file} cannot be run: {learner.describe(error)}{fix}") from None
    functions = {n: x for n, x in names.items() if callable(x) or hasattr(x, "forward")}
    if name not in functions:
        own = [n for n, x in functions.items() if getattr(x, "__module__", "") == _MODULE]
        problem = f"{file} has no function {name}" if name else f"expected {file}:NAME"
        raise ValueError(f"{problem}; its functions are: {', '.join(own) or 'none'}")
    return names[name]
