"""Which tokens of the whole sequence each rank holds.

    in rank order    0 0 0 0 1 1 1 1 2 2 2 2
    zigzag           0 0 1 1 2 2 2 2 1 1 0 0

Under a causal mask late queries cost the most, so zigzag gives every rank early and late ones.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor


class Run(NamedTuple):
    """Tokens that are neighbours both in the sequence and in a rank's tensor."""

    local: int  # where they begin in the tensor
    start: int  # where they begin in the sequence
    length: int

    def of(self, x: Tensor, dim: int = -2) -> Tensor:
        return x.narrow(dim, self.local, self.length)


def runs_by_rank(lengths: Sequence[int], zigzag: bool) -> list[list[Run]]:
    """The layout that follows from how many tokens each rank holds. Any lengths will do."""
    late = [n // 2 if zigzag else 0 for n in lengths]
    early = [n - m for n, m in zip(lengths, late, strict=True)]
    total = sum(lengths)
    return [
        [Run(0, early_end - n, n), Run(n, total - from_end, m)]
        for n, m, early_end, from_end in zip(
            early, late, accumulate(early), accumulate(late), strict=True
        )
    ]


def portion(runs: Sequence[Run], index: int, count: int) -> list[Run]:
    """One of `count` equal parts of every run, so that zigzag's parts are balanced too."""
    bounds = [(run.length * index // count, run.length * (index + 1) // count) for run in runs]
    return [
        Run(run.local + low, run.start + low, high - low)
        for run, (low, high) in zip(runs, bounds, strict=True)
    ]


def end_to_end(runs: Sequence[Run]) -> list[Run]:
    """The same tokens, in a tensor that holds nothing else."""
    ends = accumulate(run.length for run in runs)
    return [run._replace(local=end - run.length) for run, end in zip(runs, ends, strict=True)]
