"""The whole layer on the CPU kernels, projections included, for inference.

The layers come here when nothing could tell the difference: no gradient, tracing, autocast or
tensor subclass. Weights are read in place at each call, so they are never stale.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from headwise.backends.cpu import isa, layer_cache, projections
from headwise.backends.cpu.projections import Linear
from headwise.core import arrays, spans
from headwise.core.arrays import Array
from headwise.core.mask import Mask, as_mask
from headwise.core.options import Options
from headwise.functional import attention

# Batch entries run in groups whose q, k and v take about this much. The allocator then reuses their
# memory, where it would map new pages for larger arrays at each call.
_GROUP_BYTES = 24 * 2**20
_OPTIONS = frozenset(Options._fields)
# In multiply-adds. With less, finding the hidden keys costs more than it saves.
_MIN_SKIPPING_WORK = 2**24


def accepts(
    inputs: Sequence[Array],
    linears: Sequence[Linear],
    heads: Sequence[int],
    options: dict[str, Any],
) -> bool:
    """Whether to fuse. `inputs` are those of the first `linears`, and the last is the output's.

    The caller has checked that torch is not tracing. Wrong input is declined too, so that
    the ordinary path raises its usual errors.
    """
    dtype = inputs[0].dtype
    parts = [x for i, x in enumerate(inputs) if not i or x is not inputs[i - 1]]
    if options.get("backend", "auto") not in ("auto", "cpu"):
        return False
    for weight, bias, _, first in linears:
        if not first:  # the others are rows of the same packed weight
            parts += (weight,) if bias is None else (weight, bias)
    if not (_are_plain(parts, dtype) and projections.beats_library(dtype)):
        return False
    for weight, bias, features, first in linears:
        shape = weight.shape
        if len(shape) != 2 or not 0 <= first < first + features <= shape[0] or not shape[1]:
            return False
        if bias is not None and bias.shape != shape[:1]:
            return False
    for index, x in enumerate(inputs):
        shape, (weight, _, features, _) = x.shape, linears[index]
        if len(shape) < 2 or 0 in shape or shape[-1] != weight.shape[1] or features % heads[index]:
            return False
    if linears[2].features // heads[2] * heads[0] != linears[3].weight.shape[1]:
        return False
    # For a few tokens, weights stored as (in, out) would be transposed only to be read once.
    steps, tokens = arrays.strides(linears[0].weight), math.prod(inputs[0].shape[:-1])
    return steps[1] <= steps[0] or tokens > isa.current().few_tokens or dtype.itemsize == 2


def attention_layer(
    inputs: Sequence[Array],
    linears: Sequence[Linear],
    heads: Sequence[int],
    options: dict[str, Any],
) -> Any:
    """Project the (query, key, value) `inputs` that `accepts` passed, attend, project again."""
    query, key, value = inputs
    if query is key is value and query.dtype.itemsize == 4 and _OPTIONS.issuperset(options):
        out = layer_cache.self_attention(_contiguous(query), linears, heads, Options(**options))
        if out is not None:
            return out
    batch, seen, size = len(query), None, len(query)
    if query.ndim == key.ndim == 3 and batch == len(key):
        scores = batch, heads[0], query.shape[1], key.shape[1]
        entry_bytes = 4 * (scores[2] * linears[0].features + 2 * scores[3] * linears[1].features)
        size = max(1, _GROUP_BYTES // entry_bytes) if batch > 1 and _can_split(options) else batch
        skipping_work = batch * scores[3] * key.shape[2] * linears[1].features
        if options.get("mask") is not None and (size < batch or skipping_work > _MIN_SKIPPING_WORK):
            seen = _seen_keys(options, scores)
    if size >= batch:
        result = attention(*project_heads(inputs, linears, heads, seen), **options)
        if options.get("return_lse"):
            return project_output(result[0], linears[3]), result[1]
        return project_output(result, linears[3])

    size = math.ceil(batch / math.ceil(batch / size))
    out = arrays.empty(
        query, (*query.shape[:2], linears[3].features), arrays.accumulation_dtype(query)
    )
    for part in (slice(start, start + size) for start in range(0, batch, size)):
        cut = {id(x): x[part] for x in inputs}
        own = dict(options, mask=options["mask"]._entries(part)) if seen is not None else options
        qkv = project_heads(
            [cut[id(x)] for x in inputs], linears, heads, None if seen is None else seen[part]
        )
        _project_output(attention(*qkv, **own), linears[3], out[part])
        del qkv  # before the next group's are allocated
    return arrays.cast(out, query.dtype)


def project_heads(
    inputs: Sequence[Array], linears: Sequence[Linear], heads: Sequence[int], seen: Any = None
) -> list[Array]:
    """q, and k and v if given, as (..., heads, tokens, size). Those of one input share a launch."""
    dtype, outs, start = arrays.accumulation_dtype(inputs[0]), [], 0
    for index, x in enumerate(inputs):
        *lead, n, _ = x.shape
        shape = *lead, heads[index], n, linears[index].features // heads[index]
        outs.append(arrays.empty_tokens_first(x, shape, dtype))
        if index + 1 == len(inputs) or inputs[index + 1] is not x:
            same = slice(start, start := index + 1)
            needed: Any = () if seen is None else (None, seen, seen)[same]
            projections.project(
                _contiguous(x), math.prod(lead) * n, linears[same], outs[same], needed
            )
    return outs if inputs[0].dtype == dtype else [arrays.cast(x, inputs[0].dtype) for x in outs]


def project_output(z: Array, linear: Linear) -> Array:
    """Merge the heads of (..., heads, tokens, size), and project them."""
    (*lead, heads, n, d), weight = z.shape, linear.weight
    if heads * d != weight.shape[1] or not _are_plain([z], weight.dtype):  # as if an option learns
        out = z.swapaxes(-3, -2).reshape(*lead, n, heads * d) @ weight.T
        return out if linear.bias is None else out + linear.bias
    out = arrays.empty(z, (*lead, n, linear.features), arrays.accumulation_dtype(z))
    _project_output(z, linear, out)
    return arrays.cast(out, z.dtype)


def _project_output(z: Array, linear: Linear, out: Array) -> None:
    merged = _contiguous(z.swapaxes(-3, -2))
    projections.project(merged, math.prod(out.shape[:-1]), [linear], [out])


def _contiguous(x: Array) -> Array:
    if isinstance(x, np.ndarray):
        return np.ascontiguousarray(x)
    return x if x.is_contiguous() else arrays.in_storage(x).contiguous()


def _are_plain(parts: Sequence[Array], dtype: Any) -> bool:
    if isinstance(dtype, np.dtype):
        return dtype.isnative and all(type(x) is np.ndarray and x.dtype == dtype for x in parts)
    torch = sys.modules["torch"]
    if torch.is_autocast_enabled("cpu") or torch._C._is_torch_function_mode_enabled():
        return False
    plain = torch.Tensor, torch.nn.Parameter
    strided, grad_mode = torch.strided, torch.is_grad_enabled()
    for x in parts:
        if type(x) not in plain or x.dtype is not dtype or not x.is_cpu or x.layout is not strided:
            return False
        if x.is_nested or x.is_neg() or (grad_mode and x.requires_grad):
            return False
    return True


def _can_split(options: dict[str, Any]) -> bool:
    """Whether a part of the batch takes the same options, but for its part of the mask."""
    if options.get("dropout") or options.get("return_lse"):
        return False
    if not isinstance(options.get("mask"), Mask | None):
        return False
    return all(
        x._has_entries() if isinstance(x, Mask) else x is None or isinstance(x, int | float | str)
        for x in options.values()
    )


def _seen_keys(options: dict[str, Any], scores: tuple[int, ...]) -> np.ndarray:
    """(batch, n_k), and False only where no query sees the key."""
    offset, (batch, _, _, n_k) = options.get("offset"), scores
    terms = as_mask(options["mask"])._lower(
        spans.place(scores, offset, arrays.HOST), offset is not None
    )
    keys, seen = np.arange(n_k), np.full((batch, 1, 1, n_k), not terms)
    for term in terms:
        sees = term.start < term.stop
        first = np.where(sees, term.start, n_k).min(-2, keepdims=True)
        shown = (first <= keys) & (keys < np.where(sees, term.stop, 0).max(-2, keepdims=True))
        for array in term.arrays:
            array = array[(None,) * (4 - array.ndim)]
            shown = shown & arrays.to_numpy(arrays.in_storage(array).any(2).any(1))[:, None, None]
        seen |= shown
    return seen[:, 0, 0]
