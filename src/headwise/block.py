"""Running a layer or a whole block from its weights, which `core.blocks` names.

The CPU kernels take a call when nothing could tell the difference: no gradient, tracing, autocast
or tensor subclass. They read the weights in place at each call, so those are never stale.
"""

import math
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from headwise.backends import Weights, host
from headwise.core import arrays, spans, torch_internals, tracing
from headwise.core.arrays import Array, cast, like
from headwise.core.blocks import Attention, AttentionCall, Linear
from headwise.core.errors import Unsupported
from headwise.core.mask import Mask, as_mask
from headwise.core.options import Options
from headwise.functional import attention

_PLANNED_OPTIONS = frozenset(Options._fields) - {"score_mod"}
# In multiply-adds. With less, finding the hidden keys costs more than it saves.
_MIN_SKIPPING_WORK = 2**24
_requires_grad = attrgetter("requires_grad")


def attention_layer(
    layer: Attention,
    query: Array,
    key: Array | None,
    value: Array | None,
    options: dict[str, Any],
    attend: Callable[..., Any] = attention,
) -> Any:
    """Project the inputs, split them into heads, attend, merge the heads, and project again.

    Args:
        query, key, value: (..., tokens, width).
        options: Those of `attention`.
        attend: Runs in place of `attention`. If it has keys and values of its own, leave `key`
            and `value` None, and it gets None for k and v.
    """
    if attend is attention and may_use_kernels(query, layer[:4]):
        try:
            return _layer_as_one_plan(layer, query, key, value, options)
        except Unsupported:
            pass
    k = v = None
    if key is None:
        (q,) = project(query, layer.q)
    elif key is not value:
        (q,), (k,), (v,) = project(query, layer.q), project(key, layer.k), project(value, layer.v)
    elif key is not query:
        (q,), (k, v) = project(query, layer.q), project(key, layer.k, layer.v)
    else:
        q, k, v = project(query, layer.q, layer.k, layer.v)
    if key is not None:
        k, v = split_heads(k, layer.kv_heads), split_heads(v, layer.kv_heads)
    result = attend(split_heads(q, layer.heads), k, v, **options)
    z, *lse = result if options.get("return_lse") else (result,)  # (..., heads, n_q, d_v)
    (out,) = project(merge_heads(z), layer.out)
    return (out, *lse) if lse else out


