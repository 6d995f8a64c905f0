"""Attention in operations that ONNX has, since no runtime knows our op. It is dense, as there.

Sizes may be symbols or traced tensors, so nothing here reads one, and masks are not lowered.
"""

import math
import operator
import sys
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from headwise.core import arrays, tracing
from headwise.core.errors import Unsupported
from headwise.core.mask import as_mask
from headwise.core.options import Options
from headwise.core.spans import UNBOUNDED, Rule, packed_reach


def is_exporting() -> bool:
    onnx = sys.modules.get("torch.onnx")
    return onnx is not None and tracing.is_intercepting() and onnx.is_in_onnx_export()


def attention(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """(out, lse)."""
    if options.score_mod is not None:
        raise Unsupported("a score_mod cannot be exported to ONNX; pass its term as bias=")

    def per_head(x: Any) -> Tensor:
        return _tensor(x, q).to(q.dtype)[..., None, None]

    q, k, v = (x if x.ndim > 2 else x[None] for x in (q, k, v))
    group = int(q.shape[-3]) // int(k.shape[-3])
    if group > 1:
        heads = torch.arange(int(q.shape[-3]), device=q.device) // group
        k, v = k.index_select(-3, heads), v.index_select(-3, heads)
    scale = int(q.shape[-1]) ** -0.5 if options.scale is None else options.scale
    scores = (q * scale) @ k.transpose(-1, -2)  # (..., heads, n_q, n_k)

    queries = torch.arange(q.shape[-2], device=q.device)[:, None]
    keys = torch.arange(k.shape[-2], device=q.device)
    offset = k.shape[-2] - q.shape[-2] if options.offset is None else options.offset
    positions = queries + _per_entry(offset, scores)
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if options.bias is not None:
        scores = scores + _tensor(options.bias, q).to(q.dtype)
    if options.alibi is not None:
        scores = scores - per_head(options.alibi) * (positions - keys).abs().to(q.dtype)
    if options.mask is not None:
        terms = [
            reduce(operator.and_, [_visible(x, scores, queries, positions, keys) for x in term])
            for term in as_mask(options.mask)._rules
        ]
        scores = scores.masked_fill(~reduce(operator.or_, terms), -math.inf)
    if options.sinks is not None:
        scores = torch.cat(
            [scores, torch.zeros_like(scores[..., :1]) + per_head(options.sinks)], -1
        )

    empty = scores.amax(-1, keepdim=True) == -math.inf
    weights = scores.softmax(-1).masked_fill(empty, 0)
    weights = weights if options.sinks is None else weights[..., :-1]
    if options.dropout:
        weights = torch.nn.functional.dropout(weights, options.dropout)
    out = weights @ v
    if 0 < q.stride(-3) < q.stride(-2):  # the kernels' layout, on which a `view` may rely
        out = out.transpose(-3, -2).contiguous().transpose(-3, -2)
    return out, scores.to(arrays.accumulation_dtype(q)).logsumexp(-1)


def _visible(rule: Rule, scores: Tensor, queries: Tensor, positions: Tensor, keys: Tensor) -> Any:
    given = [_tensor(x, scores) for x in rule.arrays]

    def per_key(x: Tensor) -> Tensor:
        return x if x.ndim == 1 else x[:, None, None] if scores.ndim > 3 else x[0]

    def in_window(ahead: Tensor, left: int, right: int) -> Tensor:
        return ahead <= right if left == UNBOUNDED else (ahead <= right) & (ahead >= -left)

    if rule.kind == "window":
        return in_window(keys - positions, *rule.numbers)
    if rule.kind in ("lengths", "prefix"):
        return keys < _per_entry((*rule.numbers, *given)[0], scores)
    if rule.kind == "padding":
        return per_key(given[0] != 0)
    if rule.kind == "array":
        return given[0]
    if rule.kind == "documents":
        ids, is_own = per_key(given[0]), positions == keys
        own_ids = (ids * is_own).sum(-1, keepdim=True)
        return (ids == own_ids) & (is_own.sum(-1, keepdim=True) > 0)
    if rule.kind in ("packed", "packed_window"):
        cu_q, cu_k = given[0].long(), given[-1].long()
        end = (queries >= cu_q).sum(-1, keepdim=True)  # of each query's sequence, in cu_q
        same = (end == (keys[:, None] >= cu_k).sum(-1)) & (keys < cu_k[-1])
        shift = torch.cat([cu_k - cu_q, cu_q[:1]])
        return same & in_window(keys - (queries + shift[end]), *packed_reach(rule))
    raise Unsupported(f"masks.{rule.kind} cannot be exported to ONNX; pass a boolean array")


def _per_entry(x: Any, scores: Tensor) -> Any:
    """A number, or one for each batch entry, against the scores."""
    if isinstance(x, (int, torch.SymInt)):
        return x
    return _tensor(x, scores).reshape((-1, 1, 1, 1) if scores.ndim > 3 else (1, 1))


def _tensor(x: Any, model: Tensor) -> Tensor:
    return x if isinstance(x, Tensor) else torch.as_tensor(x, device=model.device)
