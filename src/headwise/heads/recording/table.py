"""A survey's heads as a table. It takes plain records, so a command can import it before torch."""

from typing import Any

from rich.text import Text

from headwise.viewer import layout

Row = dict[str, Any]

COLUMNS = {  # each score's heading and format
    "previous_token": ("prev", ".3f"),
    "next_token": ("next", ".3f"),
    "first_token": ("first", ".3f"),
    "duplicate_token": ("dupl", ".3f"),
    "induction": ("induct", ".3f"),
    "entropy": ("entropy", ".2f"),
    "distance": ("dist", ".1f"),
}
EFFECTS = {"loss_change": "loss", "effect": "effect"}  # each field's heading
_HELPING_SIGNS = {"loss_change": 1, "effect": -1}
_HELPS, _HURTS = "color(33)", "color(166)"  # blue and orange, as in the explorer
_HEADS_NAMED = 8


def of_heads(heads: list[Row]) -> list[Text]:
    columns: dict[str, list[str | Text]] = {"head": [head["id"] for head in heads]}
    if any(head["kind"] == "cross" for head in heads):
        columns["kind"] = [head["kind"] for head in heads]
    for name, heading in EFFECTS.items():
        if name in heads[0]:
            columns[heading] = [_effect(head[name], _HELPING_SIGNS[name]) for head in heads]
    for name, (heading, form) in COLUMNS.items():
        columns[heading] = [
            Text(number(head[name], form), "bold cyan" if name in head["labels"] else "")
            for head in heads
        ]
    columns["labels"] = [" ".join(head["labels"]) for head in heads]
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return layout.table(rows, ">" * (len(columns) - 1) + "<", ["bold"])


def of_roles(labelled: dict[str, list[str]]) -> list[Text]:
    rows: list[tuple[Text, str]] = []
    for role, heads in labelled.items():
        more = f" and {len(heads) - _HEADS_NAMED} more" if len(heads) > _HEADS_NAMED else ""
        rows.append((Text(role, "cyan"), " ".join(heads[:_HEADS_NAMED]) + more))
    return layout.table(rows, "<<") if rows else []


def _effect(value: float | None, helping_sign: int) -> Text:
    benefit = helping_sign * round(value or 0, 3)
    return Text(number(value, "+.3f"), _HELPS if benefit > 0 else _HURTS if benefit < 0 else "")


def number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
