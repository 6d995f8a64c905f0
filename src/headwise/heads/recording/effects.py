"""What `attribute` found, matched with the heads of a survey."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from headwise.core.arrays import to_numpy
from headwise.core.errors import ShapeError
from headwise.heads.models.selection import find_layer
from headwise.heads.recording.layers import Effects, Layers

_DESCRIPTION = (
    "The change in the metric when a head alone is patched; a positive one means that patching "
    "the head raises the metric."
)
_SHARED = " Heads that share a KV head show its effect."


def match_effects(layers: Layers, given: Any) -> Effects:
    """A layer that has no effects gets NaN."""
    names = layers._names
    if not isinstance(given, Mapping):
        if len(given) != len(names):
            raise ShapeError(
                f"there are effects for {len(given)} layers, and the model has {len(names)}; say "
                "which they are, as in dict(zip(layers, effects))"
            )
        given = dict(enumerate(given))
    by_index = {find_layer(names, layer): to_numpy(x).astype(float) for layer, x in given.items()}
    if not any(layer.index in by_index for layer in layers):
        raise ValueError("none of these effects is for a layer of this survey")
    values, description = {}, _DESCRIPTION
    for layer in layers:
        own = by_index.get(layer.index, np.full(layer.heads, np.nan))
        kv_heads = layer._kept.problem.sizes.kv_heads
        if own.shape not in ((layer.heads,), (kv_heads,)):
            raise ShapeError(
                f"the effects of layer {layer.index} have shape {own.shape}, but it has "
                f"{layer.heads} heads"
            )
        if len(own) < layer.heads:
            description = _DESCRIPTION + _SHARED
        values[layer.index] = own.repeat(layer.heads // len(own))
    return Effects(values, description)
