"""The `headwise` command. Each subcommand has a file of its own."""

from typing import Annotated

import typer

import headwise
from headwise.cli import check, doctor, explain, survey
from headwise.cli.console import short_errors

__all__ = ["app", "main"]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in explain.explain, check.check, survey.survey, doctor.doctor:
    app.command()(short_errors()(_command))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"headwise {headwise.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Exact multi-head attention that you can see into. Start with: headwise explain"""


def main() -> None:
    app(prog_name="headwise")
