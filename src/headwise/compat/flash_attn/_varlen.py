"""Sequences laid end to end, (total tokens, heads, head size), each attending to itself."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headwise import masks
from headwise.compat.flash_attn._conventions import Result, Settings, attend
from headwise.compat.flash_attn._pages import Pages, on_host
from headwise.core import arrays, spans
from headwise.core.errors import DENSE_LIMIT, check_dense


def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    settings: Settings,
    block_table: Tensor | None,
) -> Result:
    """One call where a mask can say it all, and otherwise one for each sequence."""
    left, right = settings.reach()
    slopes, with_weights = settings.alibi_slopes, settings.with_lse and settings.dropout_p
    if block_table is None and not with_weights:
        if slopes is None and left is None and right in (None, 0):
            return attend(q, k, v, settings, masks.packed(cu_q, cu_k, causal=right == 0))
        # Windows and ALiBi go by position, and one offset must then serve every sequence.
        if (slopes is None or slopes.ndim == 1) and (cu_q is cu_k or _equal(cu_q, cu_k)):
            return attend(q, k, v, settings, settings.window(masks.packed(cu_q, cu_k)), offset=0)
    return _attend_one_by_one(q, k, v, cu_q, cu_k, settings, block_table)


def _equal(cu_q: Tensor, cu_k: Tensor) -> bool:
    return torch.equal(arrays.to_tensor(cu_q), arrays.to_tensor(cu_k))


@torch.compiler.disable
def _attend_one_by_one(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    settings: Settings,
    block_table: Tensor | None,
) -> Result:
    bounds = on_host("cu_seqlens_q", cu_q), on_host("cu_seqlens_k", cu_k)
    n_k = len(k) if block_table is None else spans.MAX_TOKENS
    masks.packed(*bounds)._lower(spans.place((len(q), n_k), 0, arrays.HOST), True)  # checks them
    q_lengths, k_lengths = map(np.diff, bounds)
    each = settings.for_each(len(q_lengths))
    if settings.with_lse and settings.dropout_p:
        dense = len(each), q.shape[1], int(q_lengths.max(initial=0)), int(k_lengths.max(initial=0))
        check_dense("the weights", dense, q.itemsize, DENSE_LIMIT, "Leave return_attn_probs off.")

    if block_table is None:
        keys, values = iter(_split(k, k_lengths)), iter(_split(v, k_lengths))
    else:
        pages = Pages("block_table", on_host("block_table", block_table), k.shape[1], k_lengths)
        pages.check(min(len(k), len(v)))
        keys, values = (map(partial(pages.read, x), range(len(each))) for x in (k, v))
    queries, mask = _split(q, q_lengths), settings.window()
    parts = [attend(queries[i], next(keys), next(values), own, mask) for i, own in enumerate(each)]

    # Queries past the last sequence see no key.
    no_k, no_v = (x[:0] if block_table is None else x[:0].flatten(0, 1) for x in (k, v))
    rest = attend(queries[-1], no_k, no_v, settings._replace(alibi_slopes=None), None)
    out = torch.cat([part.out for part in (*parts, rest)])
    if not settings.with_lse:
        return Result(out)
    weights = None
    if settings.dropout_p and parts:
        room = [(0, dense[3] - p.weights.shape[2], 0, dense[2] - p.weights.shape[1]) for p in parts]
        weights = torch.stack([F.pad(p.weights, pad) for p, pad in zip(parts, room, strict=True)])
    return Result(out, torch.cat([part.lse for part in (*parts, rest)], -1), weights)


def _split(x: Tensor, lengths: np.ndarray) -> tuple[Tensor, ...]:
    """The sequences, and last whatever follows them."""
    return x.split([*lengths.tolist(), len(x) - int(lengths.sum())])
