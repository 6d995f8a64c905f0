"""Lines for a terminal: headings, wrapped sentences, and blocks laid side by side.

Colour only repeats what the words say, and nothing but users' text is outside ASCII.
"""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from headwise.viewer.text import printable

Block = list[Text]

INDENT = 2
GAP = 3
_UNBROKEN = re.compile(r" = |\d x \d| \([\d, ]+\)")  # an equation's sign, and a shape
# Hues that stay apart in colour blindness, and read on both a light and a dark background.
_HEAD_COLOURS = 33, 166, 36, 169, 136, 74, 100, 244


def head_style(head: int) -> str:
    return f"color({_HEAD_COLOURS[head % len(_HEAD_COLOURS)]})"


def right(text: str, width: int) -> str:
    return " " * (width - cell_len(text)) + text


def left(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))


def short(label: str, width: int = 12) -> str:
    """A user's token, safe to print, and cut with a ~ if it is too long."""
    text = Text(printable(label))
    if text.cell_len > width:
        text.truncate(width - 1)
        text.append("~")
    return text.plain


class Screen:
    def __init__(self, width: int = 80) -> None:
        self.width = min(max(width, 50), 160)
        self.lines: list[Text] = []
        self.facts: dict[str, Any] = {}  # the numbers behind the lines, for JSON

    @property
    def room(self) -> int:
        """How wide a block may be."""
        return self.width - INDENT

    def __str__(self) -> str:
        return self.text().plain

    def add(self, line: Text | str = "", indent: int = INDENT) -> None:
        text = Text.assemble(" " * indent, line)
        text.rstrip()
        self.lines.append(text)

    def gap(self) -> None:
        if self.lines and self.lines[-1].plain:
            self.add()

    def heading(self, text: str) -> None:
        self.gap()
        self.say(text, "bold", indent=0)

    def say(self, sentence: str, style: str = "", indent: int = INDENT) -> None:
        # textwrap does not take \0 for a space.
        joined = _UNBROKEN.sub(lambda found: found[0].replace(" ", "\0"), printable(sentence))
        for line in textwrap.wrap(joined, min(self.width, 100) - indent, break_on_hyphens=False):
            self.add(Text(line.replace("\0", " "), style), indent)

    def blocks(self, *blocks: Block) -> None:
        """Side by side, as many as fit."""
        rows: list[list[Block]] = [[]]
        for block in blocks:
            if rows[-1] and sum(_width(b) + GAP for b in rows[-1]) + _width(block) > self.room:
                rows.append([])
            rows[-1].append(block)
        for row in rows:
            self.gap()
            widths = list(map(_width, row))
            for index in range(max(map(len, row))):
                line = Text()
                for block, width in zip(row, widths, strict=True):
                    part = block[index] if index < len(block) else Text()
                    line.append_text(part).append(" " * (width - part.cell_len + GAP))
                self.add(line)
        self.gap()

    def table(self, rows: Sequence[Sequence[str]], align: str, styles: Sequence[str] = ()) -> None:
        """Columns aligned by `align`, such as "<>>". A last column on the left is wrapped."""
        widths = [max(cell_len(row[i]) for row in rows) for i in range(len(align))]
        start = sum(width + 2 for width in widths[:-1])
        self.gap()
        for index, row in enumerate(rows):
            cells = [
                (left if side == "<" else right)(cell, width)
                for cell, side, width in zip(row, align, widths, strict=True)
            ]
            last = [cells[-1]]
            if align[-1] == "<":
                last = textwrap.wrap(row[-1], max(self.room - start, 20)) or [""]
            style = styles[index] if index < len(styles) else ""
            self.add(Text("  ".join([*cells[:-1], last[0]]), style))
            for more in last[1:]:
                self.add(Text(" " * start + more, style))
        self.gap()

    def text(self) -> Text:
        """Everything, with its colours."""
        whole = Text("\n").join(self.lines)
        whole.rstrip()
        return whole


def _width(block: Block) -> int:
    return max(line.cell_len for line in block)
