"""A survey's report in a terminal. The lines are never wrapped, so that they can be piped."""

import textwrap
from typing import Any

from rich.text import Text

from headwise.cli import console
from headwise.viewer import layout
from headwise.viewer.text import printable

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
_PASSAGE_CHARACTERS = 300


def show(report: dict[str, Any]) -> None:
    out = console.stdout()
    blocks = [
        [Text(f"{printable(report['model'])} on {report['input']}", "bold")],
        _heads(report["heads"]),
        _roles(report["labelled"], report.get("loss")),
        _metric(report.get("metric"), out.width),
        _passages(report.get("passages", []), out.width),
    ]
    lines = [line for block in blocks if block for line in (*block, Text())]
    out.print(Text("\n").join(lines[:-1]), soft_wrap=True)


def _heads(heads: list[dict[str, Any]]) -> list[Text]:
    columns: dict[str, list[str | Text]] = {"head": [head["id"] for head in heads]}
    if any(head["kind"] == "cross" for head in heads):
        columns["kind"] = [head["kind"] for head in heads]
    for name, heading in EFFECTS.items():
        if name in heads[0]:
            columns[heading] = [_effect(head[name], _HELPING_SIGNS[name]) for head in heads]
    for name, (heading, form) in COLUMNS.items():
        columns[heading] = [
            Text(_number(head[name], form), "bold cyan" if name in head["labels"] else "")
            for head in heads
        ]
    columns["labels"] = [" ".join(head["labels"]) for head in heads]
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return layout.table(rows, ">" * (len(columns) - 1) + "<", ["bold"])


def _roles(labelled: dict[str, list[str]], loss: float | None) -> list[Text]:
    rows: list[tuple[Text, str]] = []
    for role, heads in labelled.items():
        more = f" and {len(heads) - _HEADS_NAMED} more" if len(heads) > _HEADS_NAMED else ""
        rows.append((Text(role, "cyan"), " ".join(heads[:_HEADS_NAMED]) + more))
    lines = layout.table(rows, "<<") if rows else []
    if loss is not None:
        lines.append(
            Text(f"The loss is {loss:.3f} nats a token; the table shows each head's change.")
        )
    return lines


def _metric(metric: dict[str, Any] | None, width: int) -> list[Text]:
    if metric is None:
        return []
    words = f"Effect: {metric['description']} The metric is {_number(metric['value'], '.3f')}"
    if metric["on_contrast"] is not None:
        words += f", and {metric['on_contrast']:.3f} on the contrast"
    words += "." if metric["method"] == "patch" else ". --method patch gives exact effects."
    return [
        Text(line)
        for line in textwrap.wrap(printable(words), max(width, 40), break_on_hyphens=False)
    ]


def _passages(passages: list[dict[str, Any]], width: int) -> list[Text]:
    rows = [("weight", "characters", "heads, with their own weights")]
    for p in passages:
        heads = ", ".join(f"{x['id']} ({_number(x['weight'], '.2f')})" for x in p["heads"])
        rows.append((_number(p["weight"], ".3f"), f"{p['start']}-{p['end']}", heads))
    heading, *summaries = layout.table(rows, "><<", ["bold", *["cyan"] * len(passages)])
    lines = [heading] if passages else []
    for summary, text in zip(summaries, (p["text"] for p in passages), strict=True):
        shown = text if len(text) <= _PASSAGE_CHARACTERS else f"{text[:_PASSAGE_CHARACTERS]}..."
        wrapped = textwrap.wrap(printable(shown), max(width - 8, 20))
        lines += [summary, *(Text(" " * 8 + part) for part in wrapped)]
    return lines


def _effect(value: float | None, helping_sign: int) -> Text:
    benefit = helping_sign * round(value or 0, 3)
    return Text(_number(value, "+.3f"), _HELPS if benefit > 0 else _HURTS if benefit < 0 else "")


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
