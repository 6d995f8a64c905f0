"""Tables and columns keep every character, whatever the terminal."""

import pytest
from rich.text import Text

from headwise.viewer import layout


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_a_wide_table_is_not_wrapped(monkeypatch, term):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", term)
    lines = layout.table([("a" * 200, "[red]"), ("b", "1")], "<>", width=50)
    assert list(map(str, lines)) == ["a" * 200 + "  [red]", "b".ljust(206) + "1"]


def test_the_last_column_wraps_at_the_width():
    lines = layout.table([("key", "x" * 20 + " four more")], "<<", width=30)
    assert list(map(str, lines)) == ["key  " + "x" * 20 + " four", "     more"]


def test_blocks_share_a_row_while_they_fit():
    blocks = [[Text(letter * 4)] for letter in "abc"]
    assert list(map(str, layout.side_by_side(blocks, 11, 3))) == ["aaaa   bbbb", "", "cccc"]
    assert list(map(str, layout.side_by_side(blocks[:1], 2, 3))) == ["aaaa"]
