"""What runs in place of torch's attention functions under `install`."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from headwise import block, masks
from headwise.core import torch_internals, tracing
from headwise.core.arrays import unexpanded
from headwise.core.blocks import Attention, Linear
from headwise.core.errors import ShapeError, Unsupported
from headwise.takeover import routing, sdpa, usage
from headwise.takeover.routing import length
from headwise.takeover.sdpa import SdpaCall

TORCH_SDPA = torch_internals.composite_sdpa()


def scaled_dot_product(*args: Any, **kwargs: Any) -> Tensor:
    call = SdpaCall(*args, **kwargs)
    described = call.describe()
    if routing.is_small(args[0], described[2]):  # here every microsecond shows
        start, out = perf_counter(), TORCH_SDPA(*args, **kwargs)
        routing.record(described, routing.TOO_SMALL, perf_counter() - start)
        return out
    reason = routing.why_torch(*args[:3], versus_sdpa=True, installed=True)
    theirs = partial(TORCH_SDPA, *args, **kwargs)
    return routing.either(partial(sdpa.run, call), theirs, reason, described)


def native_multihead(original: Callable[..., Any], keyset: Any, *args: Any) -> Any:
    """The whole layer, for inference. The dispatcher leaves out the last arguments at default."""
    (query, key, value, width, heads), parameters = args[:5], list(args[5:9])
    mask, need_weights, _, mask_type = args[9:] + (None, True, True, None)[len(args) - 9 :]

    def ours() -> tuple[Tensor, None]:
        try:
            if query.is_nested:
                return _nested_layer(query, heads, parameters), None
            return _layer([query, key, value], heads, parameters, _visible(mask, mask_type)), None
        except ShapeError as error:
            raise Unsupported(*error.args) from error

    keys, inputs = length(key, 1), [query, key, value]
    if query.is_nested and query is key is value and mask is None:
        inputs = [query.values().view(-1, width)] * 3
    # The projections are ours too, and count as so many more keys.
    settings: Any = {"keys": keys + 2 * width, "head_size": width // heads, "versus_sdpa": True}
    reason = routing.why_torch(*inputs, *parameters, **settings, installed=True)
    kind = "padding" if query.is_nested or mask_type == 1 else "" if mask is None else "boolean"
    theirs, call = partial(original, keyset, *args), ("MultiheadAttention", query, keys, kind)
    return routing.either(ours, theirs, routing.WEIGHTS if need_weights else reason, call)


def multihead_forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Off the fast path it calls SDPA, unless it returns weights. Those calls are only counted."""
    if tracing.is_intercepting() or not usage.readers:
        return original(*args, **kwargs)
    start = perf_counter()
    out, weights = original(*args, **kwargs)
    if weights is not None and type(out) is Tensor and out.is_cpu:
        masked = kwargs.get("attn_mask") is not None or kwargs.get("key_padding_mask") is not None
        call = "MultiheadAttention", out, weights.shape[-1], "given" if masked else ""
        routing.record(call, routing.WEIGHTS, perf_counter() - start)
    return out, weights


def flex_attention(
    original: Callable[..., Any],
    query: Any,
    key: Any,
    value: Any,
    score_mod: Any = None,
    block_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    theirs = partial(original, query, key, value, score_mod, block_mask, *args, **kwargs)
    if not _on_cpu(query, key, value):
        return theirs()
    from headwise.compat import flex_attention as drop_in

    def ours() -> Any:
        try:
            # Unless it is compiled, torch's goes by `mask_mod` alone, and ignores the block lists.
            mask = drop_in._as_mask(block_mask, query, key, tracing.is_dynamo_tracing())
            result = drop_in._attend(query, key, value, score_mod, mask, *args, **kwargs)
        except ShapeError as error:
            raise Unsupported(*error.args) from error
        if isinstance(result, Tensor):
            return sdpa.with_strides_of(query, result)
        return sdpa.with_strides_of(query, result[0]), result[1]

    reason = routing.why_torch(query, key, value, needed=True, installed=True)
    if not (query.dtype is key.dtype is value.dtype and query.ndim == key.ndim == value.ndim == 4):
        reason = "tensors that differ in dtype, or lack four axes"
    given = {"block_mask": block_mask, "score_mod": score_mod}
    kind = "+".join([name for name, x in given.items() if x is not None])
    return routing.either(ours, theirs, reason, ("flex_attention", query, length(key, -2), kind))


def varlen_attn(
    original: Callable[..., Any], query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    if not _on_cpu(query, key, value):
        return original(query, key, value, *args, **kwargs)
    from headwise.compat.varlen import varlen_attn

    ours = partial(varlen_attn, query, key, value, *args, **kwargs)  # torch has no CPU kernel
    return routing.counted(ours, ("varlen_attn", query, length(key, 0), "packed"))


def _on_cpu(*tensors: Any) -> bool:
    return all([isinstance(x, Tensor) and x.is_cpu for x in tensors])  # noqa: C419  for Dynamo


def _visible(blocked: Tensor | None, mask_type: int | None) -> Any:
    """The fast path hides a key wherever its mask is not 0, whatever the mask's dtype."""
    if blocked is None:
        return None
    return masks.padding(blocked == 0) if mask_type == 1 else unexpanded(blocked) == 0


def _nested_layer(x: Tensor, heads: int, parameters: list[Tensor]) -> Tensor:
    sequences = x.unbind()
    lengths, tokens = [len(sequence) for sequence in sequences], torch.cat(sequences)[None]
    mask = masks.packed([0, *accumulate(lengths)])
    out = _layer([tokens] * 3, heads, parameters, mask)[0]
    return torch_internals.nested_from_list(out.split(lengths))


def _layer(inputs: list[Tensor], heads: int, parameters: list[Tensor], mask: Any) -> Tensor:
    packed, biases, weight, bias = parameters
    q, k, v = Linear(packed, biases).split(*[len(weight)] * 3)
    layer = Attention(q, k, v, Linear(weight, bias), heads, heads)
    return block.attention_layer(layer, inputs[0], inputs[1], inputs[2], {"mask": mask})
