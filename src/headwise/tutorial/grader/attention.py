"""Checking a learner's attention or whole layer, by matching it against wrong computations."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from headwise.tutorial.grader import exercises, mistakes
from headwise.tutorial.grader.exercises import Exercise, MaskKind, agree
from headwise.tutorial.grader.learner import Learner, Outcome
from headwise.tutorial.grader.mistakes import Variant
from headwise.tutorial.grader.parameters import Parameters
from headwise.tutorial.grader.report import Example, Report, compare

_LAYOUTS = {
    "attention": {4: "(batch, heads, n, d)", 3: "(batch, n, d)", 2: "(n, d)"},
    "layer": {3: "(batch, n, d_model)", 2: "(n, d_model)"},
}


class Attempt(NamedTuple):
    exercise: Exercise
    expected: np.ndarray
    outcome: Outcome

    @property
    def right(self) -> bool:
        return self.outcome.result is not None and agree(self.outcome.result, self.expected)

    @property
    def symptom(self) -> object:
        got = self.outcome.result
        if got is None:
            return self.outcome.error
        return got.shape == self.expected.shape, bool(np.isfinite(got).all())


class _Examiner:
    """Hands exercises to the function in the form that its signature asks for."""

    def __init__(self, learner: Learner, kind: str) -> None:
        self.learner, self.kind = learner, kind
        self.parameters = Parameters(learner, kind)

    def attempt(self, exercise: Exercise) -> Attempt:
        mask = exercise.mask if self.parameters.takes("mask") else None
        outcomes = []
        for form in [None] if mask is None else _mask_forms(exercise, mask):
            arguments, keywords = self.parameters.bind(exercise, form)
            outcomes.append(self.learner.call(*arguments, **keywords))
            if outcomes[-1].error is None:
                break
        outcome = outcomes[0] if outcomes[-1].error else outcomes[-1]
        return Attempt(exercise, exercise.expected, outcome)

    def readings(self) -> list[tuple[MaskKind, ...]]:
        """The masks to try. A function that takes none may still be causal by itself."""
        if self.parameters.takes("mask"):
            return [("all" if self.parameters.needs_mask else "none", "random", "causal")]
        return [("none", "causal")] if self.parameters.takes("causal") else [("none",), ("causal",)]

    def sit(self, rank: int) -> list[list[Attempt]]:
        return [
            [self.attempt(exercise) for exercise in exercises.suite(self.kind, rank, kinds)]
            for kinds in self.readings()
        ]


def _mask_forms(exercise: Exercise, mask: np.ndarray) -> Iterator[np.ndarray]:
    """One mask as different functions want it. The next is tried only if one raises."""
    first = next(iter(exercise.inputs.values()))
    for lead in [(), (len(first),), (len(first), 1)] if first.ndim > 2 else [()]:
        for dtype in bool, np.float64:  # torch refuses `1 - mask` for booleans
            yield np.broadcast_to(mask, (*lead, *mask.shape)).astype(dtype)


def examine(learner: Learner, kind: str) -> Report:
    examiner, layouts = _Examiner(learner, kind), _LAYOUTS[kind]
    sittings = {rank: examiner.sit(rank) for rank in layouts}
    rank = max(layouts, key=lambda rank: (_progress(sittings[rank]), rank))
    readings = sittings[rank]
    first = next(iter(readings[0][0].exercise.inputs))
    notes = [f"Tried in {learner.library}, with {first} as {layouts[rank]}."]
    if rank != max(layouts):
        notes.append(f"It does not take {layouts[max(layouts)]}.")
    if examiner.parameters.takes("mask"):
        notes.append("In the mask, True means that a key is visible.")

    for attempts in readings:
        if all(attempt.right for attempt in attempts):
            if attempts is not readings[0]:
                notes.append("It is causal: each query sees its own key and the earlier ones.")
            notes.append(f"It matches the reference on {len(attempts)} inputs, large scores too.")
            return Report(learner.name, kind, learner.library, notes=tuple(notes))

    for lower in range(rank - 1, 1, -1):
        if any(all(a.right for a in attempts) for attempts in sittings[lower]):
            notes.append(f"It is right for {layouts[lower]}; count axes from the end, as -1.")
            break
    found, attempts = _diagnose(kind, readings)
    failed = next(attempt for attempt in attempts if not attempt.right)
    example = _smallest(examiner, rank, failed)
    return Report(learner.name, kind, learner.library, found, example, tuple(notes))


def _progress(readings: list[list[Attempt]]) -> int:
    """2 if some result has the right shape, 1 if there is a result at all."""
    results = [(a.outcome.result, a.expected) for attempts in readings for a in attempts]
    return max(0 if got is None else 1 + (got.shape == want.shape) for got, want in results)


def _diagnose(kind: str, readings: list[list[Attempt]]) -> tuple[tuple[str, ...], list[Attempt]]:
    """The fewest mistakes that give the function's numbers, and the attempts that show them."""
    for count in range(3):
        for *ordinary, large in readings:
            for variants in _candidates(kind, ordinary, count):
                if _explains(variants, ordinary):
                    names = tuple(variant.mistake for variant in variants)
                    names += ("softmax_overflow",) * _overflows(variants, large)
                    return names, [*ordinary, large]
    # How hidden keys meet another mistake varies (-1e9 is not -inf), so try without them.
    unmasked = [a for a in readings[0][:-1] if a.exercise.mask_kind in ("none", "all")]
    for count in 1, 2:
        for variants in _candidates(kind, unmasked, count):
            if _explains(variants, unmasked):
                return tuple(variant.mistake for variant in variants), readings[0]
    return (), min(readings, key=_distance)


