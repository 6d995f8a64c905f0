"""A survey's heads as plain records, for a table, JSON or a spreadsheet."""

from headwise.heads.recording import scores
from headwise.heads.recording.layers import Effects, Layers, title
from headwise.heads.recording.table import Row
from headwise.viewer.text import plain_numbers


def of_layers(layers: Layers) -> list[Row]:
    return [
        {
            "id": f"{title(layer)}.{head}",
            "layer": layer.index,
            "head": head,
            "module": layer.name,
            "kind": layer.kind,
            **{name: plain_numbers(values[head].item()) for name, values in layer.scores.items()},
            "labels": layer.labels[head],
        }
        for layer in layers
        for head in range(layer.heads)
    ]


def add_effects(heads: list[Row], effects: Effects, column: str) -> None:
    for head in heads:
        head[column] = plain_numbers(effects.values[head["layer"]][head["head"]].item())


def sorted_descending(heads: list[Row], column: str) -> list[Row]:
    """An effect is ranked by its size, since a head may work for a target or against it."""
    size = abs if column == "effect" else float
    return sorted(heads, key=lambda head: (head[column] is None, -size(head[column] or 0)))


def labelled(heads: list[Row]) -> dict[str, list[str]]:
    """For each role that some head has, those heads, the clearest first."""
    found = {
        role: [head["id"] for head in sorted_descending(heads, role) if role in head["labels"]]
        for role in scores.ROLES
    }
    return {role: ids for role, ids in found.items() if ids}
