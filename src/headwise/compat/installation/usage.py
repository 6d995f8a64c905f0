"""What ran where while headwise was installed."""

import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, Self

_ROWS_SHOWN = 20


class CallKind(NamedTuple):
    """The calls of one row. Their number of keys may differ, as it does while decoding."""

    function: str
    query: tuple[int, ...]
    dtype: str
    mask: str
    reason: str = ""  # why torch ran them


class Tally(NamedTuple):
    calls: int
    seconds: float
    fewest_keys: int
    most_keys: int

    def plus(self, other: "Tally") -> "Tally":
        keys = min(self.fewest_keys, other.fewest_keys), max(self.most_keys, other.most_keys)
        return Tally(self.calls + other.calls, self.seconds + other.seconds, *keys)


class Usage:
    """What `install` returns. Printed, it is a table of the calls by shape and mask."""

    def __init__(self, remove: Callable[["Usage"], None] | None = None) -> None:
        self._remove = remove
        self._tallies: dict[CallKind, Tally] = {}

    @property
    def calls(self) -> int:
        """How many calls ran on headwise."""
        return sum(tally.calls for kind, tally in self._rows() if not kind.reason)

    @property
    def declined(self) -> dict[str, int]:
        """How many calls were left to torch, by reason."""
        counts: Counter[str] = Counter()
        for kind, tally in self._rows():
            if kind.reason:
                counts[kind.reason] += tally.calls
        return dict(counts)

    def remove(self) -> None:
        """Give attention back to torch, unless another `install` is still active."""
        if self._remove is not None:
            self._remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<Usage: {self._headline()}>"

    def __str__(self) -> str:
        rows, lines = self._rows(), [f"headwise: {self._headline()}"]
        if not rows:
            return f"{lines[0]}\nThe program called none of torch's attention functions on the CPU."
        if ours := [row for row in rows if not row[0].reason]:
            lines += ["", "On headwise", *_table(ours)]
        for reason in self.declined:
            theirs = [row for row in rows if row[0].reason == reason]
            lines += ["", f"Left to torch: {reason}", *_table(theirs)]
        return "\n".join(lines)

    def _add(self, kind: CallKind, tally: Tally) -> None:
        earlier = self._tallies.get(kind)
        self._tallies[kind] = tally if earlier is None else earlier.plus(tally)

    def _rows(self) -> list[tuple[CallKind, Tally]]:
        with _lock:
            return sorted(self._tallies.items(), key=lambda row: -row[1].seconds)

    def _headline(self) -> str:
        calls, left = self.calls, sum(self.declined.values())
        return f"{calls:,} attention call{'s' * (calls != 1)} on headwise, {left:,} left to torch"


active: list[Usage] = []
_lock = threading.RLock()


def record(kind: CallKind, keys: int, seconds: float) -> None:
    tally = Tally(1, seconds, keys, keys)
    with _lock:
        for usage in active:
            usage._add(kind, tally)


def _table(rows: list[tuple[CallKind, Tally]]) -> list[str]:
    header = "function", "query", "keys", "dtype", "mask", "calls", "forward ms"
    cells: list[tuple[str, ...]] = [header]
    for kind, (calls, seconds, fewest, most) in rows[:_ROWS_SHOWN]:
        keys = str(most) if fewest == most else f"{fewest}-{most}"
        described = "x".join(map(str, kind.query)), keys, kind.dtype.removeprefix("torch.")
        cells.append((kind.function, *described, kind.mask, f"{calls:,}", f"{seconds * 1e3:,.1f}"))
    if rest := [tally for _, tally in rows[_ROWS_SHOWN:]]:
        calls, seconds = sum(x.calls for x in rest), sum(x.seconds for x in rest)
        cells.append((f"{len(rest):,} more", *[""] * 4, f"{calls:,}", f"{seconds * 1e3:,.1f}"))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    row = "".join(f"  {{:{side}{width}}}" for side, width in zip("<<<<<>>", widths, strict=True))
    return [row.format(*line) for line in cells]


def _unlock() -> None:
    """Another thread may have held it when this process was forked."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)
