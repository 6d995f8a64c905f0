"""An intercepted call of torch's SDPA, run as torch would run it.

The program was written against torch, so it may rely on more than the values.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise import functional
from headwise.compat import sdpa as drop_in
from headwise.core import torch_internals, tracing
from headwise.core.arrays import unexpanded
from headwise.core.errors import ShapeError, Unsupported
from headwise.takeover import routing

_LARGEST_SCALE = torch.finfo(torch.float32).max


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

    def describe(self) -> routing.Described:
        kind = "causal" if self.is_causal else ""
        if self.attn_mask is not None:
            given = "boolean" if self.attn_mask.dtype is torch.bool else "additive"
            kind = f"causal+{given}" if kind else given
        return "SDPA", self.query, routing.length(self.key, -2), kind


def run(call: SdpaCall, attention: Callable[..., Any] = functional.attention) -> Tensor:
    """Raises Unsupported for what we refuse: torch may take it, or else has its own message."""
    _check_arguments(call)
    query, key, value, mask, dropout, causal, scale, grouped = call
    saved = tracing.needs_grad(query, key, value, mask)
    if saved and (not tracing.is_intercepting() or torch_internals.flop_counters()):
        query, key, value, mask = _with_copies(call)
    try:
        q, k, v = drop_in._match_heads(query, key, value, grouped)
        out = attention(q, k, v, scale=scale, dropout=dropout, **drop_in._as_options(mask, causal))
    except ShapeError as error:
        if attention is not functional.attention:  # it may come from an edit
            raise
        raise Unsupported(*error.args) from error
    if not saved and out.is_contiguous() and query.is_contiguous():
        return out
    if not _torch_would_fuse(call):  # its output is then contiguous, and free to be overwritten
        return out.clone(memory_format=torch.contiguous_format) if saved else out.contiguous()
    return with_strides_of(query, out)


def run_with_heads(call: SdpaCall, attention: Callable[..., Any]) -> Tensor:
    """As `run`, but `attention` gets (batch, heads, tokens, size) tensors.

    Fewer than four axes are a batch with one head. Any more are folded into the batch.
    """
    ranks = [x.ndim for x in call[:3]]
    if ranks == [4, 4, 4]:
        return run(call, attention)
    rank = max(ranks)
    kept = 3 if rank > 3 else 2
    batch = torch.broadcast_shapes(*[x.shape[:-kept] for x in call[:4] if x is not None])

    def folded(x: Tensor) -> Tensor:
        x = x[(None,) * (rank - x.ndim)]
        own = x.shape[-kept:]
        return x.expand(*batch, *own).reshape(math.prod(batch), *(1,) * (3 - kept), *own)

    mask = call.attn_mask
    if mask is not None and mask.ndim > 2 and is_array(mask):
        mask = folded(mask)
    q, k, v = map(folded, call[:3])
    out = run(call._replace(query=q, key=k, value=v, attn_mask=mask), attention).contiguous()
    return out.reshape(*batch, *out.shape[-kept:])


def with_strides_of(query: Tensor, out: Tensor) -> Tensor:
    """`out` with its axes laid out in the query's order, as torch's is. A `view` may follow."""
    if out.stride() == query.stride():
        return out
    if out.shape == query.shape:
        like_torch = torch.empty_like(query, dtype=out.dtype)
    else:
        order = sorted(range(query.ndim), key=query.stride, reverse=True)
        like_torch = torch.empty_permuted(out.shape, order, dtype=out.dtype, device=out.device)
    return out if out.stride() == like_torch.stride() else like_torch.copy_(out)


def is_array(mask: Tensor) -> bool:
    """As opposed to a CausalBias, which has no values."""
    return type(mask).__name__ != "CausalBias"


def _check_arguments(call: SdpaCall) -> None:
    query, key, value, mask, dropout, causal, scale, _ = call
    same_dtype = query.dtype is key.dtype is value.dtype
    if not (same_dtype or torch.is_autocast_enabled(query.device.type)):
        raise Unsupported("query, key and value differ in dtype")
    if scale is not None and not abs(scale) <= _LARGEST_SCALE:
        raise Unsupported(f"a scale of {scale}")
    if not 0 <= dropout <= 1:
        raise Unsupported(f"a dropout probability of {dropout}")
    if mask is None:
        return
    if not is_array(mask):
        if causal:
            raise Unsupported("a CausalBias with is_causal=True")
    elif reason := torch_internals.why_unreadable(mask, through_op=True):
        raise Unsupported(reason)
    elif not (mask.dtype is torch.bool or mask.is_floating_point()):
        raise Unsupported(f"a mask of {mask.dtype}")


def _with_copies(call: SdpaCall) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Copy what torch would not save for backward, since the program may overwrite it."""
    q, k, v, mask = call[:4]
    fused = _torch_would_fuse(call)
    if mask is not None and is_array(mask) and (mask.dtype == torch.bool or not fused):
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
        mask is None or not is_array(mask) or not (mask.requires_grad or mask.ndim == 3)
    )
