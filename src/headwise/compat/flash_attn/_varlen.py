"""Packed sequences, (total tokens, heads, head size), each attending to itself."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headwise import masks
from headwise.compat.flash_attn._conventions import FlashArgs, Result, attend
from headwise.compat.flash_attn._pages import Pages, on_host
from headwise.core import arrays, spans, tracing
from headwise.core.errors import DENSE_LIMIT, check_dense
from headwise.core.sizes import MAX_TOKENS


def single_mask(cu_q: Tensor, cu_k: Tensor, args: FlashArgs) -> tuple[Any, int | None] | None:
    """The mask and offset with which one call serves every sequence, if there are any."""
    (left, right), slopes = args.window_bounds(), args.slopes()
    if args.with_lse and args.dropout_p:  # the weights are returned per sequence
        return None
    if slopes is None and left is None and right in (None, 0):
        return masks.packed(cu_q, cu_k, causal=right == 0), None
    # Windows and ALiBi go by position, and one offset must then serve every sequence.
    if (slopes is None or slopes.ndim == 1) and (cu_q is cu_k or _equal(cu_q, cu_k)):
        return args.window(masks.packed(cu_q, cu_k)), 0
    return None


def _equal(cu_q: Tensor, cu_k: Tensor) -> bool:
    cu_q, cu_k = arrays.to_tensor(cu_q), arrays.to_tensor(cu_k)
    if not tracing.is_recording():
        return torch.equal(cu_q, cu_k)
    message = "in a traced call with a window or ALiBi, cu_seqlens_q must equal cu_seqlens_k"
    tracing.require(cu_q == cu_k, message)
    return True


@torch.compiler.disable
def attend_each(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    args: FlashArgs,
    block_table: Tensor | None,
) -> Result:
    tracing.refuse_recording("a varlen call that takes one kernel call for each sequence")
    bounds = on_host("cu_seqlens_q", cu_q), on_host("cu_seqlens_k", cu_k)
    n_k = len(k) if block_table is None else MAX_TOKENS
    masks.packed(*bounds)._lower(spans.place((len(q), n_k), 0, arrays.HOST), True)  # checks them
    q_lengths, k_lengths = map(np.diff, bounds)
    each = args.for_each(len(q_lengths))
    if args.with_lse and args.dropout_p:
        dense = len(each), q.shape[1], int(q_lengths.max(initial=0)), int(k_lengths.max(initial=0))
        check_dense("the weights", dense, q.itemsize, DENSE_LIMIT, "Set return_attn_probs=False.")

    if block_table is None:
        keys, values = iter(_split(k, k_lengths)), iter(_split(v, k_lengths))
    else:
        pages = Pages("block_table", on_host("block_table", block_table), k.shape[1], k_lengths)
        pages.check(min(len(k), len(v)))
        keys, values = (map(partial(pages.read, x), range(len(each))) for x in (k, v))
    queries, mask = _split(q, q_lengths), args.window()
    parts = [attend(queries[i], next(keys), next(values), own, mask) for i, own in enumerate(each)]

    # Queries past the last sequence see no key.
    no_k, no_v = (x[:0] if block_table is None else x[:0].flatten(0, 1) for x in (k, v))
    rest = attend(queries[-1], no_k, no_v, args._replace(alibi_slopes=None), None)
    out = torch.cat([part.out for part in (*parts, rest)])
    if not args.with_lse:
        return Result(out)
    weights = None
    if args.dropout_p and parts:
        room = [(0, dense[3] - p.weights.shape[2], 0, dense[2] - p.weights.shape[1]) for p in parts]
        weights = torch.stack([F.pad(p.weights, pad) for p, pad in zip(parts, room, strict=True)])
    return Result(out, torch.cat([part.lse for part in (*parts, rest)], -1), weights)


def _split(x: Tensor, lengths: np.ndarray) -> tuple[Tensor, ...]:
    """The sequences, and last whatever follows them."""
    return x.split([*lengths.tolist(), len(x) - int(lengths.sum())])
