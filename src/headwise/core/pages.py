"""Where each sequence's keys lie in a cache of shape (pages, page size, heads, head size).

A plain cache is the case of one page for each sequence.
"""

from typing import NamedTuple

import numpy as np

from headwise.core.errors import ShapeError


class CacheFullError(ShapeError, RuntimeError):
    """Code written for flash-attn catches RuntimeError."""


class Pages(NamedTuple):
    """A page table that `checked` has passed. Its arrays are int64, and its own."""

    name: str  # the argument that the table came from
    table: np.ndarray  # (batch, pages a sequence); entries past a sequence's end may be anything
    size: int
    starts: np.ndarray  # (batch,): the keys before these are left padding
    stops: np.ndarray  # (batch,)

    def checked(self, n_pages: int) -> "Pages":
        table = np.array(self.table, np.int64, order="C")
        if table.ndim != 2 or len(table) != len(self.stops):
            expected = f"({len(self.stops)}, pages)"
            raise ShapeError(f"{self.name} must have shape {expected}, got {table.shape}")
        capacity = table.shape[1] * self.size
        if (too_long := self.stops > capacity).any():
            entry = too_long.argmax()
            raise CacheFullError(
                f"the cache is full: sequence {entry} needs {self.stops[entry]} tokens, and has "
                f"room for {capacity}; allocate a longer cache, or more pages in block_table"
            )
        if (outside := self._used() & (table.view(np.uint64) >= n_pages)).any():
            entry, column = np.argwhere(outside)[0]
            raise ShapeError(
                f"{self.name} contains {table[entry, column]} for sequence {entry}, but the "
                f"cache's first axis has entries 0 to {n_pages - 1}"
            )
        return self._replace(table=table)

    def slots(self) -> tuple[np.ndarray, np.ndarray]:
        """The page and the slot of every key, one sequence after another."""
        entries, keys = ranges(self.starts, self.stops)
        columns, slots = np.divmod(keys, max(self.size, 1))
        return self.table[entries, columns], slots

    def last_slots(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Those of each sequence's last n keys, which are about to be written: (batch, n)."""
        columns, slots = np.divmod(self.stops[:, None] + np.arange(-n, 0), max(self.size, 1))
        pages = self.table[np.arange(len(columns))[:, None], columns]
        if (shared := np.bincount(self.table[self._used()])[pages] > 1).any():
            raise ValueError(
                f"{self.name} contains {pages[shared][0]} more than once, but new keys are written "
                "there; sequences may share only read-only cache entries"
            )
        return pages, slots

    def _used(self) -> np.ndarray:
        return np.arange(self.table.shape[1]) * self.size < self.stops[:, None]


class Sequences(NamedTuple):
    """The sequences of a varlen call. Their queries lie end to end, and their keys in pages."""

    cu_q: np.ndarray  # their checked boundaries among the queries. Later queries see no key
    pages: Pages
    window: tuple[int, int]  # how far a query sees to each side, aligned bottom-right

    def key(self) -> tuple[object, ...]:
        """Equal for sequences that lie alike."""
        numbers = self.cu_q, self.pages.table, self.pages.starts, self.pages.stops
        return *[x.tobytes() for x in numbers], self.pages.size, self.window


def ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every number in each of the ranges, end to end: (which range it is in, the number)."""
    counts = (stops - starts).clip(0)
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (starts + counts - counts.cumsum())[owners]