def split_heads(x: Array, heads: int) -> Array:
    """(..., n, h*d) -> (..., h, n, d)."""
    *lead, n, width = x.shape
    return x.reshape(*lead, n, heads, width // heads).swapaxes(-3, -2)


def merge_heads(x: Array) -> Array:
    """(..., h, n, d) -> (..., n, h*d)."""
    *lead, heads, n, d = x.shape
    return x.swapaxes(-3, -2).reshape(*lead, n, heads * d)


def project(x: Array, *linears: Linear | Callable[[Array], Array]) -> list[Array]:
    """Up to three projections of one input, on the kernels if they can take them."""
    if may_use_kernels(x, linears):
        try:
            return project_on_kernels(host.read_weights(linears), x)
        except Unsupported:
            pass
    if len(linears) > 1 and _are_packed(linears):
        parts: Any = linears
        joined = project_in_library(x, parts[0]._replace(stop=parts[-1].stop))
        return list(joined.split([part.stop - part.first for part in parts], -1))
    return [project_in_library(x, linear) for linear in linears]


def project_on_kernels(weights: Weights, x: Array) -> list[Array]:
    """Raises Unsupported if they cannot take it."""
    check_call(weights, x)
    contiguous = np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x.contiguous()
    return host.project(weights, contiguous)


def run(
    weights: Weights, x: Array, calls: Sequence[AttentionCall], real: np.ndarray | None = None
) -> Array:
    """A block or a layer as one plan. See `HostBackend.run_block`.

    Raises:
        Unsupported: The kernels cannot take this call. Nothing has been written.
    """
    others = []
    for options, rope, cached, context, _ in calls:
        others += [*(rope or ()), *context, *(cached or ())[:2]]
        if options.dropout or options.score_mod is not None:
            raise Unsupported("dropout or a score_mod")
        others += [option for option in options[2:] if arrays.is_tensor(option)]
    check_call(weights, x, *others)
    if x.ndim != 3:
        raise Unsupported("an input that is not (batch, tokens, width)")
    return host.run_block(weights, x, calls, real)


def check_call(weights: Weights, x: Array, *others: Array) -> None:
    """Raise Unsupported unless the kernels can, and should, take x and these other float arrays."""
    if type(x.dtype) is not type(weights.dtype) or x.dtype != weights.dtype:
        raise Unsupported("an input whose dtype is not the weights'")
    if isinstance(x, np.ndarray):
        if any(type(array) is not np.ndarray for array in (x, *others)):
            raise Unsupported("arrays of two libraries")
    else:
        _check_tensors(weights, x, *others)
    tokens = math.prod(x.shape[:-1])
    if not tokens or not x.ndim:
        raise Unsupported("an empty input")
    if not host.multiplies_faster(x.dtype, tokens):
        raise Unsupported("many tokens, on a CPU whose matrix unit torch uses")


def _check_tensors(weights: Weights, *tensors: Any) -> None:
    torch = sys.modules["torch"]
    if reason := torch_internals.why_unreadable(*tensors):
        raise Unsupported(reason)
    for x in tensors:
        if not (isinstance(x, torch.Tensor) and x.is_cpu and x.is_floating_point()):
            raise Unsupported("an input that is not a float tensor on the CPU")
    if torch.is_grad_enabled() and any(map(_requires_grad, (*tensors, *weights.arrays))):
        raise Unsupported("gradients are on; call the model under torch.no_grad()")
    if torch.is_autocast_enabled("cpu"):
        raise Unsupported("autocast")
    if torch_internals.has_function_mode():
        raise Unsupported("a TorchFunctionMode, such as torch.set_default_device makes")


def may_use_kernels(x: Array, linears: Sequence[Any]) -> bool:
    """A quick test, so that tracing, training and other devices pay nothing for the full one."""
    if torch_internals.is_intercepting():
        return False
    for linear in linears:
        if type(linear) is not Linear:
            return False
    if type(x) is np.ndarray:
        return True
    return arrays.is_tensor(x) and x.is_cpu and not tracing.needs_grad(x, linears[0].weight)


def _layer_as_one_plan(
    layer: Attention, query: Array, key: Array, value: Array, options: dict[str, Any]
) -> Array:
    if key is None or not _PLANNED_OPTIONS.issuperset(options):
        raise Unsupported("an option that a plan does not take")
    weights = host.read_weights(layer)
    context = (key, value) if key is not value else () if key is query else (key,)
    for x in context:
        alike = type(x) is type(query) and x.dtype == query.dtype
        if not alike or x.ndim != 3 or 0 in x.shape or len(x) != len(query):
            raise Unsupported("a context that is not like the queries' input")
    given, seen = Options(**options), None
    if isinstance(given.mask, Mask) and query.ndim == 3 and 0 not in query.shape:
        batch, n_k, width = key.shape
        if batch * n_k * width * width > _MIN_SKIPPING_WORK:
            seen = _seen_keys(given, (batch, layer.heads, query.shape[1], n_k))
    return run(weights, query, [AttentionCall(given, context=context, seen_keys=seen)])


def _seen_keys(options: Options, scores: tuple[int, ...]) -> np.ndarray | None:
    """(batch, n_k), and False only where no query sees the key. None if there is little to skip."""
    batch, _, _, n_k = scores
    frame = spans.place(scores, options.offset, arrays.HOST)
    terms = as_mask(options.mask)._lower(frame, options.offset is not None)
    keys, seen = np.arange(n_k), np.full((batch, 1, 1, n_k), not terms)
    for term in terms:
        sees = term.start < term.stop
        first = np.where(sees, term.start, n_k).min(-2, keepdims=True)
        seen |= (first <= keys) & (keys < np.where(sees, term.stop, 0).max(-2, keepdims=True))
    return seen[:, 0, 0] if 0 < seen.mean() < 0.95 else None


def _are_packed(linears: Sequence[Any]) -> bool:
    """Whether they are neighbouring parts of one tensor, so that one product serves them."""
    for before, linear in zip(linears, linears[1:]):  # noqa: B905, RUF007  Dynamo lacks pairwise
        if not (isinstance(before, Linear) and isinstance(linear, Linear)):
            return False
        if linear.weight is not before.weight or linear.bias is not before.bias:
            return False
        if linear.first != before.stop or not arrays.is_tensor(linear.weight):
            return False
    return True


def project_in_library(x: Array, linear: Linear | Callable[[Array], Array]) -> Array:
    if not isinstance(linear, Linear):
        return linear(x)
    weight, bias = linear.weight, linear.bias
    if linear.transposed:  # as `Projections` holds them, to be used in x's library and dtype
        y = x @ cast(like(weight, x), x.dtype)
        return y if bias is None else y + cast(like(bias, x), y.dtype)
    if linear.stop is not None and linear.stop - linear.first != weight.shape[0]:
        weight = weight[linear.first : linear.stop]
        bias = None if bias is None else bias[linear.first : linear.stop]
    return sys.modules["torch"].nn.functional.linear(x, weight, bias)
