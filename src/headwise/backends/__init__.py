"""Dispatch: which kernels serve a call, and the interface that every backend implements."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Protocol, get_args

from headwise.backends import cpu
from headwise.backends.segments import Segments, weigh
from headwise.core import summary
from headwise.core.arrays import HOST, Array, Space, accumulation_bytes, is_tensor
from headwise.core.blocks import AttentionCall
from headwise.core.errors import DENSE_LIMIT, check_dense
from headwise.core.options import Options
from headwise.core.pages import Sequences
from headwise.core.problem import Problem, build
from headwise.core.summary import Request, Summary

BackendName = Literal["auto", "cpu", "triton", "reference"]
NAMES = get_args(BackendName)


class Backend(Protocol):
    """The `cpu` and `triton` packages implement this.

    Results are in the library of `problem.q`, and have the problem's full leading axes.
    `stats` is contiguous, (..., heads, n_q, 2), in the accumulation dtype: each row's maximum,
    and the log of its sum of exp(score - maximum), sink included. They add up to the logsumexp,
    but one float would lose the second beside a huge first. An empty row has (-inf, 0).
    """

    def attention(self, q: Array, k: Array, v: Array, options: Options) -> Array:
        """The output alone. The backend validates, so that a repeated call can skip that."""

    def forward(
        self, problem: Problem, *, wide: bool = False, with_stats: bool = True
    ) -> tuple[Array, Array]:
        """(out, stats or None). `out` is laid out by `arrays.empty_heads(q, ...)`.

        It has the inputs' dtype, or the accumulation dtype if `wide`. On the CPU, only a `wide`
        call's results may be given to `backward`.
        """

    def backward(
        self,
        problem: Problem,
        out: Array,
        stats: Array,
        d_out: Array,
        d_lse: Array | None,
        *,
        with_bias: bool = False,
    ) -> tuple[Any, ...]:
        """(dq, dk, dv, d_bias, delta), each in the inputs' dtype or the accumulation dtype.

        dk and dv are summed over each GQA group, but over no leading axis. d_bias can be summed to
        the bias's shape. delta, (..., heads, n_q), is out·d_out - d_lse, taking out·d_out as 0 in
        a row whose stats are empty. The gradients of the tensors that a `score_mod` has marked as
        differentiated come before delta.
        """

    def weights(self, problem: Problem, rows: Array) -> Array:
        """(..., heads, len(rows), n_k), in the accumulation dtype."""

    def summarize(self, problem: Problem, request: Request) -> Summary: ...


class HostBackend(Backend, Protocol):
    """What the CPU backend does besides. Its `forward` also takes a varlen problem."""

    def attention(
        self, q: Array, k: Array, v: Array, options: Options, sequences: Sequences | None = None
    ) -> Array: ...

    def jvp(
        self,
        problem: Problem,
        stats: Array,
        tangents: list[Array | None],
        captured: dict[int, Array],
    ) -> tuple[Array, Array]:
        """Forward mode. `tangents` are those of q, k, v and the bias."""

    def multiplies_faster(self, dtype: Any, tokens: int) -> bool:
        """Whether its projections are expected to beat the library's GEMM on this CPU."""

    def read_weights(self, record: Any, last: "Weights | None" = None) -> "Weights":
        """Check the arrays of a Block, an Attention or a tuple of Linears, and find where they lie.

        `last` is what this gave for the same record before, and is returned if it still holds.

        Raises:
            Unsupported: The kernels cannot read them, or their shapes do not fit together.
        """

    def project(self, weights: "Weights", x: Array) -> list[Array]:
        """Up to three Linears of x, (..., depth)."""

    def run_block(
        self, weights: "Weights", x: Array, calls: Sequence[AttentionCall], real: Array | None
    ) -> Array:
        """A Block or an Attention on x, (batch, tokens, width), with a call for each attention.

        `real` is NumPy (batch, tokens). Where it is False the mask hides the key, and the output is
        0 instead of being computed.
        """


class Weights(Protocol):
    """What `read_weights` gives."""

    @property
    def arrays(self) -> list[Array]: ...

    @property
    def dtype(self) -> Any: ...

    @property
    def layout(self) -> Any:
        """Equal for two blocks that differ only in where their weights are."""


host: HostBackend = cpu  # type: ignore[assignment]


def choose(name: Any, q: Array) -> tuple[Backend, Space]:
    """The backend for `q`'s device, and the memory space of its index arrays."""
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}, not {name!r}")
    on_host = not is_tensor(q) or q.is_cpu
    if on_host and name != "triton":
        return cpu, HOST
    if not is_tensor(q):
        raise TypeError("backend='triton' takes torch tensors, not NumPy arrays")
    if not on_host and (name == "cpu" or not q.is_cuda):
        raise ValueError(
            f"backend={name!r} has no kernels for tensors on {q.device}; move them with .cpu()"
        )
    from headwise.backends import triton

    return triton, Space(q.device)


def prepare(name: str, q: Array, k: Array, v: Array, options: Options) -> tuple[Backend, Problem]:
    """Choose the backend, and validate the call for it."""
    backend, space = choose(name, q)
    return backend, build(q, k, v, options, space)


def weights(problem: Problem, rows: Any, max_bytes: int) -> Array:
    (backend, space), sizes = choose("auto", problem.q), problem.sizes
    chosen = summary.choose_rows(rows, sizes.n_q, space)
    shape = *sizes.lead, sizes.heads, len(chosen), sizes.n_k
    fix = "Choose queries with rows=, use summarize, or raise max_bytes."
    check_dense("the weights", shape, accumulation_bytes(problem.q), max_bytes, fix)
    return backend.weights(problem, chosen)


def summarize(
    problem: Problem, segments: Any = None, max_bytes: int = DENSE_LIMIT, **wanted: Any
) -> Summary:
    (backend, space), sizes = choose("auto", problem.q), problem.sizes
    request = summary.request(sizes, space, max_bytes=max_bytes, **wanted)
    if segments is None:
        return backend.summarize(problem, request)
    segments = Segments(segments)
    segments.check_fit(problem, len(request.rows), max_bytes)
    by_segment = weigh(backend, problem, segments, request.rows)
    return dataclasses.replace(backend.summarize(problem, request), by_segment=by_segment)
