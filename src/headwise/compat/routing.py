"""An intercepted call of torch's SDPA: whether we can run it, and running it as torch would.

The program was written against torch, so it may rely on more than the values.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from headwise import functional
from headwise.compat import sdpa
from headwise.core import tracing
from headwise.core.sizes import MAX_HEAD_SIZE

_MAX_GPU_HEAD_SIZE = 256  # the Triton backend's, which is slow to import
_PLAIN = Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor
_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64


class SdpaCall(NamedTuple):
    """The arguments of F.scaled_dot_product_attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


def obstacle(query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> str | None:
    """Why the kernels cannot take these tensors."""
    for x in query, key, value, *others:
        if x.is_nested:
            return "nested tensors"
        if type(x) not in _PLAIN:
            return f"a tensor subclass, {type(x).__name__}"
    if not (query.is_cpu or query.is_cuda):
        return f"tensors on {query.device.type}"
    if query.dtype not in _FLOATS or (query.is_cuda and query.dtype is torch.float64):
        return f"the dtype {query.dtype}"
    limit = MAX_HEAD_SIZE if query.is_cpu else _MAX_GPU_HEAD_SIZE
    if query.ndim and value.ndim and (query.shape[-1] > limit or value.shape[-1] > limit):
        return f"a head size over {limit}"
    return None


def run(call: SdpaCall, attention: Callable[..., Any] = functional.attention) -> Tensor:
    query, key, value, mask, dropout, causal, scale, grouped = call
    saved = tracing.needs_grad(query, key, value, mask)
    if saved and not tracing.is_intercepting():
        query, key, value, mask = _with_copies(call)
    q, k, v = sdpa._match_heads(query, key, value, grouped)
    out = attention(q, k, v, scale=scale, dropout=dropout, **sdpa._as_options(mask, causal))
    if not saved and out.is_contiguous() and query.is_contiguous():
        return out
    if not _torch_would_fuse(call):  # its output is then contiguous, and free to be overwritten
        return out.clone(memory_format=torch.contiguous_format) if saved else out.contiguous()
    if out.stride() == query.stride():
        return out
    like_torch = torch.empty_like(query, dtype=out.dtype)  # a `view` may follow
    return out if out.stride() == like_torch.stride() else like_torch.copy_(out)


def runs_while_compiling(function: Callable[..., None]) -> Callable[..., None]:
    """Dynamo calls it, and traces nothing. As `assume_constant_result`, which imports Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def unexpanded(x: Tensor) -> Tensor:
    """`x` with size 1 on each axis along which it was expanded."""
    return x[tuple([slice(None) if step else slice(1) for step in x.stride()])]


def as_heads(call: SdpaCall) -> tuple[SdpaCall, tuple[int, ...]]:
    """The call with (batch, heads, tokens, size) tensors, and its output's leading axes.

    Fewer than four axes are a batch with one head. Any more are folded into the batch.
    """
    tensors = [x for x in call[:4] if x is not None]
    rank = max([x.ndim for x in call[:3]])
    kept = 3 if rank > 3 else 2
    lead = tuple(torch.broadcast_shapes(*[x.shape[:-kept] for x in tensors]))

    def folded(x: Tensor) -> Tensor:
        x = x[(None,) * (rank - x.ndim)]
        own = x.shape[-kept:]
        batch = math.prod(lead)
        return x.expand(*lead, *own).reshape(batch, *(1,) * (3 - kept), *own)

    mask = call.attn_mask
    if mask is not None and mask.ndim > 2 and type(mask) in _PLAIN:
        mask = folded(mask)
    q, k, v = map(folded, call[:3])
    return call._replace(query=q, key=k, value=v, attn_mask=mask), lead


def _with_copies(call: SdpaCall) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Copy what torch would not save for backward, since the program may overwrite it."""
    q, k, v, mask = call[:4]
    fused = _torch_would_fuse(call)
    if mask is not None and type(mask) in _PLAIN and (mask.dtype == torch.bool or not fused):
        mask = unexpanded(mask).clone()
    return (q, k, v, mask) if fused else (q.clone(), k.clone(), v.clone(), mask)


def _torch_would_fuse(call: SdpaCall) -> bool:
    q, k, v, mask = call[:4]
    if q.ndim != 4 or k.ndim != 4 or v.ndim != 4:
        return False
    (batch, heads, _, size), k_shape, v_shape = q.shape, k.shape, v.shape
    if not batch == k_shape[0] == v_shape[0] or size != v_shape[3]:
        return False
    if not (call.enable_gqa or heads == k_shape[1] == v_shape[1]):
        return False
    if q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        return False
    if q.is_cuda:
        return True
    return not call.dropout_p and (
        mask is None or type(mask) not in _PLAIN or not (mask.requires_grad or mask.ndim == 3)
    )