def _candidates(kind: str, attempts: list[Attempt], count: int) -> Iterator[tuple[Variant, ...]]:
    masked = any(attempt.exercise.mask_kind in ("random", "causal") for attempt in attempts)
    for variants in combinations(mistakes.variants(kind, masked), count):
        stages = {variant.stage for variant in variants}
        # Along another axis, a sound mask of -1e9 can act just like an unsound one.
        ambiguous = "softmax" in stages and stages & {"visible", "weigh"}
        if len(stages) == count and not ambiguous:
            yield variants


def _explains(variants: Sequence[Variant], attempts: list[Attempt]) -> bool:
    """Whether these mistakes give every result, and at least one wrong result bears them out."""
    borne_out = False
    for attempt in attempts:
        got = attempt.outcome.result
        if got is None:
            continue
        computed = mistakes.compute(attempt.exercise, *variants)
        if computed is None or computed[0].shape != got.shape:
            return False
        result, seeing = computed
        if len(seeing) == got.shape[-2]:  # a query that sees nothing has no agreed result
            got, result = got[..., seeing, :], result[..., seeing, :]
        if not agree(got, result):
            return False
        borne_out |= not attempt.right and bool(np.isfinite(result).any())
    return borne_out if variants else all(attempt.right for attempt in attempts)


def _overflows(variants: Sequence[Variant], large: Attempt) -> bool:
    """Whether large scores alone make the result non-finite."""
    computed, got = mistakes.compute(large.exercise, *variants), large.outcome.result
    if computed is None or not np.isfinite(computed[0]).all():
        return False
    return large.outcome.error is OverflowError if got is None else not np.isfinite(got).all()


def _distance(attempts: list[Attempt]) -> float:
    """How far the function is from a reading, on the square exercise that all readings share."""
    _, expected, outcome = attempts[-2]
    if outcome.result is None or outcome.result.shape != expected.shape:
        return np.inf
    return float(np.nan_to_num(abs(outcome.result - expected), nan=1.0).mean())


def _smallest(examiner: _Examiner, rank: int, failed: Attempt) -> Example:
    """The smallest exercise that fails in the same way, or else the one that failed."""
    for exercise in exercises.smaller(examiner.kind, rank, failed.exercise):
        attempt = examiner.attempt(exercise)
        if not attempt.right and attempt.symptom == failed.symptom:
            failed = attempt
            break
    exercise, expected, (got, trouble, _) = failed
    inputs = (
        exercise.inputs if exercise.mask is None else {**exercise.inputs, "mask": exercise.mask}
    )
    return Example(inputs, expected, got, trouble if got is None else compare(got, expected))
