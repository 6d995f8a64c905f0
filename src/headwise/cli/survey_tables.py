"""A survey's report in a terminal. The lines are never wrapped, so that they can be piped."""

import textwrap
from typing import Any

from rich.text import Text

from headwise.cli import console
from headwise.viewer.text import printable

COLUMNS = {  # each score's heading and decimals
    "previous_token": ("prev", 3),
    "next_token": ("next", 3),
    "first_token": ("first", 3),
    "duplicate_token": ("dupl", 3),
    "induction": ("induct", 3),
    "entropy": ("entropy", 2),
    "distance": ("dist", 1),
}
_HEADS_NAMED = 8
_PASSAGE_CHARACTERS = 300


def show(report: dict[str, Any]) -> None:
    out = console.stdout()
    blocks = [
        [Text(f"{printable(report['model'])} on {report['input']}", "bold")],
        _heads(report["heads"]),
        _roles(report["labelled"], report.get("loss")),
        _passages(report.get("passages", []), out.width),
    ]
    lines = [line for block in blocks if block for line in (*block, Text())]
    out.print(Text("\n").join(lines[:-1]), soft_wrap=True)


def _heads(heads: list[dict[str, Any]]) -> list[Text]:
    with_kind = any(head["kind"] == "cross" for head in heads)
    with_loss = "loss_change" in heads[0]
    headings = [heading for heading, _ in COLUMNS.values()]
    rows = [[Text(x) for x in ["head", *["kind"] * with_kind, *["loss"] * with_loss, *headings]]]
    for head in heads:
        row = [Text(head["id"]), *[Text(head["kind"])] * with_kind]
        if with_loss:
            row.append(Text(_number(head["loss_change"], "+.3f")))
        for name, (_, decimals) in COLUMNS.items():
            style = "bold cyan" if name in head["labels"] else ""
            row.append(Text(_number(head[name], f".{decimals}f"), style))
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row, labels in zip(rows, [["labels"], *(head["labels"] for head in heads)], strict=True):
        for cell, width in zip(row, widths, strict=True):
            cell.align("right", width)
        lines.append(Text("  ").join([*row, Text(" ".join(labels))] if labels else row))
    lines[0].stylize("bold")
    return lines


def _roles(labelled: dict[str, list[str]], loss: float | None) -> list[Text]:
    lines = []
    for role, heads in labelled.items():
        more = f" and {len(heads) - _HEADS_NAMED} more" if len(heads) > _HEADS_NAMED else ""
        lines.append(Text.assemble((f"{role:<17}", "cyan"), " ".join(heads[:_HEADS_NAMED]), more))
    if loss is not None:
        lines.append(
            Text(f"The loss is {loss:.3f} nats a token; the table shows each head's change.")
        )
    return lines


def _passages(passages: list[dict[str, Any]], width: int) -> list[Text]:
    if not passages:
        return []
    lines = [Text("weight  characters     heads, with their own weights", "bold")]
    for passage in passages:
        heads = ", ".join(f"{x['id']} ({_number(x['weight'], '.2f')})" for x in passage["heads"])
        place = f"{passage['start']}-{passage['end']}"
        lines.append(Text(f"{_number(passage['weight'], '.3f'):>6}  {place:<13}  {heads}", "cyan"))
        text = passage["text"]
        shown = text if len(text) <= _PASSAGE_CHARACTERS else f"{text[:_PASSAGE_CHARACTERS]}..."
        lines += [
            Text(f"{'':8}{part}") for part in textwrap.wrap(printable(shown), max(width - 8, 20))
        ]
    return lines


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
