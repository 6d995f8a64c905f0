"""DeBERTa-v2 and v3: logarithmic buckets of distances, and perhaps shared projections."""

from typing import Any

from torch import Tensor
from transformers.models.deberta_v2 import modeling_deberta_v2 as original

from headwise.layer import split_heads
from headwise.takeover.adapters import disentangled
from headwise.takeover.adapters.attention import Padding, attend, distances, holding_adapters
from headwise.takeover.adapters.disentangled import Buckets


class DisentangledSelfAttention(original.DisentangledSelfAttention):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | Padding,
        output_attentions: bool = False,
        query_states: Tensor | None = None,
        relative_pos: Tensor | Buckets | None = None,
        rel_embeddings: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        heads = self.num_attention_heads
        queries = hidden_states if query_states is None else query_states
        q = split_heads(self.query_proj(queries), heads)
        k = split_heads(self.key_proj(hidden_states), heads)
        v = split_heads(self.value_proj(hidden_states), heads)
        c2p, p2c = "c2p" in self.pos_att_type, "p2c" in self.pos_att_type
        scale, term = (self.attention_head_size * (1 + c2p + p2c)) ** -0.5, None
        if self.relative_attention:
            if relative_pos is None:
                relative_pos = _buckets(self, queries, hidden_states)
            embeddings = self.pos_dropout(rel_embeddings)[: 2 * self.pos_ebd_size]
            shared = self.share_att_key
            key_of = (self.key_proj if shared else self.pos_key_proj) if c2p else None
            query_of = (self.query_proj if shared else self.pos_query_proj) if p2c else None
            term = disentangled.tables(q, k, scale, embeddings, relative_pos, key_of, query_of)
        visible = disentangled.visible_pairs(attention_mask)
        return attend(self, (q, k, v), scale, term, visible, output_attentions)


class DebertaV2Encoder(disentangled.Encoder, original.DebertaV2Encoder):
    attention_class = DisentangledSelfAttention
    forward = holding_adapters(original.DebertaV2Encoder.forward)

    def buckets(self, queries: Tensor, keys: Tensor) -> Buckets:
        return _buckets(self, queries, keys)


def _buckets(module: Any, queries: Tensor, keys: Tensor) -> Buckets:
    positions = distances(queries.shape[-2], keys.shape[-2], queries.device)
    if module.position_buckets > 0:
        sizes = module.position_buckets, module.max_relative_positions
        positions = original.make_log_bucket_position(positions, *sizes).long()
    return Buckets(positions)


ATTENTION = DisentangledSelfAttention
ADAPTERS = {
    original.DisentangledSelfAttention: ATTENTION,
    original.DebertaV2Encoder: DebertaV2Encoder,
}
