"""The kernel rows, and the inputs that every side of a comparison gets for one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

import headwise
from benchmarks.jobs import Plan
from benchmarks.timing import Call
from headwise import masks

DOCUMENTS = 8


@dataclass(frozen=True)
class Row:
    name: str
    batch: int
    heads: int
    n_q: int
    n_k: int
    size: int
    pattern: str | None = None  # "causal", "padded", "window" or "packed"
    window: int = 256  # keys, the query's own among them
    group: int = 1  # GQA: query heads for each KV head
    value_size: int | None = None
    dtype: str = "float32"
    bias: bool = False
    backward: bool = False
    dropout: float = 0.0

    @property
    def kv_heads(self) -> int:
        return self.heads // self.group

    @property
    def d_v(self) -> int:
        return self.value_size or self.size

    @property
    def decodes(self) -> bool:
        return self.n_q < self.n_k

    @property
    def leaves_fused_sdpa(self) -> bool:
        return self.dropout > 0 or self.d_v != self.size

    def resized(self, tokens: Callable[[int], int]) -> "Row":
        n_q = self.n_q if self.decodes else tokens(self.n_q)
        return replace(self, n_q=n_q, n_k=max(tokens(self.n_k), n_q))

    def within(self, plan: Plan) -> "Row":
        return replace(self.resized(plan.tokens), window=plan.tokens(self.window))

    def describe(self) -> str:
        notes = [
            f"{self.batch}, {self.heads}, {self.n_q}, {self.n_k}, {self.size}",
            self.group > 1 and f"GQA, {self.kv_heads} KV heads",
            f"sliding window of {self.window}" if self.pattern == "window" else self.pattern,
            self.value_size and f"d_v = {self.value_size}",
            self.dtype != "float32" and self.dtype,
            self.bias and "dense bias",
            self.dropout and f"dropout {self.dropout}",
            self.backward and "with backward",
        ]
        return "; ".join(str(note) for note in notes if note)


ROWS = {
    row.name: row
    for row in (
        Row("short", 32, 12, 128, 128, 32),
        Row("bert", 8, 12, 512, 512, 64),
        Row("gpt2", 1, 12, 1024, 1024, 64, "causal"),
        Row("audio", 1, 8, 1500, 1500, 64),
        Row("long", 1, 8, 4096, 4096, 128, "causal"),
        Row("padded", 16, 12, 512, 512, 32, "padded"),
        Row("window", 1, 8, 4096, 4096, 64, "window"),
        Row("packed", 1, 8, 4096, 4096, 64, "packed"),
        Row("bias", 1, 8, 2048, 2048, 64, bias=True),
        Row("decode", 1, 32, 1, 8192, 128, group=4),
        Row("decode-bf16", 1, 32, 1, 8192, 128, group=4, dtype="bfloat16"),
        Row("train", 1, 8, 2048, 2048, 64, "causal", backward=True),
        Row("narrow-values", 1, 8, 2048, 2048, 64, value_size=32),
        Row("train-dropout", 8, 12, 512, 512, 64, backward=True, dropout=0.1),
    )
}
DENSE_ROWS = tuple(ROWS)[:5]


def spread_lengths(count: int, longest: int) -> np.ndarray:
    """Evenly from a sixteenth of `longest` to all of it."""
    return np.linspace(max(1, longest // 16), longest, count).round().astype(np.int64)


class Workload:
    """Random inputs for a row, laid out as a model would pass them."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self._generator = torch.Generator().manual_seed(0)
        self.q = self._heads(row.heads, row.n_q, row.size)
        self.k = self._heads(row.kv_heads, row.n_k, row.size, cached=row.decodes)
        self.v = self._heads(row.kv_heads, row.n_k, row.d_v, cached=row.decodes)
        self.bias = self._normal(1, row.heads, row.n_q, row.n_k) if row.bias else None
        self.lengths = spread_lengths(row.batch, row.n_k)
        self.boundaries = np.arange(DOCUMENTS + 1) * row.n_k // DOCUMENTS

    def mask(self) -> masks.Mask | None:
        """A new mask each time: one that is used again would skip its lowering."""
        match self.row.pattern:
            case "causal":
                return masks.causal()
            case "padded":
                return masks.lengths(self.lengths)
            case "window":
                return masks.window(self.row.window - 1, 0)
            case "packed":
                return masks.packed(self.boundaries, causal=True)
        return None

    @cached_property
    def visible(self) -> Tensor | None:
        """The dense mask for the peers: (batch or 1, 1, n_q or 1, n_k)."""
        mask = self.mask()
        if mask is None:
            return None
        queries = 1 if self.row.pattern == "padded" else self.row.n_q
        dense = torch.from_numpy(mask.to_array(queries, self.row.n_k))
        return dense.reshape(-1, 1, queries, self.row.n_k)

    @cached_property
    def additive(self) -> Tensor | None:
        """The bias, or a mask that is not plainly causal as 0 and -inf, ready to be added."""
        if self.row.pattern in (None, "causal"):
            return self.bias
        assert self.visible is not None
        return torch.where(self.visible, 0.0, -torch.inf).to(self.q.dtype)

    def operations(self) -> float:
        """FLOPs of the matrix products, counting only visible scores."""
        row = self.row
        share = 1.0 if self.visible is None else int(self.visible.sum()) / self.visible.numel()
        forward = 2 * (row.size + row.d_v) * row.batch * row.heads * row.n_q * row.n_k * share
        return forward * 3.5 if row.backward else forward

    def call(self, attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Call:
        """`attend` on the inputs, followed by its backward pass if the row has one."""
        if not self.row.backward:
            return lambda: attend(self.q, self.k, self.v)
        leaves = [x.detach().requires_grad_() for x in (self.q, self.k, self.v)]
        d_out = self._d_out
        return lambda: torch.autograd.grad(attend(*leaves), leaves, d_out)

    def ours(self) -> Call:
        bias, dropout = self.bias, self.row.dropout
        return self.call(
            lambda q, k, v: headwise.attention(
                q, k, v, mask=self.mask(), bias=bias, dropout=dropout
            )
        )

    @cached_property
    def _d_out(self) -> Tensor:
        return self._heads(self.row.heads, self.row.n_q, self.row.d_v)

    def _heads(self, heads: int, tokens: int, size: int, cached: bool = False) -> Tensor:
        if cached:
            return self._normal(self.row.batch, heads, tokens, size)
        return self._normal(self.row.batch, tokens, heads, size).transpose(1, 2)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(getattr(torch, self.row.dtype))
