"""A screen that keeps its sentences and tables as plain data, for the page to lay out."""

from collections.abc import Sequence
from typing import Any

from headwise.tutorial.render.grid import Grid
from headwise.tutorial.render.screen import INDENT, Screen

MAX_COLUMNS = 10  # of a grid


class PageScreen(Screen):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[dict[str, Any]] = []

    def say(self, sentence: str, style: str = "", indent: int = INDENT) -> None:
        self.parts.append({"text": sentence, "style": style})

    def table(self, rows: Sequence[Sequence[str]], align: str, styles: Sequence[str] = ()) -> None:
        self.parts.append({"tables": [{"rows": rows, "align": align, "styles": styles}]})

    def grids(self, *grids: Grid) -> None:
        self.parts.append({"tables": [grid.to_table(MAX_COLUMNS) for grid in grids]})
