"""`headwise doctor --speed`: a few calls, timed against torch on this machine."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from rich.table import Table

import headwise
from headwise.cli.console import progress, stdout
from headwise.core import timing
from headwise.core.errors import needs_extra

with needs_extra("torch"):
    import torch

_PAIRS = 9
_ROW_SECONDS = 5.0  # a slow machine stops at fewer pairs
_NOISE = 0.05  # torch against itself differs by about this much

Call = Callable[[], torch.Tensor]


class _Row(NamedTuple):
    name: str
    inputs: str
    against: str
    ours: Call
    theirs: Call


def measure() -> list[dict[str, Any]]:
    """A record for each row. `ratio` is torch's time over ours, or None if the results differ."""
    records = []
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for row in _rows():
            progress(f"Timing {row.name}...")
            about = {"row": row.name, "inputs": row.inputs, "against": row.against}
            records.append(about | _time(row))
    return records


def show(records: list[dict[str, Any]]) -> None:
    table = Table("Row", "Inputs", box=None, pad_edge=False)
    for heading in "headwise", "torch":
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("headwise is", no_wrap=True)
    for record in records:
        times = record["our_seconds"], record["their_seconds"]
        cells = ("" if seconds is None else f"{1e3 * seconds:,.1f} ms" for seconds in times)
        table.add_row(record["row"], record["inputs"], *cells, _verdict(record["ratio"]))
    note = (
        "Kernel rows are batch x heads x tokens x head size, against SDPA. Layer rows are batch x "
        "tokens x d_model, against torch.nn.MultiheadAttention. Each figure is a median of "
        "alternating pairs, without gradients."
    )
    for part in "", table, "", note:
        stdout().print(part)


def _verdict(ratio: float | None) -> str:
    if ratio is None:
        return "WRONG"
    factor = max(ratio, 1 / ratio)
    if factor < 1 + _NOISE:
        return "about as fast"
    return f"{factor:.2f}x {'faster' if ratio > 1 else 'SLOWER'}"


def _rows() -> Iterator[_Row]:
    yield _kernel("dense", 8, 12, 512, 64)
    yield _kernel("causal", 1, 12, 1024, 64, causal=True)
    yield _decode("decode", 32, 8, 8192, 128)
    yield _kernel("bfloat16", 8, 12, 512, 64, dtype=torch.bfloat16)
    yield _layer("layer", 8, 512, 768, 12)
    yield _layer("small layer", 1, 128, 768, 12)


def _kernel(
    name: str,
    batch: int,
    heads: int,
    n: int,
    size: int,
    causal: bool = False,
    dtype: torch.dtype = torch.float32,
) -> _Row:
    q, k, v = torch.randn(3, batch, n, heads, size).to(dtype).transpose(2, 3)  # as models pass them
    return _Row(
        name,
        f"{batch} x {heads} x {n} x {size}",
        "SDPA",
        lambda: headwise.attention(q, k, v, mask=headwise.masks.causal() if causal else None),
        partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=causal),
    )


def _decode(name: str, heads: int, kv_heads: int, n_k: int, size: int) -> _Row:
    q, (k, v) = torch.randn(1, heads, 1, size), torch.randn(2, 1, kv_heads, n_k, size)
    return _Row(
        name,
        f"1 x {heads} x {n_k} x {size}, {kv_heads} KV heads",
        "SDPA",
        lambda: headwise.attention(q, k, v),
        partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, enable_gqa=True),
    )


def _layer(name: str, batch: int, n: int, d_model: int, heads: int) -> _Row:
    theirs = torch.nn.MultiheadAttention(d_model, heads, batch_first=True).eval()
    ours = headwise.compat.MultiheadAttention(d_model, heads, batch_first=True).eval()
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(batch, n, d_model)
    return _Row(
        name,
        f"{batch} x {n} x {d_model}, {heads} heads",
        "torch.nn.MultiheadAttention",
        lambda: ours(x, x, x, need_weights=False)[0],
        lambda: theirs(x, x, x, need_weights=False)[0],
    )


def _time(row: _Row) -> dict[str, Any]:
    if not _agree(row.ours(), row.theirs()):  # which also warms both up
        return {"our_seconds": None, "their_seconds": None, "ratio": None, "pairs": 0, "ok": False}
    times = timing.alternate(row.ours, row.theirs, _PAIRS, max_seconds=_ROW_SECONDS)
    return {
        "our_seconds": times.our_seconds,
        "their_seconds": times.their_seconds,
        "ratio": times.ratio,
        "pairs": times.pairs,
        "ok": True,
    }


def _agree(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """This catches a wrong computation, not lost digits."""
    tolerance = max(1e-3, 4 * torch.finfo(ours.dtype).eps) * float(theirs.abs().max())
    return float((ours.float() - theirs.float()).abs().max()) <= tolerance
