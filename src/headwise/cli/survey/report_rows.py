"""Heads and passages as plain records, for a table, JSON or a spreadsheet."""

import csv
import io
from typing import Any

from headwise.cli.survey.passages import Passage
from headwise.heads.recording import scores
from headwise.heads.recording.layers import Layers, title
from headwise.viewer.text import plain_numbers

Row = dict[str, Any]


def head_records(layers: Layers) -> list[Row]:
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


def passage_records(passages: list[Passage]) -> list[Row]:
    return [
        {
            **passage._asdict(),
            "weight": plain_numbers(passage.weight),
            "heads": [{"id": head, "weight": plain_numbers(x)} for head, x in passage.heads],
        }
        for passage in passages
    ]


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


def to_csv(records: list[Row]) -> str:
    columns = [name for name in records[0] if name != "id"]  # a spreadsheet takes 7.10 for 7.1
    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow(columns)
    writer.writerows([_cell(record[name]) for name in columns] for record in records)
    return stream.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return " ".join(item["id"] if isinstance(item, dict) else item for item in value)
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return value
