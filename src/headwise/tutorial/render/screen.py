"""Lines for a terminal: headings, wrapped sentences, and blocks laid side by side.

Colour only repeats what the words say, and nothing but users' text is outside ASCII.
"""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from headwise.tutorial.render.grid import Block, Grid
from headwise.viewer import layout
from headwise.viewer.text import printable

INDENT = 2
GAP = 3
_UNBROKEN = re.compile(r" = |\d x \d| \([\d, ]+\)")  # an equation's sign, and a shape


class Screen:
    def __init__(self, width: int = 80) -> None:
        self.width = min(max(width, 50), 160)
        self.room = self.width - INDENT  # the width of a block
        self.lines: list[Text] = []
        self.facts: dict[str, Any] = {}  # the numbers behind the lines, for JSON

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

    def paragraph(self, lines: Block) -> None:
        self.gap()
        for line in lines:
            self.add(line)
        self.gap()

    def blocks(self, *blocks: Block) -> None:
        self.paragraph(layout.side_by_side(blocks, self.room, GAP))

    def grids(self, *grids: Grid) -> None:
        self.blocks(*(grid.block(self.room) for grid in grids))

    def table(self, rows: Sequence[Sequence[str]], align: str, styles: Sequence[str] = ()) -> None:
        self.paragraph(layout.table(rows, align, styles, self.room))

    def text(self) -> Text:
        """Everything, with its colours."""
        whole = Text("\n").join(self.lines)
        whole.rstrip()
        return whole
