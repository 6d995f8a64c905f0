"""Packed sequences, (total tokens, heads, head size), each attending to itself.

Inference on the CPU reads the keys where they lie, in pages or packed. A call that torch must
follow, or one on a GPU, is a call of `attention` with a mask.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headwise import autograd, backends, masks
from headwise.compat.flash_attn._conventions import FlashArgs, Result, attend, check_heads, on_host
from headwise.core import arrays, problem, spans, tracing
from headwise.core.errors import DENSE_LIMIT, ShapeError, check_dense
from headwise.core.options import Options
from headwise.core.pages import Pages, Sequences, ranges
from headwise.core.sizes import MAX_TOKENS


def attend_packed(q: Tensor, k: Tensor, v: Tensor, cu_q: Any, cu_k: Any, args: FlashArgs) -> Result:
    if _is_inference(q, k, v, args):
        cu_q, cu_k = _boundaries(cu_q, cu_k, len(q), len(k))
        pages = Pages("k", cu_k[:-1, None].copy(), MAX_TOKENS, 0 * cu_k[1:], np.diff(cu_k))
        return _attend_in_place(q, k, v, cu_q, pages, args)
    slopes = args.slopes()
    # ALiBi goes by position, and a call has one offset.
    if not args.with_weights and (slopes is None or (slopes.ndim == 1 and _equal(cu_q, cu_k))):
        return attend(q, k, v, args, _mask(cu_q, cu_k, args), 0)
    return _attend_with_own_options(q, k, v, cu_q, cu_k, args)


@torch.compiler.disable
def attend_table(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Any, cu_k: Any, args: FlashArgs, block_table: Any
) -> Result:
    tracing.refuse_example_tracing("a varlen call with a block_table")
    cu_q, cu_k = _boundaries(cu_q, cu_k, len(q), MAX_TOKENS)
    table = on_host("block_table", block_table)
    pages = Pages("block_table", table, k.shape[1], 0 * cu_k[1:], np.diff(cu_k))
    return attend_pages(q, k, v, cu_q, pages.checked(min(len(k), len(v))), args)


def attend_pages(
    q: Tensor, k: Tensor, v: Tensor, cu_q: np.ndarray, pages: Pages, args: FlashArgs
) -> Result:
    if k.shape[1] != v.shape[1]:
        raise ShapeError(f"k has pages of {k.shape[1]} tokens, but v of {v.shape[1]}")
    if _is_inference(q, k, v, args):
        return _attend_in_place(q, k, v, cu_q, pages, args)
    slots = tuple(arrays.like(x, k) for x in pages.slots())
    cu_k = np.concatenate([[0], (pages.stops - pages.starts).clip(0).cumsum()])
    return attend_packed(q, k[slots], v[slots], cu_q, cu_k, args)


def _is_inference(q: Tensor, k: Tensor, v: Tensor, args: FlashArgs) -> bool:
    return autograd.is_direct(q, k, v, Options(dropout=args.dropout_p))


def _boundaries(cu_q: Any, cu_k: Any, n_q: int, n_k: int) -> tuple[np.ndarray, np.ndarray]:
    given = on_host("cu_seqlens_q", cu_q), on_host("cu_seqlens_k", cu_k)
    return spans.boundaries(*given, spans.place((n_q, n_k), 0, arrays.HOST))


def _attend_in_place(
    q: Tensor, k: Tensor, v: Tensor, cu_q: np.ndarray, pages: Pages, args: FlashArgs
) -> Result:
    check_heads(q, k)
    args.check_batch(len(cu_q) - 1)
    q, k, v = q.transpose(0, 1), k.transpose(-3, -2), v.transpose(-3, -2)
    call = q, k, v, Options(**args.scoring()), Sequences(cu_q, pages, args.reach())
    if not args.with_lse:
        return Result.of(backends.host.attention(*call))
    out, stats = backends.host.forward(problem.build_varlen(*call))
    return Result.of(out, stats.sum(-1))


def _mask(cu_q: Any, cu_k: Any, args: FlashArgs) -> masks.Mask:
    return masks._single("packed_window", cu_q, cu_k, numbers=args.reach())


def _equal(cu_q: Any, cu_k: Any) -> bool:
    if cu_q is cu_k:
        return True
    cu_q, cu_k = arrays.to_tensor(cu_q), arrays.to_tensor(cu_k)
    if not tracing.is_example_tracing():
        return torch.equal(cu_q, cu_k)
    message = "in a traced call with ALiBi, cu_seqlens_q must equal cu_seqlens_k"
    tracing.require(cu_q == cu_k, message)
    return True


@torch.compiler.disable
def _attend_with_own_options(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Any, cu_k: Any, args: FlashArgs
) -> Result:
    """For sequences that each have their own ALiBi, or return their own weights."""
    tracing.refuse_example_tracing("a varlen call with ALiBi or weights for each sequence")
    cu_q, cu_k = _boundaries(cu_q, cu_k, len(q), len(k))
    args.check_batch(len(cu_q) - 1)
    if args.with_weights or not q.is_cpu:  # Triton takes no score_mod
        return _attend_each(q, k, v, np.diff(cu_q), np.diff(cu_k), args)
    slopes, cap = args.slopes(), args.scoring()["softcap"]
    assert slopes is not None
    if slopes.shape[-1:] != (q.shape[1],) or slopes.ndim > 2:
        raise ShapeError(
            f"alibi_slopes has shape {tuple(slopes.shape)} but q has {q.shape[1]} heads"
        )
    entries, queries = ranges(cu_q[:-1], cu_q[1:])
    positions = torch.from_numpy(queries + (cu_k - cu_q)[entries + 1])
    falls = slopes.detach().expand(len(cu_q) - 1, -1)[entries].to(arrays.accumulation_dtype(q))

    def alibi(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        capped = score if cap is None else cap * torch.tanh(score / cap)  # softcap comes first
        return capped - falls[i, h] * torch.abs(positions[i] - j)

    plain = args._replace(alibi_slopes=None, softcap=0.0)
    return attend(q, k, v, plain, _mask(cu_q, cu_k, args), 0, alibi)


def _attend_each(
    q: Tensor, k: Tensor, v: Tensor, q_lengths: np.ndarray, k_lengths: np.ndarray, args: FlashArgs
) -> Result:
    dense = len(q_lengths), q.shape[1], int(q_lengths.max(initial=0)), int(k_lengths.max(initial=0))
    if args.with_weights:
        check_dense("the weights", dense, q.itemsize, DENSE_LIMIT, "Set return_attn_probs=False.")
    queries, keys, values = _split(q, q_lengths), _split(k, k_lengths), _split(v, k_lengths)
    mask, each = args.window(), args.for_each(len(q_lengths))
    parts = [attend(queries[i], keys[i], values[i], own, mask) for i, own in enumerate(each)]

    # Queries past the last sequence see no key.
    rest = attend(queries[-1], k[:0], v[:0], args._replace(alibi_slopes=None), None)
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
