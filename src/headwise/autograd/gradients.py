"""Forward and backward through the kernels, as both routes run them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise import backends
from headwise.core import torch_internals, tracing
from headwise.core.options import Options


class Inputs(NamedTuple):
    """Something for each input that has a gradient. Every op's call begins with these, in order."""

    q: Any
    k: Any
    v: Any
    bias: Any
    sinks: Any


class Upstream(NamedTuple):
    """What backward takes besides the call."""

    out: Any
    stats: Any
    d_out: Any
    d_lse: Any
    with_bias: bool


N_INPUTS = len(Inputs._fields)


def inputs_of(arguments: Sequence[Any]) -> Inputs:
    """From a call's arguments, or from anything that has an item for each of them."""
    return Inputs(*arguments[:N_INPUTS])


def split_upstream(arguments: Sequence[Any]) -> tuple[Upstream, Sequence[Any]]:
    """Backward's arguments as its own, and those of the call."""
    count = len(Upstream._fields)
    return Upstream(*arguments[:count]), arguments[count:]


def readable(name: str, x: Tensor) -> Tensor:
    """`x` with its values at its address and strides, which is how kernels read it."""
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; pass a dense one, with a mask")
    if tracing.is_compiling_or_exporting():
        return x
    if torch_internals.is_zero_tensor(x):
        return x.clone()
    return x.resolve_neg() if x.is_neg() else x


def keeps_wide_output(q: Tensor, backend: str) -> bool:
    """On the CPU backward gets the output unrounded. On a GPU memory is too scarce for that."""
    return q.is_cpu and backend != "triton"


def forward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """(out, lse, stats)."""
    kernels, call = backends.prepare(backend, q, k, v, options)
    out, stats = kernels.forward(call, wide=keeps_wide_output(q, backend))
    return out, stats[..., 0] + stats[..., 1], stats


def backward(
    upstream: Upstream, q: Tensor, k: Tensor, v: Tensor, options: Options, backend: str
) -> tuple[Inputs, list[Any]]:
    """Those of the inputs and of the differentiated slots. Each is like its input, or None."""
    kernels, call = backends.prepare(backend, q, k, v, options)
    out, stats, d_out, d_lse, with_bias = upstream
    d_out, d_lse = readable("d_out", d_out), None if d_lse is None else readable("d_lse", d_lse)
    dq, dk, dv, d_bias, *d_captured, delta = kernels.backward(
        call, out, stats, d_out, d_lse, with_bias=with_bias
    )
    with_sinks = isinstance(options.sinks, Tensor)
    d_sinks = sink_gradient(call.options.sinks, stats, delta) if with_sinks else None
    grads, inputs = (dq, dk, dv, d_bias, d_sinks), (q, k, v, options.bias, options.sinks)
    function = options.score_mod
    captured = [] if function is None else [function.captured[i] for i in function.differentiated]
    return Inputs(*map(_summed_to, grads, inputs)), list(map(_summed_to, d_captured, captured))


def sink_weights(sinks: Any, stats: Tensor) -> Tensor:
    """(..., heads, n_q), for `sinks` as a Problem holds them."""
    weight = torch.exp(sinks[..., 0] - stats[..., 0] - stats[..., 1])
    return torch.where(sinks[..., 0] == -torch.inf, 0, weight)


def sink_gradient(sinks: Any, stats: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key whose value is 0. Gives (..., heads) for `sinks` as a Problem holds them."""
    return -torch.where(sinks[..., 0] == -torch.inf, 0, sink_weights(sinks, stats) * delta).sum(-1)


def _summed_to(gradient: Tensor | None, x: Tensor) -> Tensor | None:
    if gradient is None:
        return None
    if gradient.shape != x.shape:
        gradient = gradient[(None,) * (x.ndim - gradient.ndim)].sum_to_size(x.shape)
    return gradient.to(x.device, x.dtype)
