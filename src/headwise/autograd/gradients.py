"""Forward and backward through the kernels, as both routes run them."""

from typing import Any

import torch
from torch import Tensor

from headwise import backends
from headwise.core import torch_internals, tracing
from headwise.core.options import Options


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
    out: Tensor,
    stats: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    with_bias: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    backend: str,
) -> list[Any]:
    """Those of q, k, v, bias, sinks and the differentiated slots, each like its input, or None."""
    kernels, call = backends.prepare(backend, q, k, v, options)
    d_out, d_lse = readable("d_out", d_out), None if d_lse is None else readable("d_lse", d_lse)
    *grads, delta = kernels.backward(call, out, stats, d_out, d_lse, with_bias=with_bias)
    with_sinks = isinstance(options.sinks, Tensor)
    grads.insert(4, sink_gradient(call.options.sinks, stats, delta) if with_sinks else None)
    inputs = [q, k, v, options.bias, options.sinks]
    if (function := options.score_mod) is not None:
        inputs += [function.captured[slot] for slot in function.differentiated]
    return list(map(_summed_to, grads, inputs))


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
