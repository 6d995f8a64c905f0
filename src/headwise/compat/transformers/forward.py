"""The backend's attention function: transformers' arguments, as `headwise.attention`'s options."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.output_capturing import _active_collector

from headwise import autograd, backends, functional, hooks, masks, reference
from headwise.compat.transformers import falcon, patterns
from headwise.compat.transformers.lazy_mask import LazyMask
from headwise.core import tracing
from headwise.core.errors import ShapeError
from headwise.core.options import Options
from headwise.masks import Mask

# Models pass on every keyword that they are given, so an unknown one cannot be an error.
# These are the ones that change the result and are not implemented.
_REFUSED = {
    "block_indices": "a sparse choice of key blocks",
    "sinks": "a sink for each token",
    "head_mask": "a factor for each head",
    "block_table": "a paged cache",
}
_USE_EAGER = "Load the model with attn_implementation='eager'"
_USE_ABLATE = "transformers' own backends ignore it; to take heads out, use headwise.ablate"

# Bidirectional modules that say `is_causal = True`, even though their models support SDPA.
_NOT_CAUSAL = (
    "LightGlueAttention",
    "Phi4MultimodalAudioAttention",
    "Phi4MultimodalVisionAttention",
)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """(batch, heads, tokens, size) in; (batch, n_q, heads, d_v) and perhaps the weights out."""
    for name in kwargs:
        if name in _REFUSED and kwargs[name] is not None:
            raise _refusal(module, name, _REFUSED[name])
    if attention_mask is None:
        options = _implied_mask(module, query, key, kwargs)
    else:
        options = _given_mask(attention_mask, query, key)
    if kwargs.get("cu_seq_lens_q") is not None:
        options["mask"] = patterns.both(_sequences(query, key, kwargs), options.get("mask"))
    if kwargs.get("indices") is not None:
        chosen = _chosen_keys(module, kwargs["indices"], key)
        # The eager backend's finite value, since the mask may hold this choice already.
        options["bias"] = torch.where(chosen, options.get("bias", 0.0), torch.finfo(key.dtype).min)
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux.reshape(-1)
    if dropout and module.training:
        options["dropout"] = dropout
    options["scale"] = scaling

    with_weights = _wants_weights(module, kwargs)
    if with_weights and "dropout" in options:  # so that they show what the output dropped
        options["seed"] = int(autograd.draw_seed())
    attention = hooks.wrap(module, functional.attention)
    if query.dtype == key.dtype == value.dtype:
        out = attention(query, key, value, **options)
    else:  # RoPE in float32 widens q and k
        wide = torch.promote_types(torch.promote_types(query.dtype, key.dtype), value.dtype)
        out = attention(query.to(wide), key.to(wide), value.to(wide), **options)
        out = out.to(value.dtype) if out.dtype == wide else out  # else autocast chose the dtype
    weights = _weights(query.to(out.dtype), key.to(out.dtype), options) if with_weights else None
    return out.transpose(1, 2).contiguous(), weights


def _refusal(module: nn.Module, keyword: str, meaning: str) -> NotImplementedError:
    fix = _USE_ABLATE if keyword == "head_mask" else _USE_EAGER
    return NotImplementedError(
        f"{type(module).__name__} passes {keyword}= to its attention: {meaning}, which headwise "
        f"does not implement. {fix}"
    )


def _given_mask(given: Any, query: Tensor, key: Tensor) -> dict[str, Any]:
    """A mask alone decides what is visible, whatever `is_causal` and `sliding_window` say."""
    if isinstance(given, LazyMask):
        structure = given.structure
        batch, n_q, n_k, offset = structure.layout[:4]
        rows_fit = n_q == query.shape[2] or (n_q == 1 and structure.same_for_all_queries)
        if rows_fit and n_k == key.shape[2] and batch == key.shape[0] and structure.dense is None:
            return {"mask": structure.mask, "offset": offset}
        given = structure.materialize()
    if not isinstance(given, Tensor):
        raise TypeError(f"attention_mask must be a tensor, not a {type(given).__name__}")
    if given.is_floating_point():
        return {"bias": given}
    if given.dtype == torch.bool and given.ndim == 4:
        return {"mask": given}
    raise TypeError(
        f"an attention layer got a {given.dtype} attention_mask of shape {tuple(given.shape)}; "
        "it must be (batch, 1 or heads, n_q, n_k), bool (True = visible) or additive floats"
    )


def _implied_mask(
    module: nn.Module, query: Tensor, key: Tensor, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Without a mask, `is_causal` and `sliding_window` decide, as in the other fused backends."""
    causal = kwargs.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", False)
    width = kwargs.get("sliding_window")  # counts the token itself, or is an inclusive pair
    if not (causal or width):
        return {}
    source = type(module).__module__
    # transformers' bidirectional layers go without a mask only when they see every key.
    if source.startswith("transformers.") and not (
        causal and _is_causal_is_reliable(source, type(module).__name__)
    ):
        return {}
    left, right = (width - 1, width - 1) if isinstance(width, int) else width or (None, None)
    if (
        causal and tracing.is_example_tracing()
    ):  # the choice below, as arithmetic that a trace keeps
        is_single_query = 2 // (query.shape[2] + 1)
        return {"mask": masks.window(left, 0), "offset": is_single_query * (key.shape[2] - 1)}
    if causal and query.shape[2] > 1:
        return {"mask": masks.window(left, 0), "offset": 0}  # any later keys are an empty cache
    return {} if width is None else {"mask": masks.window(left, right)}


