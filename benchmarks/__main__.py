"""The benchmark command."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.markdown import Markdown
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from benchmarks import chart, report, results, timing
from benchmarks.jobs import FULL_PAIRS, Job, Plan, Record
from benchmarks.kernels import PEERS
from benchmarks.processes import ROOT
from benchmarks.sections import SECTIONS

QUICK = Plan(pairs=3, shrink=4)
QUICK_SECTIONS = "kernels", "limits", "drop-in"
AVX2_VARIABLES = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+avx,+f16c",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _names(help: str) -> typer.models.OptionInfo:
    return typer.Option(help=help, metavar="NAME,...", show_default=False)


@app.command()
def main(
    only: Annotated[list[str] | None, _names(f"Sections: {', '.join(SECTIONS)}.")] = None,
    skip: Annotated[list[str] | None, _names("Sections to leave out.")] = None,
    rows: Annotated[list[str] | None, _names("Rows, as the tables name them.")] = None,
    peers: Annotated[list[str] | None, _names(f"Peers: {', '.join(PEERS)}.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A rough look, at small sizes.")] = False,
    pairs: Annotated[int | None, typer.Option(min=1, help=f"Default: {FULL_PAIRS}.")] = None,
    shrink: Annotated[int | None, typer.Option(min=1, help="Divide every length by this.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="Default: torch's count.")] = None,
    avx2: Annotated[bool, typer.Option("--avx2", help="The kernel rows, held to AVX2.")] = False,
    redraw: Annotated[bool, typer.Option("--redraw", help="Use the saved figures.")] = False,
    out: Annotated[Path | None, typer.Option(file_okay=False, help="Where to write.")] = None,
) -> None:
    """Measure headwise against its peers, and write performance.json, its page and its charts.

    A full-size run writes to docs/, and any other to build/benchmarks/.
    """
    if avx2 and not AVX2_VARIABLES.items() <= os.environ.items():  # they are read at import
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2_VARIABLES)
    base = QUICK if quick else Plan()
    plan = Plan(pairs or base.pairs, shrink or base.shrink)
    folder = out or ROOT / ("docs" if plan.is_full else "build/benchmarks")
    path = folder / "performance.json"

    usual = ["kernels"] if avx2 else QUICK_SECTIONS if quick else SECTIONS
    skipped = _chosen("--skip", skip, SECTIONS)
    names = [name for name in _chosen("--only", only, SECTIONS) or usual if name not in skipped]
    if avx2 and names != ["kernels"]:
        raise typer.BadParameter("it measures the kernels section alone", param_hint="--avx2")
    jobs = [] if redraw else _select(names, plan, rows, peers)
    timing.use_threads(threads or torch.get_num_threads())
    failures = _run([("avx2" if avx2 else name, job) for name, job in jobs], plan, path)

    sections = results.load(path)
    results.write(folder / "performance.md", report.page(sections))
    readme = report.README if folder == report.PAGE.parent else folder / report.README.name
    results.write(readme, report.readme(sections))
    for file, svg in chart.draw(sections).items():
        results.write(folder / "images" / file, svg)
    for name in ["avx2"] if avx2 else names:
        if name in sections:
            Console().print(Markdown(f"## {name}\n\n{report.section(sections, name)}"))
    typer.echo(f"Wrote {path} and its page.", err=True)
    if failures:
        typer.echo(f"Failed, and left out: {', '.join(failures)}", err=True)
        raise typer.Exit(1)


def _chosen(option: str, given: list[str] | None, known: Iterable[str]) -> list[str]:
    names = [name.strip() for text in given or [] for name in text.split(",")]
    choices = list(dict.fromkeys(known))
    for name in names:
        if name not in choices:
            raise typer.BadParameter(f"{name!r} is none of {', '.join(choices)}", param_hint=option)
    return names


def _select(
    names: list[str], plan: Plan, rows: list[str] | None, peers: list[str] | None
) -> list[tuple[str, Job]]:
    wanted_peers = _chosen("--peers", peers, PEERS) or PEERS
    jobs = [(name, job) for name in names for job in SECTIONS[name](plan)]
    wanted_rows = _chosen("--rows", rows, (job.row for _, job in jobs))
    return [
        (name, job)
        for name, job in jobs
        if (not wanted_rows or job.row in wanted_rows)
        and (name != "peers" or job.variant in wanted_peers)
    ]


def _run(jobs: list[tuple[str, Job]], plan: Plan, path: Path) -> list[str]:
    """Save each record as it comes. A failure does not stop the other jobs."""
    setting, failures = results.setting(plan), []
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    # Drawn only between jobs: a refreshing thread would take time from one side of a pair.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as progress:
        bar = progress.add_task("", total=len(jobs))
        for section, job in jobs:
            label = f"{section} {job.row} {job.variant}".strip()
            progress.update(bar, description=label, refresh=True)
            record: Record | None = None
            try:
                record = job.run()
                progress.console.print(f"{label}: {report.headline(record)}", markup=False)
            except Exception:
                progress.console.print_exception(max_frames=6)
                failures.append(label)
            results.merge(path, section, setting, job, record)
            progress.advance(bar)
    return failures


if __name__ == "__main__":
    app(prog_name="python -m benchmarks")
