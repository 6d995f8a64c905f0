"""Rich's tables and columns as lines of text. Nothing is truncated, or read as markup."""

from collections.abc import Sequence
from itertools import zip_longest

from rich.cells import cell_len
from rich.columns import Columns
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

_UNLIMITED = 100_000  # Rich truncates what is wider than its console


def table(
    rows: Sequence[Sequence[str | Text]],
    align: str,
    styles: Sequence[str] = (),
    width: int = _UNLIMITED,
) -> list[Text]:
    """`align` has "<" or ">" for each column. Only a last "<" column wraps to fit `width`."""
    columns = (Column(justify="left" if a == "<" else "right", overflow="fold") for a in align)
    grid = Table.grid(*columns, padding=(0, 0, 0, 2), collapse_padding=False)
    for row, style in zip_longest(rows, styles[: len(rows)]):
        grid.add_row(*map(Text.assemble, row), style=style)
    if align[-1] == "<":
        excess = _console(_UNLIMITED).measure(grid).maximum - width
        grid.columns[-1].max_width = max(max(cell_len(str(row[-1])) for row in rows) - excess, 20)
    return _render(grid, _UNLIMITED)


def side_by_side(blocks: Sequence[Sequence[Text]], width: int, gap: int) -> list[Text]:
    """As many blocks in a row as fit in `width`."""
    widest = max(line.cell_len for block in blocks for line in block)
    return _render(Columns(map(Text("\n").join, blocks), padding=(1, gap)), max(width, widest))


def _console(width: int) -> Console:
    # Without a height too, Rich ignores the width where TERM=dumb.
    return Console(width=width, height=25, legacy_windows=False)


def _render(renderable: RenderableType, width: int) -> list[Text]:
    rendered = _console(width).render_lines(renderable, pad=False)
    lines = [Text.assemble(*((part.text, part.style or "") for part in line)) for line in rendered]
    for line in lines:
        line.rstrip()
    return lines
