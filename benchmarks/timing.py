"""What the benchmarks add to `headwise.core.timing`: checks, and records for the results file."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import numba
import torch

import headwise
from benchmarks.jobs import Record
from headwise.core import timing
from headwise.core.timing import seconds_per_call

Call = Callable[[], Any]


class Disagreement(Exception):
    """The two sides of a pair do not compute the same thing."""


def use_threads(count: int) -> None:
    numba.set_num_threads(count)  # first, since starting Numba's pool changes torch's count
    torch.set_num_threads(count)


def check_agreement(ours: Any, theirs: Any) -> None:
    """Compare tensors, or tuples of them. This catches a wrong computation, not lost digits."""
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
    for mine, other in pairs:
        if mine.shape != other.shape:
            raise Disagreement(f"shapes differ: {tuple(mine.shape)} and {tuple(other.shape)}")
        tolerance = max(1e-3, 4 * torch.finfo(mine.dtype).eps) * float(other.abs().max())
        error = float((mine.float() - other.float()).abs().max())
        if not error <= tolerance:
            raise Disagreement(f"results differ by {error:.2g}")


def compare(ours: Call, theirs: Call, pairs: int, *, two_pools: bool = False) -> Record:
    """Warm both up, check that they agree, and time them in turn."""
    check_agreement(ours(), theirs())
    return alternate(ours, theirs, pairs, two_pools=two_pools)


def alternate(ours: Call, theirs: Call, pairs: int, *, two_pools: bool = False) -> Record:
    """Time two warm calls in turn. With `two_pools`, each waits for the other's threads to idle."""

    def sample(call: Call) -> float:
        if two_pools:
            _wait_for_idle_threads()
        return seconds_per_call(call)

    return timing.alternate(ours, theirs, pairs, sample=sample)._asdict()


def under_install(call: Call, pairs: int) -> Record:
    """One call with `install` and without it. Installing is not timed."""

    def ours() -> float:
        with headwise.install():
            call()
            return seconds_per_call(call)

    with headwise.install():
        result = call()
    check_agreement(result, call())
    return summarize_pairs((ours(), seconds_per_call(call)) for _ in range(pairs))


def share_of_limit(
    ours: Call, amount: float, limit: Call, limit_amount: float, pairs: int
) -> Record:
    """Our rate over the limit's, where each call does that amount, in FLOPs or in bytes."""
    ours(), limit()
    times = alternate(ours, limit, pairs)
    return {
        **times,
        "share": times["ratio"] * amount / limit_amount,
        "our_rate": amount / times["our_seconds"],
        "limit_rate": limit_amount / times["their_seconds"],
    }


def summarize_pairs(samples: Iterable[tuple[float, float]]) -> Record:
    return timing.summarize(samples)._asdict()


def _wait_for_idle_threads(pause: float = 0.005, max_waits: int = 100) -> None:
    """Idle workers spin for a while, on the cores that the other side is about to use."""
    for _ in range(max_waits):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return
