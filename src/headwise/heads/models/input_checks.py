"""Checks on the inputs that a user gives for a model."""

from collections.abc import Mapping
from typing import Any

import torch

from headwise.core.errors import ShapeError


def is_from_transformers(model: Any) -> bool:
    """Without importing transformers, which may not be installed."""
    return hasattr(model, "main_input_name")


def checked(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs, unless a transformers model would fail on them with an obscure error."""
    if not is_from_transformers(model):
        return dict(inputs)
    from headwise.heads.models import pretrained

    for name in "input_ids", "decoder_input_ids":
        ids = inputs.get(name)
        if ids is None:
            continue
        if not isinstance(ids, torch.Tensor):
            raise TypeError(f"{name} must be a tensor; call the tokenizer with return_tensors='pt'")
        if ids.ndim < 2:
            raise ShapeError(f"{name} has shape {tuple(ids.shape)}; give (batch, tokens)")
        if not ids.numel():
            raise ValueError(f"{name} is empty; give at least one token")
        if inputs.get("position_ids") is None:  # packed sequences count their own positions
            pretrained.check_length(model, ids.shape[-1], decoder=name != "input_ids")
    return dict(inputs)
