"""Checking a learner's attention or whole layer, by matching it against wrong computations."""

from collections.abc import Iterator, Sequence
from itertools import chain, combinations

import numpy as np

from headwise.tutorial.grader import exercises, mistakes
from headwise.tutorial.grader.exercises import agree
from headwise.tutorial.grader.learner import Attempt, Learner
from headwise.tutorial.grader.mistakes import Variant
from headwise.tutorial.grader.parameters import Caller
from headwise.tutorial.grader.report import Report, example_of

_LAYOUTS = {
    "attention": {4: "(batch, heads, n, d)", 3: "(batch, n, d)", 2: "(n, d)"},
    "layer": {3: "(batch, n, d_model)", 2: "(n, d_model)"},
}


def grade(learner: Learner, kind: str) -> Report:
    caller, layouts = Caller(learner, kind), _LAYOUTS[kind]
    by_rank = {
        rank: [
            [caller.attempt(exercise) for exercise in exercises.suite(kind, rank, mask_kinds)]
            for mask_kinds in caller.mask_suites()
        ]
        for rank in layouts
    }
    rank = max(layouts, key=lambda rank: (max(a.progress for a in chain(*by_rank[rank])), rank))
    suites = by_rank[rank]
    first = next(iter(suites[0][0].exercise.inputs))
    notes = [f"Tried in {learner.library}, with {first} as {layouts[rank]}."]
    if rank != max(layouts):
        notes.append(f"It does not take {layouts[max(layouts)]}.")
    if caller.takes("mask"):
        notes.append("In the mask, True means that a key is visible.")

    for attempts in suites:
        if all(attempt.right for attempt in attempts):
            if attempts is not suites[0]:
                notes.append("It is causal: each query sees its own key and the earlier ones.")
            notes.append(f"It matches the reference on {len(attempts)} inputs, large scores too.")
            return Report(learner.name, kind, learner.library, notes=tuple(notes))

    for lower in range(rank - 1, 1, -1):
        if any(all(a.right for a in attempts) for attempts in by_rank[lower]):
            notes.append(f"It is right for {layouts[lower]}; count axes from the end, as -1.")
            break
    found, attempts = _diagnose(kind, suites)
    failed = next(attempt for attempt in attempts if not attempt.right)
    smaller = map(caller.attempt, exercises.smaller(kind, rank, failed.exercise))
    smallest = next((a for a in smaller if not a.right and _symptom(a) == _symptom(failed)), failed)
    return Report(learner.name, kind, learner.library, found, example_of(smallest), tuple(notes))


def _symptom(attempt: Attempt) -> object:
    return attempt.error, attempt.progress, attempt.got is None or np.isfinite(attempt.got).all()


def _diagnose(kind: str, suites: list[list[Attempt]]) -> tuple[tuple[str, ...], list[Attempt]]:
    """The fewest mistakes that give the function's numbers, and the attempts that show them."""
    for count in range(3):
        for *ordinary, large in suites:
            for variants in _candidates(kind, ordinary, count):
                if _explains(variants, ordinary):
                    names = tuple(variant.mistake for variant in variants)
                    names += ("softmax_overflow",) * _overflows(variants, large)
                    return names, [*ordinary, large]
    # How masking interacts with another mistake varies (-1e9 is not -inf), so try without them.
    unmasked = [a for a in suites[0][:-1] if a.exercise.mask_kind in ("none", "all")]
    for count in 1, 2:
        for variants in _candidates(kind, unmasked, count):
            if _explains(variants, unmasked):
                return tuple(variant.mistake for variant in variants), suites[0]
    return (), min(suites, key=_distance)


def _candidates(kind: str, attempts: list[Attempt], count: int) -> Iterator[tuple[Variant, ...]]:
    masked = any(attempt.exercise.mask_kind in ("random", "causal") for attempt in attempts)
    for variants in combinations(mistakes.variants(kind, masked), count):
        stages = {variant.stage for variant in variants}
        # Along another axis, a correct mask of -1e9 can act just like a wrong one.
        ambiguous = "softmax" in stages and stages & {"visible", "weigh"}
        if len(stages) == count and not ambiguous:
            yield variants


def _explains(variants: Sequence[Variant], attempts: list[Attempt]) -> bool:
    """Whether these mistakes give every result, and at least one wrong result confirms them."""
    confirmed = False
    for attempt in attempts:
        got = attempt.got
        if got is None:
            continue
        computed = mistakes.compute(attempt.exercise, *variants)
        if computed is None or computed[0].shape != got.shape:
            return False
        result, nonempty = computed
        if len(nonempty) == got.shape[-2]:  # a fully masked row has no agreed result
            got, result = got[..., nonempty, :], result[..., nonempty, :]
        if not agree(got, result):
            return False
        confirmed |= not attempt.right and bool(np.isfinite(result).any())
    return confirmed if variants else all(attempt.right for attempt in attempts)


def _overflows(variants: Sequence[Variant], large: Attempt) -> bool:
    """Whether large scores alone make the result non-finite."""
    computed, got = mistakes.compute(large.exercise, *variants), large.got
    if computed is None or not np.isfinite(computed[0]).all():
        return False
    return large.error is OverflowError if got is None else not np.isfinite(got).all()


def _distance(attempts: list[Attempt]) -> float:
    """How far the function is from a suite, on the square exercise that all suites share."""
    square = attempts[-2]
    if square.progress < 2:
        return np.inf
    return float(np.nan_to_num(abs(square.got - square.exercise.expected), nan=1.0).mean())
