"""torch.nn.functional.scaled_dot_product_attention on headwise's kernels."""

import math
import sys
from typing import Any

from headwise import masks
from headwise.core.errors import ShapeError, needs_extra
from headwise.core.mask import as_mask
from headwise.functional import attention

with needs_extra("torch"):
    import torch
    from torch import Tensor

__all__ = ["scaled_dot_product_attention"]

_CAUSAL = masks.causal()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's function of this name, in linear memory for every argument.

    As there, True in `attn_mask` means visible, a float one is added to the scores, and
    `is_causal` is aligned top-left.
    """
    for name, x in ("query", query), ("key", key), ("value", value):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is not a tensor; for NumPy arrays use headwise.attention")
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None or not (query.is_nested and key.is_nested and value.is_nested):
            raise ValueError("with nested tensors, all three must be nested, and attn_mask None")
        outs = [
            scaled_dot_product_attention(
                q, k, v, None, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
            for q, k, v in zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
        ]
        return _nested_like(query, outs)
    q, k, v = _match_heads(query, key, value, enable_gqa)
    return attention(q, k, v, scale=scale, dropout=dropout_p, **_as_options(attn_mask, is_causal))


def _match_heads(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    """torch broadcasts the heads like any batch axis, and lets k and v be grouped differently."""
    counts = [x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v)]
    if counts[0] == counts[1] == counts[2] or min(q.ndim, k.ndim, v.ndim) < 2:
        return q, k, v
    heads = counts[0]
    if heads == 1:
        heads = counts[2] if counts[1] == 1 else counts[1]
    for name, count in ("key", counts[1]), ("value", counts[2]):
        if count != 1 and count != heads and not (grouped and count and heads % count == 0):
            raise ShapeError(
                f"{name} has {count} heads on axis -3, against {heads}; it needs as many, or 1, or "
                "a divisor with enable_gqa=True"
            )
    shared = counts[1] if counts[1] == counts[2] else math.lcm(counts[1], counts[2])
    return _widened(q, heads), _widened(k, shared), _widened(v, shared)


def _widened(x: Tensor, heads: int) -> Tensor:
    if x.ndim == 2 or x.shape[-3] == 1:
        return x.expand(*x.shape[:-3], heads, -1, -1)
    return x if x.shape[-3] == heads else x.repeat_interleave(heads // x.shape[-3], -3)


def _as_options(attn_mask: Any, is_causal: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"mask": _CAUSAL, "offset": 0} if is_causal else {}
    if attn_mask is None:
        return options
    biases = sys.modules.get("torch.nn.attention.bias")  # slow to import
    if biases is not None and isinstance(attn_mask, biases.CausalBias):
        if is_causal:
            raise ValueError("a CausalBias is causal already; leave is_causal at False")
        top_left = attn_mask.variant == biases.CausalVariant.UPPER_LEFT
        return {"mask": _CAUSAL, "offset": 0 if top_left else None}
    if not isinstance(attn_mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor, not {type(attn_mask).__name__}")
    if attn_mask.is_floating_point():
        return {**options, "bias": attn_mask}
    if attn_mask.dtype != torch.bool:
        raise TypeError(
            f"attn_mask must be bool (True = visible) or additive floats, not {attn_mask.dtype}"
        )
    visible = attn_mask[None] if attn_mask.ndim == 3 else attn_mask  # its first axis is the heads
    return {**options, "mask": options["mask"] & as_mask(visible) if is_causal else visible}


def _nested_like(query: Any, outs: list[Tensor]) -> Tensor:
    if query.layout != torch.jagged:
        return torch.nested.as_nested_tensor(outs)
    # Sharing the query's offsets lets the result be added to other tensors of its batch.
    values = torch.cat([out.movedim(-2, 0) for out in outs])
    offsets = query.offsets()
    if query.lengths() is not None:
        offsets = torch.nn.functional.pad(query.lengths().cumsum(0), (1, 0))
    return torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, -2)
