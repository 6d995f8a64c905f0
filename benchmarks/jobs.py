"""What a section is: a function from a plan to a list of jobs, each of which gives one record."""

from collections.abc import Callable
from typing import Any, NamedTuple

Record = dict[str, Any]

FULL_PAIRS = 9


class Plan(NamedTuple):
    pairs: int = FULL_PAIRS
    shrink: int = 1  # every length is divided by this

    def tokens(self, n: int) -> int:
        return max(1, n // self.shrink)

    @property
    def is_full(self) -> bool:
        return self.shrink == 1 and self.pairs >= FULL_PAIRS


class Job(NamedTuple):
    row: str
    run: Callable[[], Record]
    variant: str = ""  # tells apart the jobs of one row, such as its peers
