"""MPNet: a learned bias for each head and bucket of distances, which the layers share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.models.mpnet import modeling_mpnet as original

from headwise.core import tracing
from headwise.layer import split_heads
from headwise.takeover.adapters.attention import (
    Padding,
    attend,
    attention_modules,
    distances,
    holding_adapters,
    pair_distances,
)

# The table goes to the layers as a plain tensor, so that reentrant checkpointing passes its
# gradient on. Its rank, which no dense bias can have, tells the two apart.
_TABLE_RANK = 5


class RelativeBias(NamedTuple):
    table: Tensor  # (heads, distances)

    def score_mod(self, score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return score + self.table[h, q_idx - kv_idx]

    def dense(self, n_q: int, n_k: int) -> Tensor:
        return self.table[:, pair_distances(n_q, n_k, self.table.device)][None]


class MPNetSelfAttention(original.MPNetSelfAttention):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | Padding | None = None,
        position_bias: Tensor | None = None,
        output_attentions: bool = False,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        heads = self.num_attention_heads
        qkv = tuple([split_heads(x(hidden_states), heads) for x in (self.q, self.k, self.v)])
        term = None
        if position_bias is not None and position_bias.ndim == _TABLE_RANK:
            term, position_bias = RelativeBias(position_bias[0, 0, 0]), None
        padding = attention_mask if isinstance(attention_mask, Padding) else None
        added = [x for x in (position_bias, attention_mask) if isinstance(x, Tensor)]
        added = [x if x.is_floating_point() else x.to(qkv[0].dtype) for x in added]
        bias = sum(added[1:], added[0]) if added else None
        scale = self.attention_head_size**-0.5
        z, weights = attend(self, qkv, scale, term, padding, output_attentions, bias)
        return (self.o(z), weights) if output_attentions else (self.o(z),)


class MPNetEncoder(original.MPNetEncoder):
    @holding_adapters
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        mask = _as_padding(attention_mask) if _is_converted(self) else attention_mask
        return original.MPNetEncoder.forward(self, hidden_states, mask, *args, **kwargs)

    def compute_position_bias(
        self, x: Tensor, position_ids: Tensor | None = None, num_buckets: int = 32
    ) -> Tensor:
        if position_ids is not None or not _is_converted(self):
            return super().compute_position_bias(x, position_ids, num_buckets)
        n = x.shape[1]
        buckets = self.relative_position_bucket(-distances(n, n, x.device), num_buckets=num_buckets)
        return self.relative_attention_bias(buckets).t()[None, None, None]


def _is_converted(encoder: Any) -> bool:
    layers = attention_modules(encoder)
    return isinstance(encoder, MPNetEncoder) and all(
        isinstance(x, MPNetSelfAttention) for x in layers
    )


def _as_padding(mask: Tensor | None) -> Tensor | Padding | None:
    """The model has made its padding additive. As padding again, the kernel skips those keys."""
    if mask is None or not tracing.can_read(mask) or mask.requires_grad:
        return mask
    if not (mask.is_floating_point() and mask.ndim == 4 and mask.shape[3] > 1 and mask.numel()):
        return mask
    highest, lowest = mask.amax((1, 2)), mask.amin((1, 2))
    real = (highest == 0) & (lowest == 0)
    hidden = highest <= torch.finfo(mask.dtype).min
    is_padding = (real | hidden).all() and real.any(1).all()
    return Padding(real, hides_queries=False) if is_padding else mask


ATTENTION = MPNetSelfAttention
ADAPTERS = {original.MPNetSelfAttention: ATTENTION, original.MPNetEncoder: MPNetEncoder}
