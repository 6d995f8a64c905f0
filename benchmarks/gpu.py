"""Check the Triton kernels on a GPU, then time them against their peers. See docs/gpu.md.

    python -m benchmarks.gpu

Under TRITON_INTERPRET=1 it does a dry run on the CPU at tiny sizes, and reports no time.
"""

import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import typer
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import headwise
from benchmarks import timing
from benchmarks.jobs import Record
from headwise import masks
from headwise.backends.triton.device import INTERPRETED

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))  # the accuracy rule is written once, with the tests
import cases  # noqa: E402

DEVICE, HALF = ("cpu", torch.float16) if INTERPRETED else ("cuda", torch.bfloat16)
TOKENS, BATCH, WIDTH = (16, 1, 128) if INTERPRETED else (16384, 2, 2048)
HEAD_SIZES = (128,) if INTERPRETED else (128, 64)
PAIRS, CALLS_IN_FLIGHT = (1, 1) if INTERPRETED else (9, 5)
SDPA_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # (b, h, q_idx, kv_idx)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Row(NamedTuple):
    name: str
    head_size: int
    peer: str
    backward: bool


@app.command()
def main(
    minutes: Annotated[float, typer.Option(min=0, help="Start no row after this long.")] = 7.0,
    out: Annotated[Path, typer.Option(dir_okay=False)] = ROOT / "build/benchmarks/gpu.json",
) -> None:
    """Check the Triton kernels against the float64 reference, and time them against their peers."""
    if not (INTERPRETED or torch.cuda.is_available()):
        typer.echo("No GPU was found. TRITON_INTERPRET=1 does a dry run on the CPU.", err=True)
        raise typer.Exit(1)
    deadline = time.monotonic() + 60 * minutes
    card = "Triton's interpreter" if INTERPRETED else torch.cuda.get_device_name()
    versions = {"torch": torch.__version__, "triton": triton.__version__}
    report: Record = {"format": 1, "card": card, "versions": versions, "checks": [], "rows": []}
    out.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)

    def attempt(section: str, label: Record, work: Callable[[], Record]) -> None:
        typer.echo(" ".join(map(str, label.values())), err=True)
        try:
            result = work()
        except Exception as error:  # the other rows still run
            result = {"failed": f"{type(error).__name__}: {error}"}
            typer.echo(result["failed"], err=True)
        report[section].append(label | result)
        draft = out.with_suffix(".part")
        draft.write_text(json.dumps(report, indent=1), encoding="utf-8")
        draft.replace(out)

    for name, case in _checks():
        attempt("checks", {"name": name}, partial(_check, case))
    for row in _rows():
        late = time.monotonic() > deadline
        work = partial(dict, skipped="out of time") if late else partial(_measure, row)
        attempt("rows", row._asdict(), work)

    typer.echo("\n".join(_table(report)))
    typer.echo(f"Wrote {out}.", err=True)
    if any("failed" in record for record in report["checks"] + report["rows"]):
        raise typer.Exit(1)


