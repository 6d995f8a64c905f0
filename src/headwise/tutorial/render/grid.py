"""A matrix as a block of text, abridged until it fits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, starmap
from typing import Any, NamedTuple

import numpy as np
from rich.cells import cell_len, set_cell_size
from rich.text import Text

from headwise.viewer.text import printable

MAX_ROWS = 12
SKIPPED = ".."
# Hues that stay apart in colour blindness, and read on both a light and a dark background.
_HEAD_COLOURS = 33, 166, 36, 169, 136, 74, 100, 244

Block = list[Text]
Picks = list[int | None]  # indices along an axis; None stands for those left out


def head_style(head: int) -> str:
    return f"color({_HEAD_COLOURS[head % len(_HEAD_COLOURS)]})"


def short(label: str, width: int = 12) -> str:
    """A user's token, safe to print, and cut with a ~ if it is too long."""
    text = Text(printable(label))
    if text.cell_len > width:
        text.truncate(width - 1)
        text.append("~")
    return text.plain


class Axis(NamedTuple):
    labels: Sequence[str] | None = None  # indices, by default
    head_size: int | None = None  # set if the heads own consecutive runs of this axis
    owner: str = "head"
    width: int = 0  # labels up to this width are never shortened

    def label(self, index: int | None, width: int = 12) -> str:
        if index is None:
            return SKIPPED
        width = max(width, self.width)
        return str(index) if self.labels is None else short(self.labels[index], width)

    def head(self, index: int | None) -> int | None:
        return None if index is None or self.head_size is None else index // self.head_size

    def pick(self, size: int, most: int) -> Picks:
        """At most `most` indices. Where heads own runs, the start of several heads is kept."""
        if size <= most or self.head_size is None or self.head_size == size:
            return pick(size, most)
        each = min(self.head_size, max(2, most // min(size // self.head_size, 3) - 1))
        run: Picks = [*range(each), *[None] * (each < self.head_size)]
        heads = min(size // self.head_size, max(1, (most - 1) // len(run)))
        picks = [i if i is None else h * self.head_size + i for h in range(heads) for i in run]
        return picks if picks[-1] is None else [*picks, None]


def pick(size: int, most: int) -> Picks:
    """The first few and the last."""
    return [*range(size)] if size <= most else [*range(max(most - 2, 1)), None, size - 1]


def number_format(values: np.ndarray) -> Callable[[float], str]:
    """One format for all of an array, with about three digits of its largest value."""
    if values.dtype.kind == "i":
        return str
    largest = abs(values[np.isfinite(values)]).max(initial=0)
    if largest >= 1e5 or 0 < largest < 1e-3:
        return lambda value: f"{value:z.1e}"
    decimals = 2 + int(0 < largest < 0.1) + int(0 < largest < 0.01) - int(largest >= 100)
    return lambda value: f"{value:z.{decimals}f}"


def vector(values: np.ndarray, most: int = 8) -> str:
    show = number_format(values)
    cells = (SKIPPED if i is None else show(values[i]) for i in pick(len(values), most))
    return f"[{' '.join(cells)}]"


@dataclass
class Grid:
    values: np.ndarray  # (rows, columns)
    rows: Axis
    columns: Axis
    title: str = ""
    head: int | None = None  # the head that owns all of it
    mark_largest: bool = False  # in each row
    abridged: bool = False  # set by `block`

    def block(self, room: int) -> Block:
        rows, n_columns = self._picked_rows(), self.values.shape[1]
        # Labels are shortened before columns are dropped.
        attempts = [(n_columns, 8)] if n_columns <= room // 4 else []
        attempts += [(most, 6) for most in range(min(n_columns, room // 4), 2, -1)]
        for most, label_width in [*attempts, (3, 5)]:
            columns = self.columns.pick(n_columns, most)
            lines = self._lines(rows, columns, label_width)
            if max(line.cell_len for line in lines) <= room:
                break
        self.abridged = None in rows or None in columns
        return lines

    def to_table(self, most_columns: int) -> dict[str, Any]:
        """As plain data for the page, with the head that owns each column, or None."""
        rows, columns = self._picked_rows(), self.columns.pick(self.values.shape[1], most_columns)
        cells = zip(rows, self._cells(rows, columns), strict=True)
        owners = [self.columns.head(j) if self.head is None else self.head for j in columns]
        return {
            "title": self.title,
            "rows": [
                ["", *map(self.columns.label, columns)],
                *([self.rows.label(i), *texts] for i, texts in cells),
            ],
            "align": "<" + ">" * len(columns),
            "styles": ["dim"],
            "heads": [None, *owners],
        }

    def _picked_rows(self) -> Picks:
        n_rows = len(self.values)
        return self.rows.pick(n_rows, MAX_ROWS if n_rows <= MAX_ROWS else 9)

    def _cells(self, rows: Picks, columns: Picks) -> list[list[str]]:
        kept = [[i for i in picks if i is not None] for picks in (rows, columns)]
        show = number_format(self.values[np.ix_(*kept)])
        return [
            [SKIPPED if i is None or j is None else show(self.values[i, j]) for j in columns]
            for i in rows
        ]

    def _lines(self, rows: Picks, columns: Picks, label_width: int) -> Block:
        cells = self._cells(rows, columns)
        digits = max(5, *(len(cell) for row in cells for cell in row))
        names = [self.columns.label(j, max(label_width, digits)) for j in columns]
        widths = [
            len(SKIPPED) if j is None else max(digits, cell_len(name))
            for j, name in zip(columns, names, strict=True)
        ]
        labels = [self.rows.label(i, label_width + 2) for i in rows]
        margin = max(map(cell_len, labels))
        # A Rich table has no spanning cells, which the rule over each head's columns needs.
        # Skipped columns belong to the head before them.
        owners = [self.columns.head(columns[at - (j is None)]) for at, j in enumerate(columns)]
        runs = [(head, list(run)) for head, run in groupby(range(len(columns)), owners.__getitem__)]

        def line(label: str, texts: Sequence[str], styles: Sequence[str]) -> Text:
            padded = [
                (" " * (1 + width - cell_len(text)) + text, style)
                for text, width, style in zip(texts, widths, styles, strict=True)
            ]
            groups = (Text.assemble(*(padded[at] for at in run)) for _, run in runs)
            return Text(set_cell_size(label, margin)) + Text(" ").join(groups)

        def rule(head: int | None, run: list[int]) -> Text:
            """Shows which head owns these columns, even without colour."""
            span, name = sum(widths[at] + 1 for at in run) - 1, f" {self.columns.owner} {head} "
            name = name if len(name) <= span else f"h{head}"
            return Text(name.center(span, "-"), head_style(head or 0))

        lines = []
        if self.title:
            style = "bold" if self.head is None else f"bold {head_style(self.head)}"
            lines.append(Text(self.title, style))
        if self.columns.head_size:
            lines.append(Text(" " * (margin + 1)) + Text("  ").join(starmap(rule, runs)))
        lines.append(line("", names, ["dim"] * len(columns)))
        for i, label, texts in zip(rows, labels, cells, strict=True):
            lines.append(line(label, texts, [self._style(i, j) for j in columns]))
            if (head := self.rows.head(i)) is not None:
                lines[-1].append(f"  {self.rows.owner} {head}", head_style(head))
        return lines

    def _style(self, i: int | None, j: int | None) -> str:
        if i is None or j is None or self.values[i, j] == -np.inf:
            return "dim"
        owners = [h for h in (self.head, self.rows.head(i), self.columns.head(j)) if h is not None]
        largest = self.mark_largest and self.values[i, j] == self.values[i].max() > 0
        return " ".join([*map(head_style, owners), *["bold"] * bool(largest)])
