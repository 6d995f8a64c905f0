"""A call of one of transformers' layers as a call of its block: the mask, RoPE and the cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import EncoderDecoderCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from headwise import block, masks
from headwise.core import arrays, tracing
from headwise.core.blocks import AttentionCall, CachedKeys
from headwise.core.errors import Unsupported
from headwise.core.options import Options
from headwise.takeover.adapters.attention import Padding
from headwise.takeover.blocks import padding
from headwise.takeover.blocks.reading import AttentionSettings, Reading
from headwise.takeover.transformers import caches, configs, patterns
from headwise.takeover.transformers.forward import sequences_by_position, wants_weights
from headwise.takeover.transformers.lazy_mask import LazyMask

_CAUSAL = masks.causal()
_BACKENDS = configs.NAME, "sdpa", "eager"
# Models pass on every keyword that they get. A backend may act on any other that is not a plain
# setting, and on these settings.
_KNOWN = frozenset(
    """hidden_states attention_mask position_embeddings position_bias cache past_key_values
    encoder_hidden_states encoder_attention_mask position_ids cache_position input_ids labels
    token_type_ids num_items_in_batch output_hidden_states""".split()  # noqa: SIM905
)
_PLAIN = type(None), bool, int, str
_BACKENDS_SETTINGS = "sliding_window", "softcap", "mask", "bias", "alibi"


def settings(reading: Reading) -> list[tuple[Any, str]]:
    """Check the backend that the block would call, and say where that is set."""
    if (config := vars(reading.attentions[0].module).get("config")) is None:
        return []
    name = configs.own_backend(config)
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    source = getattr(function, "__globals__", {}).get("__name__", "")
    is_stock = function is None or source.startswith(("transformers.", "headwise."))
    if name not in _BACKENDS or not is_stock:
        raise Unsupported(f"the attention backend {name!r}")
    registered = [] if function is None else [(ALL_ATTENTION_FUNCTIONS, name)]
    return [(vars(config), configs.OWN), *registered]


def run(module: nn.Module, prepared: Any, arguments: dict[str, Any]) -> Any:
    family, _, (attention, *cross), _ = prepared.reading
    _check_keywords(arguments)
    x, mask = arguments["hidden_states"], arguments.get("attention_mask")
    if x.ndim != 3 or x.is_nested:
        raise Unsupported("an input that is not (batch, tokens, width)")
    batch, n, _ = x.shape
    context, cache = arguments.get("encoder_hidden_states"), arguments.get("cache")
    cache = arguments.get("past_key_values") if cache is None else cache
    if (context is not None) != bool(cross):
        raise Unsupported("cross-attention that its family does not have, or none where it has")
    rope = None
    if attention.rotates and len(rope := tuple(arguments.get("position_embeddings") or ())) != 2:
        raise Unsupported("no cos and sin for RoPE")
    if rope and rope[0].shape[-1] != attention.head_size and family.model != "phi3":
        raise Unsupported("cos and sin of another size than the heads")

    room, real = None, None
    if cache is not None:
        if "cache" not in prepared.parameters and "past_key_values" not in prepared.parameters:
            raise Unsupported("a cache for a layer that takes none")
        shape = batch, attention.layer.kv_heads, n, attention.head_size
        room = caches.reserve(cache, attention.module.layer_idx, shape, x.dtype)
    elif mask is not None and not cross:
        real = padding.to_compute(module, _known_real_tokens(mask, batch, n))
    cached = room and room.cached
    n_keys = n if cached is None else cached.stop - cached.start
    options = _options(attention, mask, (batch, n, n_keys), arguments.get("is_causal"))
    if (packed := sequences_by_position(attention.module, batch, n_keys, arguments)) is not None:
        options = options._replace(mask=patterns.both(packed, options.mask))
    if (position_bias := arguments.get("position_bias")) is not None:
        if family.model != "mpnet":
            raise Unsupported("a position_bias")
        options = _with_position_bias(options, position_bias, n)
    calls = [AttentionCall(options, rope, cached)]
    if context is not None:
        calls.append(_cross_attention(cross[0], x, context, cache, arguments))

    out = block.run(prepared.weights, x, calls, real)
    if room is not None:
        room.commit()
    if real is None and padding.is_always_zero(module):
        out = padding.zeroed_by(mask, out)
    return (out,) if family.model == "mpnet" else out


def trial_arguments(prepared: Any, normal: Callable[..., Tensor], n: int) -> dict[str, Any]:
    family, _, (attention, *cross), _ = prepared.reading
    out = attention.layer.out
    x = normal(1, n, out.weight.shape[1 if out.transposed else 0])
    mask = torch.full((1, 1, n, n), torch.finfo(x.dtype).min, dtype=x.dtype, device="cpu").triu(1)
    arguments: dict[str, Any] = {"hidden_states": x, "attention_mask": mask}
    if family.attention.rope:
        angles = normal(1, n, attention.head_size)
        arguments["position_embeddings"] = angles.cos(), angles.sin()
    if family.model == "mpnet":
        arguments["position_bias"] = normal(1, attention.layer.heads, n, n)
    if cross:
        arguments["encoder_hidden_states"] = normal(1, n + 2, x.shape[2])
    return arguments


def _check_keywords(arguments: dict[str, Any]) -> None:
    for name, given in arguments.items():
        if given is None or name in _KNOWN:
            continue
        if type(given) not in _PLAIN or name in _BACKENDS_SETTINGS:
            raise Unsupported(f"the keyword {name}=")
    if wants_weights(arguments):
        raise Unsupported("output_attentions=True asks for the n x n weights")


def _options(
    attention: AttentionSettings, mask: Any, sizes: tuple[int, int, int], is_causal: bool | None
) -> Options:
    """`sizes` are the batch's, and the numbers of queries and keys."""
    scale = attention.scale
    if isinstance(mask, LazyMask):
        structure = mask.structure
        if structure.dense is not None:
            return Options(bias=structure.dense, scale=scale)
        if structure.layout[:3] != sizes:
            raise Unsupported("a mask that was made for other sizes")
        offset = None if structure.mask is None else structure.layout.offset
        return Options(structure.mask, offset, scale=scale)
    if mask is None:
        return _implied_options(attention, sizes, is_causal)
    if isinstance(mask, Padding) and not mask.hides_queries:
        return Options(masks.padding(mask.real.expand(sizes[0], -1)), scale=scale)
    if not (tracing.can_read(mask) and mask.ndim == 4):
        raise Unsupported("a mask that is not a plain tensor of four axes")
    if mask.dtype is torch.bool and (config := getattr(attention.module, "config", None)):
        if config._attn_implementation != "eager":
            return Options(mask, scale=scale)
    elif mask.is_floating_point():
        return Options(bias=mask, scale=scale)
    raise Unsupported(f"a mask of {mask.dtype}")


