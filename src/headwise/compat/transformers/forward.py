"""The backend's attention function: transformers' arguments, as `headwise.attention`'s options."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.output_capturing import _active_collector

from headwise import functional, masks
from headwise.compat import interception
from headwise.compat.transformers import patterns
from headwise.compat.transformers.lazy_mask import LazyMask
from headwise.errors import ShapeError

# Models pass on every keyword that they are given, so an unknown one cannot be an error.
# These are the ones that change the result and are not implemented.
_REFUSED = {
    "indices": "a sparse choice of keys",
    "block_indices": "a sparse choice of key blocks",
    "sinks": "a sink for each token",
    "head_mask": "a factor for each head; headwise.ablate does that",
    "block_table": "a paged cache",
}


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
            raise NotImplementedError(
                f"{type(module).__name__} passes {name}= to its attention, which headwise does "
                f"not implement ({_REFUSED[name]}). Use attn_implementation='eager'"
            )
    if attention_mask is None:
        options = _implied_mask(module, query, kwargs)
    else:
        options = _given_mask(attention_mask, query, key)
    if kwargs.get("cu_seq_lens_q") is not None:
        options["mask"] = _within_sequences(options.get("mask"), query, key, kwargs)
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux.reshape(-1)
    if dropout and module.training:
        options["dropout"] = dropout
    options["scale"] = scaling

    out = interception.attend(module, query, key, value, **options)
    weights = None
    if _wants_weights(kwargs):
        options.pop("dropout", None)
        weights = functional.weights(query, key, **options).to(out.dtype)
    return out.transpose(1, 2).contiguous(), weights


def _given_mask(given: Any, query: Tensor, key: Tensor) -> dict[str, Any]:
    """A mask alone decides what is visible, whatever `is_causal` and `sliding_window` say."""
    if isinstance(given, LazyMask):
        structure = given.structure
        batch, n_q, n_k, offset = structure.layout[:4]
        fits = n_q == query.shape[2] and n_k == key.shape[2] and batch == key.shape[0]
        if fits and structure.dense is None:
            return {"mask": structure.mask, "offset": offset}
        given = structure.written_out()
    if isinstance(given, Tensor) and given.is_floating_point():
        return {"bias": given}
    if isinstance(given, Tensor) and given.dtype == torch.bool and given.ndim == 4:
        return {"mask": given}
    raise TypeError("attention_mask")


def _implied_mask(module: nn.Module, query: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    causal = kwargs.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", False)
    if causal and query.shape[2] > 1:
        return {"mask": masks.causal(), "offset": 0}
    return {}


def _within_sequences(mask: Any, query: Tensor, key: Tensor, kwargs: dict[str, Any]) -> Any:
    if len(query) != 1:
        raise ShapeError("batch")
    return patterns.both(masks.packed(kwargs["cu_seq_lens_q"], kwargs.get("cu_seq_lens_k")), mask)


def _wants_weights(kwargs: dict[str, Any]) -> bool:
    """Not every model passes `output_attentions` down; transformers' recorder always knows."""
    if kwargs.get("output_attentions"):
        return True
    recording = _active_collector.get()
    return bool(recording) and any("attentions" in name for name in recording)