def _checks() -> Iterator[tuple[str, cases.Case]]:
    """Few, since each compiles its own kernels. Between them they use every kernel and option."""
    n, heads = (18, 1) if INTERPRETED else (777, 4)

    def case(dtype: torch.dtype, n_q: int, n_k: int, d_k: int, d_v: int, **options: Any) -> Any:
        shapes = (n_q, heads, d_k), (n_k, -(-heads // 2), d_k), (n_k, -(-heads // 2), d_v)
        q, k, v = (torch.randn(BATCH, *shape).to(dtype).transpose(1, 2) for shape in shapes)
        return cases.Case(q, k, v, options)

    scattered = masks.documents(torch.arange(n) % 3) & masks.causal()
    padding = masks.padding(torch.arange(n) >= torch.randint(n // 2, (BATCH, 1)))
    every_option = {
        "mask": scattered | (padding & masks.prefix(n // 2)),
        "bias": torch.randn(heads, n, n),
        "softcap": 5.0,
        "alibi": torch.rand(heads) / 16,
        "sinks": torch.randn(heads),
        "dropout": 0.1,
        "seed": 0,
    }
    yield "causal", case(HALF, n, n, 128, 128, mask=masks.causal())
    yield "every option", case(HALF, n, n, 64, 64, **every_option)
    yield "float16, odd sizes", case(torch.float16, n - 1, n, 255, 33, mask=masks.window(n // 3, 0))
    yield "float32", case(torch.float32, n, n, 40, 80, mask=padding)
    yield "decoding", case(HALF, 1, 8 * n, 128, 128)


def _check(case: cases.Case) -> Record:
    """The accuracy rule, forward and backward, and that a second run gives the same bits."""

    def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        call = {"q": q, "k": k, "v": v, **options}
        call = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in call.items()}
        result = headwise.attention(**call, backend="triton")
        return tuple(x.cpu() for x in result) if isinstance(result, tuple) else result.cpu()

    cases.check_forward(case, attention)
    cases.check_backward(case, attention)
    once, again = (attention(case.q, case.k, case.v, return_lse=True, **case.options) for _ in "12")
    assert all(map(torch.equal, once, again)), "two runs differ"
    return {}


def _rows() -> Iterator[Row]:
    """FlexAttention comes last, because compiling it takes most of the time."""
    for size in HEAD_SIZES:
        for peer in SDPA_BACKENDS:
            for name in "dense", "causal":
                yield from (Row(name, size, peer, backward) for backward in (False, True))
            yield Row("decode", size, peer, False)
    for size in HEAD_SIZES:
        for name in "window", "packed", "padded":
            yield from (Row(name, size, "flex", backward) for backward in (False, True))


def _measure(row: Row) -> Record:
    heads = WIDTH // row.head_size

    def draw(n: int, heads: int) -> Tensor:
        x = torch.randn(BATCH, n, heads, row.head_size, dtype=HALF, device=DEVICE)
        return x.transpose(1, 2)

    q, k, v, d_out = (draw(TOKENS, heads) for _ in range(4))
    if row.name == "decode":
        q, k, v = draw(1, heads), *(draw(TOKENS, -(-heads // 4)).contiguous() for _ in "kv")
    inputs = [x.requires_grad_(row.backward) for x in (q, k, v)]
    mask, mask_mod = _masks(row.name)

    def step(attend: Attend) -> tuple[Tensor, ...]:
        out = attend(*inputs)
        return (out.detach(), *torch.autograd.grad(out, inputs, d_out)) if row.backward else (out,)

    def burst(attend: Attend) -> None:
        for _ in range(CALLS_IN_FLIGHT):  # as in a model, one call is queued while another runs
            step(attend)
        if not INTERPRETED:
            torch.cuda.synchronize()

    try:
        with warnings.catch_warnings(action="ignore"):
            theirs = _flex(mask_mod) if mask_mod else partial(_sdpa, row)
            expected = step(theirs)
    except Exception as error:  # a peer's limits are not our failure
        return {"skipped": f"peer: {type(error).__name__}: {error}".splitlines()[0][:80]}
    ours = partial(headwise.attention, mask=mask, backend="triton")
    timing.check_agreement(step(ours), expected)
    timed = timing.alternate(partial(burst, ours), partial(burst, theirs), PAIRS)
    if INTERPRETED:
        return {}
    for side in "our_seconds", "their_seconds":
        timed[side] /= CALLS_IN_FLIGHT
    if row.name in ("dense", "causal"):
        operations = 4 * q.numel() * TOKENS * (0.5 if mask is not None else 1)
        timed["tflops"] = operations * (3.5 if row.backward else 1) / timed["our_seconds"] / 1e12
    return timed


def _masks(name: str) -> tuple[masks.Mask | None, MaskMod | None]:
    """A row's mask for headwise, and for FlexAttention if that is its peer."""
    window, document = max(TOKENS // 16, 2), TOKENS // 8
    lengths = torch.linspace(TOKENS // 4, TOKENS, BATCH, device=DEVICE).int()
    return {
        "causal": (masks.causal(), None),
        "window": (masks.window(window - 1, 0), lambda b, h, i, j: (j <= i) & (i - j < window)),
        "packed": (
            masks.packed(torch.arange(9) * document, causal=True),
            lambda b, h, i, j: (j <= i) & (i // document == j // document),
        ),
        "padded": (masks.lengths(lengths), lambda b, h, i, j: j < lengths[b]),
    }.get(name, (None, None))


def _sdpa(row: Row, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPA_BACKENDS[row.peer]):
        causal, grouped = row.name == "causal", row.name == "decode"
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)


def _flex(mask_mod: MaskMod) -> Attend:
    torch.compiler.reset()  # past Dynamo's limit on recompiling, it would run uncompiled
    blocks = create_block_mask(mask_mod, BATCH, None, TOKENS, TOKENS, device=DEVICE)
    compiled = torch.compile(
        flex_attention, dynamic=False, backend="eager" if INTERPRETED else "inductor"
    )
    return partial(compiled, block_mask=blocks)


def _table(report: Record) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    yield f"{report['card']}; {versions}; {HALF}; batch {BATCH}; {TOKENS} tokens\n"
    for check in report["checks"]:
        yield f"- {check['name']}: {_outcome(check, 'meets the accuracy rule')}"
    yield "\n| Row | Head size | Pass | Peer | Its time over ours | Our ms | TFLOP/s |"
    yield "|---|---|---|---|---|---|---|"
    for row in report["rows"]:
        timed = "ratio" in row
        cells = (
            row["name"],
            row["head_size"],
            "forward and backward" if row["backward"] else "forward",
            row["peer"],
            f"{row['ratio']:.2f}" if timed else _outcome(row, "agrees"),
            f"{row['our_seconds'] * 1e3:.3f}" if timed else "",
            f"{row['tflops']:.0f}" if "tflops" in row else "",
        )
        yield f"| {' | '.join(map(str, cells))} |"


def _outcome(record: Record, success: str) -> str:
    if "failed" in record:
        return f"FAILED ({record['failed'].splitlines()[0][:80]})"
    return f"not run ({record['skipped']})" if "skipped" in record else success


if __name__ == "__main__":
    app(prog_name="python -m benchmarks.gpu")