def _implied_options(
    attention: AttentionSettings, sizes: tuple[int, int, int], is_causal: bool | None
) -> Options:
    """Without a mask the backends differ, except where a model itself leaves its mask out."""
    module: Any = attention.module
    if not (getattr(module, "is_causal", False) if is_causal is None else is_causal):
        return Options(scale=attention.scale)
    window = getattr(module, "sliding_window", getattr(module.config, "sliding_window", None))
    if module.config._attn_implementation == "eager" or (window and window < sizes[2]):
        raise Unsupported("a causal layer without a mask")
    if sizes[1] == 1:
        return Options(scale=attention.scale)
    return Options(_CAUSAL, 0, scale=attention.scale)  # any later keys are an empty cache


def _with_position_bias(options: Options, given: Tensor, n: int) -> Options:
    """MPNet's, which is dense, or from its adapter a table of (1, 1, 1, heads, distances)."""
    if not tracing.can_read(given) or tracing.needs_grad(given):
        raise Unsupported("a position_bias that is not a plain tensor, or needs a gradient")
    if given.ndim == 5:
        # Row i of the bias is the window of this line that starts at n - 1 - i.
        line = arrays.to_numpy(given[0, 0, 0])[:, np.arange(n - 1, -n, -1)]
        bias = np.lib.stride_tricks.sliding_window_view(np.ascontiguousarray(line), n, 1)[:, ::-1]
        if options.bias is None:
            return options._replace(bias=bias)
        given = arrays.to_tensor(bias)
    return options._replace(bias=given if options.bias is None else given + options.bias)


def _known_real_tokens(mask: Any, batch: int, n: int) -> Tensor | None:
    """(batch, n), if the mask is known to hide the other tokens from every query."""
    real = None
    if isinstance(mask, Padding):
        real = mask.real
    elif isinstance(mask, LazyMask) and mask.structure.dense is None:
        real = mask.structure.request["attention_mask"]
    return real if real is not None and real.shape == (batch, n) else None


def _cross_attention(
    attention: AttentionSettings, x: Tensor, context: Tensor, cache: Any, arguments: dict[str, Any]
) -> AttentionCall:
    """With a cache, the context's keys and values are projected at the first step only."""
    if not tracing.can_read(context) or context.ndim != 3 or context.dtype != x.dtype:
        raise Unsupported("a context that is not like the queries' input")
    cached, n_keys = None, context.shape[1]
    if cache is not None:
        if not isinstance(cache, EncoderDecoderCache):
            raise Unsupported("a cache without a part for cross-attention")
        index, layer, held = (
            attention.module.layer_idx,
            attention.layer,
            cache.cross_attention_cache,
        )
        if not cache.is_updated.get(index):
            projected = block.project(context, layer.k, layer.v)
            held.update(*[block.split_heads(y, layer.heads).contiguous() for y in projected], index)
            cache.is_updated[index] = True
        keys, values = held.layers[index].keys, held.layers[index].values
        cached = CachedKeys(keys, values, 0, n_keys := keys.shape[2], None)
    sizes, mask = (*x.shape[:2], n_keys), arguments.get("encoder_attention_mask")
    options = _options(attention, mask, sizes, arguments.get("is_causal"))  # type: ignore[arg-type]
    return AttentionCall(options, cache=cached, context=() if cached else (context,))
