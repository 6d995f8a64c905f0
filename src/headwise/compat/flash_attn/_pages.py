"""Where each sequence's tokens lie in a cache of shape (pages, page size, heads, head size).

A plain cache is the case of one page for each sequence.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headwise.core import arrays
from headwise.core.errors import ShapeError


class _CacheFullError(ShapeError, RuntimeError):
    """Code written for flash-attn catches RuntimeError."""


def on_host(name: str, values: Any) -> np.ndarray:
    return arrays.HOST.integers(name, values.cpu() if isinstance(values, Tensor) else values)


class Pages(NamedTuple):
    name: str  # the argument that the table came from
    table: np.ndarray  # (batch, pages a sequence); entries past a sequence's end may be anything
    size: int
    lengths: np.ndarray  # (batch,)

    def used(self, entry: int) -> np.ndarray:
        return self.table[entry, : -(-self.lengths[entry] // max(self.size, 1))]

    def check(self, n_pages: int) -> None:
        if self.table.ndim != 2 or len(self.table) != len(self.lengths):
            expected = f"({len(self.lengths)}, pages)"
            raise ShapeError(f"{self.name} must have shape {expected}, got {self.table.shape}")
        capacity = self.table.shape[1] * self.size
        for entry, length in enumerate(self.lengths):
            if length > capacity:
                raise _CacheFullError(
                    f"the cache is full: sequence {entry} needs {length} tokens, and has room "
                    f"for {capacity}; allocate a longer cache, or more pages in block_table"
                )
            pages = self.used(entry)
            if len(outside := pages[(pages < 0) | (pages >= n_pages)]):
                raise ShapeError(
                    f"{self.name} contains {outside[0]} for sequence {entry}, but the cache's "
                    f"first axis has entries 0 to {n_pages - 1}"
                )

    def last_slots(self, n: int) -> tuple[Tensor, Tensor]:
        """An index of each sequence's last n tokens, which are about to be written."""
        page, slot = np.divmod(self.lengths[:, None] - n + np.arange(n), max(self.size, 1))
        pages = np.take_along_axis(self.table, page, 1)  # (batch, n)
        users = Counter(page for entry in range(len(pages)) for page in self.used(entry).tolist())
        for shared in np.unique(pages).tolist():
            if users[shared] > 1:
                raise ValueError(
                    f"{self.name} contains {shared} more than once, but new keys are written "
                    "there; sequences may share only read-only cache entries"
                )
        return torch.from_numpy(pages), torch.from_numpy(slot)

    def read(self, cache: Tensor, entry: int) -> Tensor:
        """One sequence, (tokens, heads, head size): a view if its pages follow one another."""
        pages, length = self.used(entry), int(self.lengths[entry])
        if len(pages) and (np.diff(pages) == 1).all():
            chosen = cache[int(pages[0]) : int(pages[-1]) + 1]
        else:
            chosen = cache.index_select(0, arrays.like(pages, cache))
        return chosen.flatten(0, 1)[:length]
