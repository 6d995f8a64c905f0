"""Disentangled attention, which the versions of DeBERTa share.

With P the embedding of the distance i - j, query i and key j score

    q[i]·k[j]  +  q[i]·key_of(P)  +  k[j]·query_of(P)
                  c2p                p2c

There is a fixed number of embeddings, so each term is a table of tokens x embeddings.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headwise.core import tracing
from headwise.layer import split_heads
from headwise.takeover.adapters.attention import (
    Padding,
    attention_modules,
    distances,
    pair_distances,
)

Projection = Callable[[Tensor], Tensor]


class Buckets(NamedTuple):
    """Travels from an encoder to its layers in place of the n x n relative positions."""

    by_distance: Tensor  # in the order of `distances`


class Tables(NamedTuple):
    c2p: Tensor | None  # (batch, heads, n_q, embeddings), scaled
    p2c: Tensor | None  # (batch, heads, n_k, embeddings), scaled
    columns: Tensor  # by distance; or by pair, (2, batch, heads, n_q, n_k), for c2p and p2c

    def score_mod(self, score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        if self.columns.ndim == 1:
            c2p_column = p2c_column = self.columns[q_idx - kv_idx]
        else:
            c2p_column, p2c_column = [x[b, h, q_idx, kv_idx] for x in self.columns.unbind()]
        if self.c2p is not None:
            score = score + self.c2p[b, h, q_idx, c2p_column]
        if self.p2c is not None:
            score = score + self.p2c[b, h, kv_idx, p2c_column]
        return score

    def dense(self, n_q: int, n_k: int) -> Tensor:
        if self.columns.ndim == 1:
            c2p_columns = p2c_columns = self.columns[pair_distances(n_q, n_k, self.columns.device)]
        else:
            c2p_columns, p2c_columns = self.columns.unbind()
        terms = []
        if self.c2p is not None:
            terms.append(_gather(self.c2p, c2p_columns))
        if self.p2c is not None:
            terms.append(_gather(self.p2c, p2c_columns.transpose(-1, -2)).transpose(2, 3))
        return sum(terms[1:], terms[0])


def tables(
    q: Tensor,
    k: Tensor,
    scale: float,
    embeddings: Tensor,
    positions: Buckets | Tensor,
    key_of: Projection | None,
    query_of: Projection | None,
) -> Tables | None:
    """`embeddings` has position 0 in its middle. A term without a projection is left out."""
    if key_of is None and query_of is None:
        return None
    span = embeddings.shape[0] // 2
    if isinstance(positions, Buckets):
        columns = (positions.by_distance + span).clamp(0, 2 * span - 1)
        if tracing.can_read(columns) and len(columns):  # a short text reaches few embeddings
            first, last = map(int, columns.aminmax())
            embeddings, columns = embeddings[first : last + 1], columns - first
    else:
        if positions.ndim not in (2, 3, 4):
            raise ValueError(f"relative_pos must have 2, 3 or 4 axes, not {positions.ndim}")
        pairs = positions.to(q.device, torch.long)
        pairs = pairs[:, None] if pairs.ndim == 3 else pairs[(None,) * (4 - pairs.ndim)]
        both = torch.stack([pairs, pairs if query_of is None else -pairs.transpose(2, 3)])
        columns = (both + span).clamp(0, 2 * span - 1).expand(2, *q.shape[:3], k.shape[2])

    c2p = None if key_of is None else _table(q, key_of(embeddings[None]) * scale)
    p2c = None if query_of is None else _table(k, query_of(embeddings[None]) * scale)
    return Tables(c2p, p2c, columns)


def visible_pairs(attention_mask: Tensor | Padding) -> Tensor | Padding:
    return attention_mask.bool() if isinstance(attention_mask, Tensor) else attention_mask


class Encoder:
    """Mixed into an encoder, to skip its n x n tensors while every layer is an adapter."""

    attention_class: type

    def buckets(self, queries: Tensor, keys: Tensor) -> Buckets:
        return Buckets(distances(queries.shape[-2], keys.shape[-2], queries.device))

    def get_attention_mask(self: Any, attention_mask: Tensor) -> Any:
        if attention_mask.ndim == 2 and self._is_converted():
            return Padding(attention_mask.bool(), hides_queries=True)
        return super().get_attention_mask(attention_mask)  # type: ignore[misc]

    def get_rel_pos(
        self: Any, hidden_states: Tensor, query_states: Any = None, relative_pos: Any = None
    ) -> Any:
        if self.relative_attention and relative_pos is None and self._is_converted():
            queries = hidden_states if query_states is None else query_states
            return self.buckets(queries, hidden_states)
        return super().get_rel_pos(hidden_states, query_states, relative_pos)  # type: ignore[misc]

    def _is_converted(self: Any) -> bool:
        return all(isinstance(x, self.attention_class) for x in attention_modules(self))


def _table(tokens: Tensor, projected: Tensor) -> Tensor:
    """Each of (batch, heads, n, size) times each of (1, embeddings, width), and spare columns."""
    batch, heads, n, _ = tokens.shape
    embeddings = split_heads(projected, heads)[0]
    # Rows that lie a power of two apart would all compete for the same cache sets.
    right = F.pad(embeddings, (0, 0, 0, (16 - embeddings.shape[1]) % 32)).transpose(1, 2)
    left = tokens.transpose(0, 1).reshape(heads, batch * n, -1)  # one product for the whole batch
    plain = tracing.can_read(left) and tracing.can_read(right)
    if plain and not (tracing.needs_grad(left, right) or torch.is_autocast_enabled("cpu")):
        # NumPy asks for huge pages. With torch's, page faults take as long as the product.
        memory = np.empty((*left.shape[:2], right.shape[2] * left.itemsize), np.uint8)
        products = torch.bmm(left, right, out=torch.from_numpy(memory).view(left.dtype))
    else:
        products = left @ right
    return products.view(heads, batch, n, products.shape[2]).transpose(0, 1)


def _gather(table: Tensor, columns: Tensor) -> Tensor:
    return table.gather(-1, columns.expand(*table.shape[:3], columns.shape[-1]))
