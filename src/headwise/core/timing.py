"""Paired timing. A machine's speed drifts, so only ratios of neighbouring samples are compared."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

Call = Callable[[], object]

SAMPLE_SECONDS = 0.02  # a quicker call is repeated for this long
FEWEST_PAIRS = 3


class Timing(NamedTuple):
    """Medians over the pairs. A ratio is their time over ours, so above 1 is a gain."""

    ratio: float
    lowest: float  # of the ratios
    highest: float
    our_seconds: float
    their_seconds: float
    pairs: int


def seconds_per_call(call: Call) -> float:
    calls, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed < SAMPLE_SECONDS:
        call()
        calls, elapsed = calls + 1, time.perf_counter() - start
    return elapsed / calls


def alternate(
    ours: Call,
    theirs: Call,
    pairs: int,
    *,
    max_seconds: float = math.inf,
    sample: Callable[[Call], float] = seconds_per_call,
) -> Timing:
    """Time two warm calls in turn. After `max_seconds`, FEWEST_PAIRS are enough.

    Whatever must happen around a call without being timed goes in `sample`.
    """
    samples: list[tuple[float, float]] = []
    deadline = time.perf_counter() + max_seconds
    while len(samples) < pairs:
        samples.append((sample(ours), sample(theirs)))
        if len(samples) >= FEWEST_PAIRS and time.perf_counter() > deadline:
            break
    return summarize(samples)


def summarize(samples: Iterable[tuple[float, float]]) -> Timing:
    """Each sample is our seconds and theirs."""
    ours, theirs = zip(*samples, strict=True)
    ratios = [other / mine for mine, other in zip(ours, theirs, strict=True)]
    return Timing(
        ratio=statistics.median(ratios),
        lowest=min(ratios),
        highest=max(ratios),
        our_seconds=statistics.median(ours),
        their_seconds=statistics.median(theirs),
        pairs=len(ratios),
    )
