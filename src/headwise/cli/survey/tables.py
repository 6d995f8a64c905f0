"""A survey's report in a terminal. The lines are never wrapped, so that they can be piped."""

import textwrap
from typing import Any

from rich.text import Text

from headwise.cli import console
from headwise.heads.recording import table
from headwise.viewer import layout
from headwise.viewer.text import printable

_PASSAGE_CHARACTERS = 300


def show(report: dict[str, Any]) -> None:
    out = console.stdout()
    blocks = [
        [Text(f"{printable(report['model'])} on {report['input']}", "bold")],
        table.of_heads(report["heads"]),
        table.of_roles(report["labelled"]) + _loss(report.get("loss")),
        _metric(report.get("metric"), out.width),
        _passages(report.get("passages", []), out.width),
    ]
    lines = [line for block in blocks if block for line in (*block, Text())]
    out.print(Text("\n").join(lines[:-1]), soft_wrap=True)


def _loss(loss: float | None) -> list[Text]:
    if loss is None:
        return []
    return [Text(f"The loss is {loss:.3f} nats a token; the table shows each head's change.")]


def _metric(metric: dict[str, Any] | None, width: int) -> list[Text]:
    if metric is None:
        return []
    words = f"Effect: {metric['description']} The metric is {table.number(metric['value'], '.3f')}"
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
        heads = ", ".join(f"{x['id']} ({table.number(x['weight'], '.2f')})" for x in p["heads"])
        rows.append((table.number(p["weight"], ".3f"), f"{p['start']}-{p['end']}", heads))
    heading, *summaries = layout.table(rows, "><<", ["bold", *["cyan"] * len(passages)])
    lines = [heading] if passages else []
    for summary, text in zip(summaries, (p["text"] for p in passages), strict=True):
        shown = text if len(text) <= _PASSAGE_CHARACTERS else f"{text[:_PASSAGE_CHARACTERS]}..."
        wrapped = textwrap.wrap(printable(shown), max(width - 8, 20))
        lines += [summary, *(Text(" " * 8 + part) for part in wrapped)]
    return lines
