"""Which tokens of the whole sequence each rank holds.

    in rank order    0 0 0 0 1 1 1 1 2 2 2 2
    zigzag           0 0 1 1 2 2 2 2 1 1 0 0

Under a causal mask late queries cost the most, so zigzag gives every rank early and late ones.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor


class Segment(NamedTuple):
    """Tokens that are neighbours both in the sequence and in a rank's tensor."""

    local: int  # where they begin in the tensor
    start: int  # where they begin in the sequence
    length: int

    @property
    def in_sequence(self) -> slice:
        return slice(self.start, self.start + self.length)

    def of(self, x: Tensor, dim: int = -2) -> Tensor:
        return x.narrow(dim, self.local, self.length)


def segments_by_rank(lengths: Sequence[int], zigzag: bool) -> list[list[Segment]]:
    """The layout that follows from how many tokens each rank holds. Any lengths will do."""
    late = [n // 2 if zigzag else 0 for n in lengths]
    early = [n - m for n, m in zip(lengths, late, strict=True)]
    total = sum(lengths)
    return [
        [Segment(0, early_end - n, n), Segment(n, total - from_end, m)]
        for n, m, early_end, from_end in zip(
            early, late, accumulate(early), accumulate(late), strict=True
        )
    ]


def portion(segments: Sequence[Segment], index: int, count: int) -> list[Segment]:
    """One of `count` equal parts of every segment, so that zigzag's parts are balanced too."""
    bounds = [
        (segment.length * index // count, segment.length * (index + 1) // count)
        for segment in segments
    ]
    return [
        Segment(segment.local + low, segment.start + low, high - low)
        for segment, (low, high) in zip(segments, bounds, strict=True)
    ]


def packed(segments: Sequence[Segment]) -> list[Segment]:
    """The same tokens, in a tensor that holds nothing else."""
    ends = accumulate(segment.length for segment in segments)
    return [
        segment._replace(local=end - segment.length)
        for segment, end in zip(segments, ends, strict=True)
    ]
