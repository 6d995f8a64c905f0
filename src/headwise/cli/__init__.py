"""The `headwise` command. Each subcommand has a file of its own."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import headwise
from headwise.cli import check, compare, doctor, explain, run, survey
from headwise.cli.console import short_errors, standard_streams

__all__ = ["app", "main"]


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse an option with two values, of which Click would keep the last."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for parameter in given:
            if given.count(parameter) > 1 and not getattr(parameter, "is_flag", False):
                ctx.fail(f"{parameter.opts[0]} is given more than once, but takes one value")
        return super().parse_args(ctx, args)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in compare.compare, explain.explain, check.check, survey.survey, doctor.doctor:
    app.command(cls=_Command)(short_errors()(_command))
app.command(context_settings=run.SETTINGS)(short_errors()(run.run))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"headwise {headwise.__version__}", flush=True)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Exact multi-head attention that is fast, and that you can see into.

    To see what it gains on your model, start with compare. To learn attention, start with explain.
    """


def main() -> None:
    with standard_streams():
        # On Windows, Click would expand %NAME%, ~ and * even in a quoted text.
        app(prog_name="headwise", windows_expand_args=False)
