"""Times one call of a model without and with headwise, and says what ran where."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Any, TypeVar

import numpy as np

from headwise.core import arrays, timing
from headwise.core.errors import needs_extra

with needs_extra("torch"):
    import torch

from headwise.takeover import usage
from headwise.takeover.acceleration import switchable

__all__ = ["compare"]

Model = TypeVar("Model", bound=torch.nn.Module)

_PAIRS, _MAX_SECONDS = 9, 10.0


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. The counts are of one call.

    Attributes:
        speedup: The time without headwise over the time with it: the median of alternating pairs.
        difference: The largest between the two results. NaN if they hold nothing to compare.
    """

    speedup: float
    difference: float
    seconds_without: float
    seconds_with: float
    pairs: int
    whole_blocks: int
    other_blocks: dict[str, int]  # that ran their own forward, by reason
    attention_calls: int  # on headwise, outside whole blocks
    left_to_torch: dict[str, int]  # attention calls, by reason
    on_headwise_anyway: int  # calls without acceleration too, as under `install`

    def __repr__(self) -> str:
        times = f"{duration(self.seconds_without)} without, {duration(self.seconds_with)} with"
        difference = f"The largest difference between the results is {self.difference:.2g}."
        if math.isnan(self.difference):
            difference = "The results hold nothing to compare."
        speed = f"{self.speedup:.2f} times as fast with headwise: {times} ({self.pairs} pairs)."
        return "\n".join([speed, difference, *self._what_ran()])

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_comparison, (vars(self),)

    def _what_ran(self) -> list[str]:
        lines = []
        if self.whole_blocks:
            lines.append(f"{_count(self.whole_blocks, 'block')} ran whole on headwise.")
        for reason, calls in self.other_blocks.items():
            lines.append(f"{_count(calls, 'block')} did not run whole: {reason}.")
        if not (self.whole_blocks or self.other_blocks):
            lines.append("No block ran whole: the call reached none of a kind that headwise knows.")
        if self.attention_calls:
            lines.append(f"{_count(self.attention_calls, 'attention call')} ran on headwise.")
        for reason, calls in self.left_to_torch.items():
            lines.append(f"{_count(calls, 'attention call')} went to torch: {reason}.")
        if self.on_headwise_anyway:
            calls_text = _count(self.on_headwise_anyway, "call")
            lines.append(f"{calls_text} ran on headwise on both sides, as under `install`.")
        return lines


def _rebuild_comparison(fields: dict[str, Any]) -> Comparison:
    return Comparison(**fields)


_rebuild_comparison.__module__ = "headwise"  # as pickles name it


def compare(model: Model, run: Callable[[Model], Any]) -> Comparison:
    """Time `run(model)` without and with headwise, and compare its results. Print the report.

    The model may be accelerated or not, and is left as it was. Both results are computed from the
    same state of torch's generator.

    Args:
        run: Any call, such as `lambda m: m.encode(texts)`. It is run for about ten seconds, and
            at least eight times.
    """
    if not callable(run):
        raise TypeError(f"run must be a function of the model, not a {type(run).__name__}")
    with switchable(model) as switch:

        def first_call(on: bool) -> tuple[list[Any], usage.Usage]:
            switch(on)
            with torch.random.fork_rng([]), usage.count() as counts:
                return list(_leaves(run(model))), counts

        def call() -> None:
            run(model)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()

        def sample(side: Any) -> float:
            side()
            # After a switch, a quick call is mostly spent reading the blocks again.
            seconds = timing.seconds_per_call(call)
            return timing.seconds_per_call(call) if seconds < 0.5 else seconds

        (theirs, baseline), (ours, counts) = first_call(False), first_call(True)
        sides = partial(switch, True), partial(switch, False)
        times = timing.alternate(*sides, _PAIRS, max_seconds=_MAX_SECONDS, sample=sample)
    whole = counts._whole_blocks()
    return Comparison(
        speedup=times.ratio,
        difference=_difference(ours, theirs),
        seconds_without=times.their_seconds,
        seconds_with=times.our_seconds,
        pairs=times.pairs,
        whole_blocks=whole,
        other_blocks=counts._own_forwards(),
        attention_calls=counts.calls - whole,
        left_to_torch=counts.declined,
        on_headwise_anyway=baseline.calls,
    )


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def _count(n: int, noun: str) -> str:
    return f"1 {noun}" if n == 1 else f"{n:,} {noun}s"


def _leaves(result: Any) -> Iterator[Any]:
    """Copies of the arrays, numbers and strings in a result."""
    if isinstance(result, Mapping | list | tuple):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _leaves(part)
    elif isinstance(result, torch.Tensor) and result.is_nested:
        yield from _leaves(result.unbind())
    elif isinstance(result, torch.Tensor) and result.layout is not torch.strided:
        yield from _leaves(result.to_dense())
    elif isinstance(result, str | Number | np.ndarray | torch.Tensor):
        yield np.array(arrays.to_numpy(result))


def _difference(ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    """Infinite where they differ in shape or in text, or where only one is NaN."""
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return math.inf
    largest = 0.0 if ours else math.nan
    for mine, other in zip(ours, theirs, strict=True):
        if mine.dtype.kind not in "biuf" or other.dtype.kind not in "biuf":
            largest = largest if np.array_equal(mine, other) else math.inf
            continue
        differ = (mine != other) & ~(np.isnan(mine) & np.isnan(other))
        gaps = np.abs(mine[differ].astype(np.float64) - other[differ])
        largest = max(largest, float(np.where(np.isnan(gaps), math.inf, gaps).max(initial=0)))
    return largest
