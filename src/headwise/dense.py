"""Attention in torch operations, with the n x n weights, for whatever cannot use the kernels.

Autograd can differentiate it to any order, and a tracer can record it: it reads no size but the
numbers of heads. `reference.py` is the same computation, written to be read and to test against.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from headwise.core import tracing


class Result(NamedTuple):
    out: Tensor  # (..., heads, n_q, d_v)
    weights: Tensor  # (..., heads, n_q, n_k), after dropout
    logits: Tensor  # what the softmax took: sinks come last, and a fully masked row holds zeros
    empty: Tensor | None  # (..., heads, n_q, 1): the fully masked rows, unless there is none

    def lse(self) -> Tensor:
        logits = self.logits.to(torch.promote_types(self.logits.dtype, torch.float32))
        row_max = _row_max(logits)  # or else a huge bias would swallow the sum, and its gradient
        lse = row_max + (logits - row_max).exp().sum(-1, keepdim=True).log()
        return (lse if self.empty is None else lse.masked_fill(self.empty, -math.inf))[..., 0]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    *,
    visible: Tensor | None = None,
    finite_mask: bool = False,
    score_mod: Callable[[Tensor, Tensor | None], Tensor] | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: Callable[[Tensor], Tensor] | None = None,
    is_finite: bool = False,
) -> Result:
    """As `headwise.attention`, but a query that sees a NaN or an infinity gets only NaN.

    Args:
        visible, bias: They broadcast to the scores, (..., heads, n_q, n_k).
        finite_mask: Hide a key with the lowest finite score, as some models do. No further care is
            then taken, so a query that sees no key averages all the values.
        score_mod: From all the scaled scores, and `visible`, to new scores.
        sinks: It broadcasts to (..., heads, 1, 1).
        dropout: From the weights to those that multiply the values.
        is_finite: Whether the caller knows that q, k and v are.
    """
    bias = None if bias is None else bias.to(q.dtype)
    if not finite_mask and bias is not None and _may_hide(bias):
        visible = _both(visible, bias != -math.inf)
    hides = not finite_mask and (visible is not None or score_mod is not None)
    nan_scores = None
    if hides and not (is_finite or _are_known_finite(q, k, v)):
        q, k, v, nan_scores = _without_non_finite(q, k, v)

    scores = _by_kv_head(q * scale, k.transpose(-1, -2))
    if score_mod is not None:
        scores = score_mod(scores, visible)
        visible = _both(visible, scores != -math.inf)
        scores = torch.where(visible, scores, 0)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    for term in bias, nan_scores:
        scores = scores if term is None else scores + term
    hidden_score = torch.finfo(scores.dtype).min if finite_mask else -math.inf
    logits = scores if visible is None else torch.where(visible, scores, hidden_score)
    if sinks is not None:
        column = torch.zeros_like(logits[..., :1].sum(-1, keepdim=True)) + sinks.to(logits.dtype)
        logits = torch.cat([logits, column], -1)

    may_be_empty = hides or (not finite_mask and bias is not None)  # a huge bias can overflow
    empty = _row_max(logits) == -math.inf if may_be_empty else None
    if empty is None or (tracing.can_read(empty) and not empty.any()):
        empty, weights = None, logits.softmax(-1)
    else:
        logits = logits.masked_fill(empty, 0)
        weights = logits.softmax(-1).masked_fill(empty, 0)
    weights = weights if sinks is None else weights[..., :-1]
    if nan_scores is not None and visible is not None and weights.requires_grad:
        weights = torch.where(visible, weights, 0)  # a row of NaN must not reach every dV
    weights = weights if dropout is None else dropout(weights)
    return Result(_by_kv_head(weights, v), weights, logits, empty)


def _both(visible: Tensor | None, shown: Tensor) -> Tensor:
    return shown if visible is None else visible & shown


def _may_hide(bias: Tensor) -> bool:
    return not (tracing.can_read(bias) and bias.numel() and bias.detach().min() > -math.inf)


def _row_max(logits: Tensor) -> Tensor:
    if type(logits.shape[-1]) is int and logits.shape[-1] == 0:
        return logits.new_full((*logits.shape[:-1], 1), -math.inf)
    return logits.detach().amax(-1, keepdim=True)


def _by_kv_head(x: Tensor, y: Tensor) -> Tensor:
    """x @ y, where each head of y serves a group of x's, as in GQA, and is not repeated."""
    heads, kv_heads = int(x.shape[-3]), int(y.shape[-3])
    if heads == kv_heads:
        return x @ y
    product = x.reshape(*x.shape[:-3], kv_heads, heads // kv_heads * x.shape[-2], x.shape[-1]) @ y
    return product.reshape(*product.shape[:-3], heads, x.shape[-2], y.shape[-1])


def _are_known_finite(*tensors: Tensor) -> bool:
    return all(tracing.can_read(x) and x.detach().sum().isfinite() for x in tensors)


def _without_non_finite(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """q, k and v with 0 for each NaN and infinity, and a term that is NaN at their tokens' scores.

    The mask removes that term where it hides a pair. From a product it could not: 0 * NaN is NaN.
    """
    cleaned, marks = [], []
    for x in q, k, v:
        finite = x.abs() < math.inf
        cleaned.append(torch.where(finite, x, 0))
        marks.append(torch.where(finite, 0.0, math.nan).to(x.dtype).sum(-1, keepdim=True))
    of_keys = (marks[1] + marks[2]).transpose(-1, -2)  # (..., kv_heads, 1, n_k)
    heads, kv_heads = int(q.shape[-3]), int(k.shape[-3])
    if heads != kv_heads:
        of_keys = of_keys.index_select(
            -3, torch.arange(heads, device=q.device) // (heads // kv_heads)
        )
    return cleaned[0], cleaned[1], cleaned[2], marks[0] + of_keys
