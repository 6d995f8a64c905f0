"""The command's arguments, and what it prints."""

from pathlib import Path
from typing import Annotated, Any

import typer

from headwise.cli import console
from headwise.cli.check.loader import Loader
from headwise.cli.check.time_limit import time_limit
from headwise.cli.console import flag, option
from headwise.tutorial.grader import grading
from headwise.tutorial.grader.functions import KINDS
from headwise.tutorial.grader.report import Report, screen_of
from headwise.tutorial.grader.submission import contained, describe

_KIND_HELP = f"{KINDS}. By default the signature decides."
_TARGET_HELP = (
    "A function, a module or a module's class, in a .py file or a notebook. Only the imports, "
    "definitions and assignments that it needs are run."
)
_MASK_HELP = (
    "What the mask must mean: True is visible or hidden; or it is additive, a (batch, n_k) padding "
    "mask, or lengths. By default any will do."
)
_LAYOUT_HELP = "bhnd for (batch, heads, n, d), or bnhd. By default either will do."
_WEIGHTS_HELP = "A layer's matrices are in_out or out_in. By default either will do."


def check(
    target: Annotated[str, typer.Argument(metavar="FILE:NAME", help=_TARGET_HELP)],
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
    library = "torch" if torch else None
    with time_limit():
        report = _report_on(
            target, kind=kind, library=library, mask=mask, layout=layout, weights=weights
        )
    if as_json:
        console.print_json(report.to_dict())
    else:
        out = console.stdout()
        out.print(screen_of(report, out.width).text(), soft_wrap=True)
    if not report.ok:
        raise typer.Exit(1)


def _report_on(target: str, **options: Any) -> Report:
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        file, name = target, ""
    if not Path(file).is_file():
        raise ValueError(f"file not found: {file}; expected FILE.py:NAME or FILE.ipynb:NAME")
    try:
        with contained():  # the parser warns too
            loader = Loader(Path(file))
    except SyntaxError as error:
        raise ValueError(_indented(f"{file} cannot be read: {describe(error)}")) from None
    try:
        code = loader.load(name) if name else None
    except AttributeError:
        code = None
    except ImportError as error:
        for failure in loader.failures:
            if failure.missing_package in grading.OTHER_FRAMEWORKS:
                return grading.in_other_framework(name, failure.missing_package)
        notes = map(_indented, loader.notes(str(error)))
        raise ValueError("\n  ".join([f"{name} could not be loaded.", *notes])) from None
    if not callable(code) and not hasattr(code, "forward"):
        problem = f"{file} has no function or class {name}" if name else f"expected {file}:NAME"
        raise ValueError(f"{problem}; it defines: {', '.join(loader.definitions()) or 'none'}")
    report = grading.check(code, **options)
    problem = report.example.problem if report.example and not report.ran else ""
    return report.with_notes(*loader.notes(problem))


def _indented(message: str) -> str:
    """A second line is the learner's own code."""
    return message.replace("\n", "\n      ")
