"""Attention in operations that ONNX has, since no runtime knows our op. It is dense, as there.

Sizes may be symbols or traced tensors, so nothing here reads one, and masks are not lowered.
"""

import operator
import sys
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from headwise import dense
from headwise.core import tracing
from headwise.core.errors import Unsupported
from headwise.core.mask import as_mask
from headwise.core.mask_kinds import KINDS, Indices
from headwise.core.options import Options


def is_exporting() -> bool:
    onnx = sys.modules.get("torch.onnx")
    return onnx is not None and tracing.is_intercepting() and onnx.is_in_onnx_export()


def attention(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """(out, lse)."""
    if options.score_mod is not None:
        raise Unsupported("a score_mod cannot be exported to ONNX; pass its term as bias=")

    def tensor(x: Any) -> Tensor:
        return x if isinstance(x, Tensor) else torch.as_tensor(x, device=q.device)

    def per_head(x: Any) -> Tensor:
        return tensor(x).to(q.dtype)[..., None, None]

    q, k, v = (x if x.ndim > 2 else x[None] for x in (q, k, v))
    queries = torch.arange(q.shape[-2], device=q.device)[:, None]
    keys = torch.arange(k.shape[-2], device=q.device)
    at = Indices(queries, queries, keys, has_batch=max(q.ndim, k.ndim) > 3)
    offset = k.shape[-2] - q.shape[-2] if options.offset is None else options.offset
    offset = offset if isinstance(offset, (int, torch.SymInt)) else at.per_entry(tensor(offset))
    at = at._replace(positions=queries + offset)

    bias, visible = None if options.bias is None else tensor(options.bias), None
    if options.alibi is not None:
        penalty = per_head(options.alibi) * (at.positions - keys).abs().to(q.dtype)
        bias = -penalty if bias is None else bias - penalty
    if options.mask is not None:
        terms = [
            reduce(operator.and_, [KINDS[rule.kind].written_out(rule, at) for rule in term])
            for term in as_mask(options.mask)._with_arrays(tensor)._rules
        ]
        visible = reduce(operator.or_, terms)
    result = dense.attention(
        q,
        k,
        v,
        int(q.shape[-1]) ** -0.5 if options.scale is None else options.scale,
        visible=visible,
        softcap=options.softcap,
        bias=bias,
        sinks=None if options.sinks is None else per_head(options.sinks),
        dropout=partial(F.dropout, p=options.dropout) if options.dropout else None,
    )
    out = result.out
    if 0 < q.stride(-3) < q.stride(-2):  # the kernels' layout, on which a `view` may rely
        out = out.transpose(-3, -2).contiguous().transpose(-3, -2)
    return out, result.lse()
