"""The first DeBERTa: one projection for q, k and v, and an embedding for each distance."""

from torch import Tensor
from transformers.models.deberta import modeling_deberta as original

from headwise.layer import split_heads
from headwise.takeover.adapters import disentangled
from headwise.takeover.adapters.attention import Padding, attend, holding_adapters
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
        q, k, v = split_heads(self.in_proj(hidden_states), heads).chunk(3, -1)
        if query_states is not None:
            q = split_heads(self.in_proj(query_states), heads).chunk(3, -1)[0]
        q, v = q + self.q_bias.view(heads, 1, -1), v + self.v_bias.view(heads, 1, -1)
        scale, term = (self.attention_head_size * (1 + len(self.pos_att_type))) ** -0.5, None
        if self.relative_attention and rel_embeddings is not None and relative_pos is not None:
            middle = span = self.max_relative_positions
            if isinstance(relative_pos, Tensor):  # the model clamps these to the text's length too
                span = min(max(q.shape[2], k.shape[2]), span)
            embeddings = self.pos_dropout(rel_embeddings)[middle - span : middle + span]
            key_of = self.pos_proj if "c2p" in self.pos_att_type else None
            query_of = self.pos_q_proj if "p2c" in self.pos_att_type else None
            term = disentangled.tables(q, k, scale, embeddings, relative_pos, key_of, query_of)
        visible = disentangled.visible_pairs(attention_mask)
        return attend(self, (q, k, v), scale, term, visible, output_attentions)


class DebertaEncoder(disentangled.Encoder, original.DebertaEncoder):
    attention_class = DisentangledSelfAttention
    forward = holding_adapters(original.DebertaEncoder.forward)


ATTENTION = DisentangledSelfAttention
ADAPTERS = {original.DisentangledSelfAttention: ATTENTION, original.DebertaEncoder: DebertaEncoder}
