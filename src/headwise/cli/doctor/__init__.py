"""`headwise doctor`: what this machine runs, and whether the kernels are right on it."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module, metadata
from typing import Annotated, Any

import numpy as np
import typer
from rich.table import Table

import headwise
from headwise import masks, reference
from headwise.backends import cpu
from headwise.backends.cpu import isa, projections, threads
from headwise.backends.cpu.jit import cache_folder
from headwise.cli.console import print_json, progress, stdout
from headwise.core import arrays, problem
from headwise.core.options import Options
from headwise.viewer.text import printable

_PACKAGES = "numpy", "numba", "llvmlite", "torch", "transformers", "triton"
# 64 ulps, or 2 in bfloat16, whose sums are taken in float32.
_TOLERANCES = {"float32": 2.0**-17, "float64": 2.0**-46, "bfloat16": 2.0**-6}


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
    facts, checks = _facts(), []
    paired = facts["bfloat16"] != "off" and "torch" in facts["versions"]  # NumPy has no bfloat16
    for dtype in ["float32", *["float64"] * float64, *["bfloat16"] * paired]:
        progress(f"Checking the {dtype} kernels against the reference...")
        for name, *results in _comparisons(dtype):
            got, wanted = map(arrays.to_numpy, results)
            error = float(np.abs(got - wanted).max() / np.abs(wanted).max())
            ok = bool(error <= _TOLERANCES[dtype])
            shown = error if np.isfinite(error) else None
            checks.append({"kernel": name, "type": dtype, "error": shown, "ok": ok})
    healthy = all(check["ok"] for check in checks)
    timings = {"speed": speed.measure()} if timed else {}
    ok = healthy and all(row["ok"] for row in timings.get("speed", ()))
    if as_json:
        print_json({**facts, "checks": checks, **timings, "ok": ok})
    else:
        _show(facts, checks, healthy)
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
    return target.cpu + " with AVX512-BF16" * ("+avx512bf16" in target.features)


def _comparisons(dtype: str) -> Iterator[tuple[str, arrays.Array, arrays.Array]]:
    """Calls that between them run every kernel, each beside the reference's result."""
    rng = np.random.default_rng(0)

    def normal(n: int) -> arrays.Array:
        x = rng.standard_normal((2, n, 64 if dtype == "bfloat16" else 40))  # read in place
        return (
            import_module("torch").tensor(x).bfloat16() if dtype == "bfloat16" else x.astype(dtype)
        )

    def sample(n_q: int, n_k: int) -> problem.Problem:
        q, k, v = map(normal, (n_q, n_k, n_k))
        shown = (rng.random((n_q, n_k)) < 0.9) | (np.arange(n_k) < n_k // 2)  # some tiles are full
        mask = masks.causal() & shown
        return problem.build(q, k, v, Options(mask))

    few, many = sample(2, 2500), sample(150, 200)
    yield "decode", cpu.forward(few)[0], reference.attention(few).out
    exact, (out, stats) = reference.attention(many), cpu.forward(many, wide=True)
    yield "prefill", out, exact.out
    dv = cpu.backward(many, out, stats, out, None)[2]
    yield "backward", dv, arrays.to_numpy(exact.weights).swapaxes(-1, -2) @ arrays.to_numpy(out)
    if dtype != "bfloat16":  # whose summaries run float32's kernel
        yield "summarize", cpu.weights(many, np.arange(many.sizes.n_q)), exact.weights
    if dtype == "float32":
        x, weight, out = many.q[0], many.k[0], np.empty((150, 200), dtype)
        projections.project(x, len(x), [projections.Linear(weight, None, len(weight))], [out])
        yield "linear", out, x.astype(float) @ weight.T


def _show(facts: dict[str, Any], checks: list[dict[str, Any]], healthy: bool) -> None:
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
    results = Table("Kernel", "dtype", "Relative error", "", box=None, pad_edge=False)
    for check in checks:
        error = "NaN" if check["error"] is None else f"{check['error']:.1e}"
        results.add_row(check["kernel"], check["type"], error, "ok" if check["ok"] else "WRONG")
    verdict = "Every kernel agrees with" if healthy else "Some kernels DISAGREE with"
    for part in about, "", results, "", f"{verdict} the float64 reference.":
        stdout().print(part)
