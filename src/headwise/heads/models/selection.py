"""Choosing among a model's attention modules."""

from collections.abc import Iterable
from typing import Any

from headwise.core.arrays import as_int


def find_layer(names: list[str], layer: int | str) -> int:
    """The index of a layer, which is given by its index or its module's name."""
    if isinstance(layer, str):
        if layer not in names:
            raise ValueError(
                f"there is no layer {layer!r}; the layers run from {names[0]!r} to {names[-1]!r}"
            )
        return names.index(layer)
    index = as_int("a layer that is not a module's name", layer)
    if not -len(names) <= index < len(names):
        raise ValueError(f"there is no layer {index}; the model has 0 to {len(names) - 1}")
    return index % len(names)


def choose_layers(names: list[str], layers: Any) -> list[int]:
    """The indices of one layer or of several, in the order given. None is all of them."""
    if layers is None:
        return list(range(len(names)))
    several = isinstance(layers, Iterable) and not isinstance(layers, str)
    return [find_layer(names, layer) for layer in (layers if several else [layers])]