@torch.compiler.assume_constant_result
def _is_causal_is_reliable(source: str, class_name: str) -> bool:
    """Eager attention never reads `is_causal`, so in a file without SDPA it may well be wrong."""
    classes = [member for member in vars(sys.modules[source]).values() if isinstance(member, type)]
    with_sdpa = any(getattr(kind, "_supports_sdpa", False) for kind in classes)
    return with_sdpa and class_name not in _NOT_CAUSAL


def _sequences(query: Tensor, key: Tensor, kwargs: dict[str, Any]) -> Mask:
    """The packed sequences that a collator describes for flash attention."""
    cu_q = kwargs["cu_seq_lens_q"]
    cu_k = cu_q if kwargs.get("cu_seq_lens_k") is None else kwargs["cu_seq_lens_k"]
    for name, cu, x in ("cu_seq_lens_q", cu_q, query), ("cu_seq_lens_k", cu_k, key):
        if x.shape[0] != 1 or (tracing.can_read(cu) and cu[-1] != x.shape[2]):
            raise ShapeError(
                f"{name} ends at {int(cu[-1])}, but this layer has a batch of {x.shape[0]} with "
                f"{x.shape[2]} tokens each. It must describe one row that holds all the sequences"
            )
    return masks.packed(cu_q, cu_k)


def _chosen_keys(module: nn.Module, indices: Tensor, key: Tensor) -> Tensor:
    """(batch, 1, n_q, n_k) from the keys that an indexer picked, (batch, n_q, top_k)."""
    if indices.ndim != 3:
        raise _refusal(module, "indices", f"a choice of keys shaped {tuple(indices.shape)}")
    n_k = key.shape[2]
    columns = torch.where((indices >= 0) & (indices < n_k), indices, n_k).long()  # n_k is a spare
    chosen = columns.new_zeros((*indices.shape[:2], n_k + 1), dtype=torch.bool)
    return chosen.scatter(-1, columns, True)[:, None, :, :n_k]


def _wants_weights(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Not every model passes `output_attentions` down, so transformers' recorder is asked too."""
    if kwargs.get("output_attentions") or kwargs.get(falcon.WANTS_WEIGHTS):
        return True
    if tracing.is_compiling_or_exporting() and not _active_collector.compiling:
        return False  # the recorder is then a context variable, which Dynamo cannot read
    recording = _active_collector.get()
    return bool(recording) and any("attentions" in name for name in recording)


def _weights(query: Tensor, key: Tensor, options: dict[str, Any]) -> Tensor:
    """As the eager backend returns them: after dropout, and differentiable."""
    scoring = {name: x for name, x in options.items() if name not in ("dropout", "seed")}
    weights = functional.weights(query, key, **scoring, max_bytes=sys.maxsize)
    if "dropout" in options or tracing.needs_grad(query, key, *options.values()):
        # The reference reads no mask on a device, so it gets what is hidden as a bias.
        bias = torch.where(weights == 0, -torch.inf, options.get("bias", 0.0))
        unmasked = Options(**options)._replace(mask=None, offset=None, bias=bias)
        _, call = backends.prepare("auto", query, key, key[..., :1], unmasked)
        with torch.autocast(query.device.type, enabled=False):
            weights = reference.attention(call, weights.dtype).weights
    return weights.to(query.dtype)
