"""The backend's attention function: transformers' arguments, as `headwise.attention`'s options."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise import functional, hooks, masks
from headwise.autograd import weights as autograd_weights
from headwise.core import tracing
from headwise.core.errors import ShapeError, Unsupported
from headwise.masks import Mask
from headwise.takeover import routing
from headwise.takeover.transformers import configs, own_backend, patterns
from headwise.takeover.transformers.lazy_mask import LazyMask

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
_OUR_OPTIONS = "score_mod", "mask", "bias", "alibi"

_with_weights = torch.compiler.disable(autograd_weights.with_weights)
# transformers' private record of the outputs that the running pass collects.
_collector = getattr(
    sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None
)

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
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """(batch, heads, tokens, size) in; (batch, n_q, heads, d_v) and perhaps the weights out."""
    _check_keywords(module, kwargs)
    kwargs["dropout"], kwargs["scaling"] = dropout, scaling
    own, qkv = configs.own_backend(getattr(module, "config", None)), (query, key, value)
    hooked, with_weights = hooks.is_hooked(module), wants_weights(kwargs)
    beyond_sdpa = with_weights or kwargs.get("cu_seq_lens_q") is not None
    reason = routing.why_torch(
        *qkv,
        versus_sdpa=own == "sdpa",
        needed=hooked or (beyond_sdpa and query.is_cpu),
        on_gpu=own not in configs.DELEGATES,
    )
    return routing.either(
        partial(_attend, module, qkv, attention_mask, with_weights, kwargs),
        partial(own_backend.attend, own, module, qkv, attention_mask, kwargs),
        reason,
        ("transformers", query, key.shape[2], "" if attention_mask is None else "given"),
        module if hooked else None,
    )


def _attend(
    module: nn.Module,
    qkv: tuple[Tensor, ...],
    mask: Any,
    with_weights: bool,
    kwargs: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    query, key, value = qkv
    options, weights = _options(module, query, key, mask, kwargs), []

    def keeping_weights(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        tracing.refuse_example_tracing("output_attentions=True", "leave it out")
        result = _with_weights(q, k, v, **options)
        weights.append(result.weights)
        return result.out

    attention = hooks.wrap(module, keeping_weights if with_weights else functional.attention)
    if query.dtype == key.dtype == value.dtype:
        out = attention(query, key, value, **options)
    else:  # RoPE in float32 widens q and k
        wide = torch.promote_types(torch.promote_types(query.dtype, key.dtype), value.dtype)
        out = attention(query.to(wide), key.to(wide), value.to(wide), **options)
        out = out.to(value.dtype) if out.dtype == wide else out  # else autocast chose the dtype
    return out.transpose(1, 2).contiguous(), weights[-1] if with_weights else None


def _options(
    module: nn.Module, query: Tensor, key: Tensor, mask: Any, kwargs: dict[str, Any]
) -> dict[str, Any]:
    if mask is None:
        options = _implied_mask(module, query, key, kwargs)
    else:
        options = _given_mask(mask, query, key)
    if (packed := _sequences(module, query, key, kwargs)) is not None:
        options["mask"] = patterns.both(packed, options.get("mask"))
    if kwargs.get("indices") is not None:
        chosen = _chosen_keys(module, kwargs["indices"], key)
        # The eager backend's finite value, since the mask may hold this choice already.
        options["bias"] = torch.where(chosen, options.get("bias", 0.0), torch.finfo(key.dtype).min)
    if (bias := kwargs.get("position_bias")) is not None:
        options["bias"] = bias + options["bias"] if "bias" in options else bias
    if kwargs.get("softcap") is not None:
        options["softcap"] = kwargs["softcap"]
    if kwargs.get("s_aux") is not None:
        options["sinks"] = kwargs["s_aux"].reshape(-1)
    if kwargs["dropout"] and module.training:
        options["dropout"] = kwargs["dropout"]
    options["scale"] = kwargs["scaling"]
    return options


def _check_keywords(module: nn.Module, kwargs: dict[str, Any]) -> None:
    for name, given in kwargs.items():
        if name in _REFUSED and given is not None:
            raise _refusal(module, name, _REFUSED[name])
        if name in _OUR_OPTIONS and given is not None:
            raise TypeError(
                f"{name}= has no effect in the call of a transformers model. To change its "
                "attention use headwise.edit, and to watch it headwise.observe"
            )


def _refusal(module: nn.Module, keyword: str, meaning: str) -> NotImplementedError:
    """Not Unsupported: a model passes these only under our name, so no other backend reads them."""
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
        if structure.mask is None and structure.dense is None:  # a layer's cache has been cut
            return {}
        given = structure.materialize()
    if not isinstance(given, Tensor):
        raise Unsupported(f"an attention_mask that is a {type(given).__name__}")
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
    if causal and tracing.is_example_tracing():  # the choice below, in arithmetic that is traced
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


def _sequences(module: Any, query: Tensor, key: Tensor, kwargs: dict[str, Any]) -> Mask | None:
    """The packed sequences that a collator describes for flash attention."""
    if kwargs.get("cu_seq_lens_q") is None:
        return sequences_by_position(module, len(query), key.shape[2], kwargs)
    cu_q = kwargs["cu_seq_lens_q"]
    cu_k = cu_q if kwargs.get("cu_seq_lens_k") is None else kwargs["cu_seq_lens_k"]
    for name, cu, x in ("cu_seq_lens_q", cu_q, query), ("cu_seq_lens_k", cu_k, key):
        if x.shape[0] != 1 or (tracing.can_read(cu) and cu[-1] != x.shape[2]):
            raise ShapeError(
                f"{name} ends at {int(cu[-1])}, but this layer has a batch of {x.shape[0]} with "
                f"{x.shape[2]} tokens each. It must describe one row that holds all the sequences"
            )
    return masks.packed(cu_q, cu_k)


def sequences_by_position(module: Any, batch: int, n_k: int, kwargs: dict[str, Any]) -> Mask | None:
    """Flash attention also finds them where the `position_ids` of a single row restart."""
    if not isinstance(getattr(module, "config", None), configs.InPlaceOfFlash):
        return None
    positions: Any = kwargs.get("position_ids")
    is_row = positions is not None and batch == 1 and positions.shape == (1, n_k)
    return masks.documents((positions == 0).cumsum(1)) if is_row else None


def _chosen_keys(module: nn.Module, indices: Tensor, key: Tensor) -> Tensor:
    """(batch, 1, n_q, n_k) from the keys that an indexer picked, (batch, n_q, top_k)."""
    if indices.ndim != 3:
        raise _refusal(module, "indices", f"a choice of keys shaped {tuple(indices.shape)}")
    n_k = key.shape[2]
    columns = torch.where((indices >= 0) & (indices < n_k), indices, n_k).long()  # n_k is a spare
    chosen = columns.new_zeros((*indices.shape[:2], n_k + 1), dtype=torch.bool)
    return chosen.scatter(-1, columns, True)[:, None, :, :n_k]


def wants_weights(kwargs: dict[str, Any]) -> bool:
    """Not every model passes `output_attentions` down, so transformers' recorder is asked too."""
    if kwargs.get("output_attentions") or kwargs.get(configs.WANTS_WEIGHTS):
        return True
    if _collector is None or (tracing.is_compiling_or_exporting() and not _collector.compiling):
        return False  # the recorder is then a context variable, which Dynamo cannot read
    recording = _collector.get()
    return bool(recording) and any("attentions" in name for name in recording)
