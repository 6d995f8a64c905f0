"""Which kernels serve a call, and what every set of kernels offers."""

from typing import Any, Protocol

from headwise.backends import cpu
from headwise.core.arrays import HOST, Array, Space, is_tensor
from headwise.core.problem import Problem
from headwise.core.summary import Request, Summary

NAMES = ("auto", "cpu", "triton", "reference")


class Backend(Protocol):
    """`headwise.cpu` and `headwise.gpu` are modules of this shape.

    Results are in the library of `problem.q`, and have the problem's full leading axes.
    `stats` is contiguous, (..., heads, n_q, 2), in the accumulation type: each row's largest logit,
    and the log of the sum of exp(logit - largest), sink included. They add up to the lse, but
    one float would lose the second beside a huge first. An empty row has (-inf, 0).
    """

    def forward(
        self, problem: Problem, *, wide: bool = False, with_stats: bool = True
    ) -> tuple[Array, Array | None]:
        """(out, stats). `out` is laid out by `arrays.empty_heads(q, ...)`.

        It has the inputs' type, or the accumulation type if `wide`. On the CPU, only a `wide`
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
    ) -> tuple[Array, Array, Array, Array | None, Array]:
        """(dq, dk, dv, d_bias, delta), each in the inputs' type or the accumulation type.

        dk and dv are summed over each group of query heads, but over no leading axis. d_bias can
        be summed to the bias's shape. delta, (..., heads, n_q), is out·d_out - d_lse, taking
        out·d_out as 0 in a row whose stats are empty.
        """

    def weights(self, problem: Problem, rows: Array) -> Array:
        """(..., heads, len(rows), n_k), in the accumulation type."""

    def summarize(self, problem: Problem, request: Request) -> Summary: ...


def choose(name: Any, q: Array) -> tuple[Backend, Space]:
    """The fused kernels for `q`'s device, and where they want their index arrays."""
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}, not {name!r}")
    on_host = not is_tensor(q) or q.is_cpu
    if on_host and name != "triton":
        return cpu, HOST
    if not is_tensor(q):
        raise TypeError("backend='triton' takes torch tensors, not NumPy arrays")
    if not on_host and (name == "cpu" or not q.is_cuda):
        raise ValueError(
            f"backend={name!r} has no kernels for {q.device}, and copies nothing silently; "
            "move the inputs with .cpu()"
        )
    from headwise.backends import triton

    return triton, Space(q.device)
