"""`headwise doctor`: what this machine runs, and whether the kernels are right on it."""

import math
import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import Annotated, Any

import typer
from rich.table import Table

import headwise
from headwise.backends.cpu import checks, isa, threads
from headwise.backends.cpu.jit import cache_folder
from headwise.backends.verification import WrongKernel
from headwise.cli.console import print_json, progress, stdout
from headwise.viewer.text import printable

_PACKAGES = "numpy", "numba", "llvmlite", "torch", "transformers", "triton"


def doctor(
    float64: Annotated[
        bool, typer.Option("--float64", help="Also compile and check the float64 kernels.")
    ] = False,
    timed: Annotated[
        bool, typer.Option("--speed", help="Also time a few calls against torch.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Describe this machine, compile the kernels ahead of use, and check them."""
    if timed:
        from . import speed  # first, since it needs torch, whose threads we then follow
    dtypes = ["float32", "float64", "bfloat16"] if float64 else ["float32", "bfloat16"]
    facts, results = _facts(), [result for dtype in dtypes for result in _check_kernels(dtype)]
    healthy = all(check["ok"] for check in results)
    timings = {"speed": speed.measure()} if timed else {}
    ok = healthy and all(row["ok"] for row in timings.get("speed", ()))
    if as_json:
        print_json({**facts, "checks": results, **timings, "ok": ok})
    else:
        _show(facts, results, healthy)
        if timed:
            speed.show(timings["speed"])
    if not ok:
        raise typer.Exit(1)


def _facts() -> dict[str, Any]:
    width = isa.current()
    versions = {"headwise": headwise.__version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "cpu": isa.host().cpu,
        "compiled_for": _describe(isa.target()),
        "instruction_set": width.name,
        "vector_bits": 8 * width.register_bytes,
        "bfloat16": isa.bfloat16_mode(),
        "threads": threads.available(),
        "cache": str(cache_folder.folder()),
        "versions": versions,
    }


def _describe(target: isa.Target) -> str:
    return f"{target.cpu} with AVX512-BF16" if "+avx512bf16" in target.features else target.cpu


def _check_kernels(dtype: str) -> Iterator[dict[str, Any]]:
    if names := checks.kernels(dtype):
        progress(f"Checking the {dtype} kernels against the reference...")
    for name in names:
        try:
            _, error, ok = checks.run(name, dtype)
        except WrongKernel as wrong:  # it, or one that it needs, failed as soon as it was compiled
            progress(f"headwise: {wrong}")
            error, ok = math.nan, False
        shown = error if math.isfinite(error) else None
        yield {"kernel": name, "type": dtype, "error": shown, "ok": ok}


def _show(facts: dict[str, Any], results: list[dict[str, Any]], healthy: bool) -> None:
    about = Table.grid(padding=(0, 2))
    about.add_column(style="bold")
    about.add_column(overflow="fold")
    about.add_row("CPU", facts["cpu"])
    about.add_row("Compiled for", facts["compiled_for"])
    about.add_row("Vectors", f"{facts['instruction_set']}, {facts['vector_bits']} bits")
    about.add_row("bfloat16 products", facts["bfloat16"])
    about.add_row("Threads", str(facts["threads"]))
    about.add_row("Kernel cache", printable(facts["cache"]))
    about.add_row("Versions", ", ".join(" ".join(pair) for pair in facts["versions"].items()))
    table = Table("Kernel", "dtype", "Relative error", "", box=None, pad_edge=False)
    for check in results:
        error = "" if check["error"] is None else f"{check['error']:.1e}"
        table.add_row(check["kernel"], check["type"], error, "ok" if check["ok"] else "WRONG")
    verdict = "Every kernel agrees with" if healthy else "Some kernels DISAGREE with"
    for part in about, "", table, "", f"{verdict} the float64 reference.":
        stdout().print(part)
