"""Masks that use a number in place of -inf. Ordinary inputs may not show that it is too high."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from headwise.tutorial.grader import variants as known
from headwise.tutorial.grader.conventions import Convention, MaskForm
from headwise.tutorial.grader.exercises import LARGE_GAIN, Exercise, agree
from headwise.tutorial.grader.search import Finding, MistakeSearch, Trial
from headwise.tutorial.grader.variants import Variant

_LOW_ENOUGH = -1e4  # as in BERT and GPT-2, even if the scale is applied afterwards
_SEEDS = 64
_BISECTIONS = 30


def hardest_trials(search: MistakeSearch, right: Finding) -> Iterator[Trial]:
    """For each of its masks, a trial with scores so low that `_LOW_ENOUGH` only just hides."""
    convention = right.convention
    plain = search.first_trial(convention).exercise
    kinds = [plain.mask_kind] if right.assumed.causal != "never" else []
    if convention.mask:
        kinds.append(convention.mask.kinds[0])
    wanted_gap = -_LOW_ENOUGH / search.head_size(right) ** 0.5 / 2
    for kind in kinds:
        # One gain must serve both kinds of mask, so choose an input whose two gaps are alike.
        best_ratio, best = 0.0, None
        for seed in range(_SEEDS):
            exercise = search.exercise(plain.sizes, kind, LARGE_GAIN, seed)
            smaller, larger = sorted(_gaps(search, right, exercise))
            if larger > 0 and (best is None or smaller / larger > best_ratio):
                gain = LARGE_GAIN * (wanted_gap / larger) ** 0.5
                best_ratio, best = smaller / larger, (gain, seed)
            if best_ratio > 0.6:
                break
        if best:
            yield search.trial(convention, search.exercise(plain.sizes, kind, *best))


def _gaps(search: MistakeSearch, right: Finding, exercise: Exercise) -> list[float]:
    """How far a mask must lower a hidden score: from 0 if it fills, and from itself if it adds."""
    gaps = []

    def measure(scores: np.ndarray, visible: np.ndarray, softmax: Callable[..., Any]) -> np.ndarray:
        best_visible = np.where(visible, scores, -np.inf).max(-1)
        best_hidden = np.where(visible, -np.inf, scores).max(-1)
        counted = visible.any(-1) & ~visible.all(-1) & exercise.real_queries[:, None]
        for gap in -best_visible, best_hidden - best_visible:
            gaps.append(float(gap.max(where=counted, initial=0)))
        return scores

    search.compute(exercise, right.assumed, (*right.variants, Variant("", weigh=measure)), few=True)
    return gaps


def leaks(search: MistakeSearch, right: Finding, trial: Trial) -> Iterator[tuple[float, Finding]]:
    """The numbers that, filled in or added, give the trial's result, each with its finding."""
    got, expected = trial.attempt.got, search.expected(right, trial.exercise)
    if got is None or expected is None or got.shape != expected.shape:
        return
    hides_something = right.assumed.causal != "never" or not trial.exercise.hides_nothing
    if not hides_something or not trial.attempt.is_finite:
        return

    def result(variant: Variant) -> np.ndarray:
        computed: Any = search.compute(trial.exercise, right.assumed, (*right.variants, variant))
        return right.convention.arrange(computed.output)

    for masking in known.filling_scores, known.adding_to_scores:
        # As the number rises, the result moves steadily this way.
        direction = result(masking(0)) - expected
        low, high = _LOW_ENOUGH, 0.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            if np.vdot(result(masking(middle)) - got, direction) > 0:
                high = middle
            else:
                low = middle
        finding = right._replace(variants=(*right.variants, masking(high)))
        ignored = masking is known.adding_to_scores and high > -0.01
        if not ignored and search.fits(finding, trial):
            yield high, finding


def find_leak(search: MistakeSearch, conventions: Sequence[Convention]) -> Finding | None:
    """A number so small that it shows on ordinary inputs, as -5 does."""
    tried = set()
    for convention in conventions:
        for assumed in search.assumptions(convention):
            right, first = Finding(convention, assumed), search.first_trial(convention)
            if first.attempt.got is None:
                break
            if assumed.causal == "never" and not search.fits(right, first):
                continue
            trials = search.trials(convention)
            failed = [trial for trial in trials if not search.fits(right, trial)]
            if not failed or any(trial.attempt.got is None for trial in failed):
                continue
            key = assumed, *((e, np.asarray(attempt.got).tobytes()) for e, attempt, _ in failed)
            if key in tried:
                continue
            tried.add(key)
            # Each has its own number, since one that is scaled afterwards depends on d_k.
            if all(any(leaks(search, right, trial)) for trial in failed):
                _, finding = next(leaks(search, right, failed[0]))
                return finding
    return None


def with_number_checked(search: MistakeSearch, finding: Finding) -> Finding:
    """Some code for a mask of 0 and 1 passes by accident, in float64 or on a mask of 0 and -inf."""
    form = finding.convention.mask
    if not form or "k" not in form.axes:
        return finding
    exercises = (trial.exercise for trial in search.trials(finding.convention))
    exercise = next(x for x in exercises if x.mask_kind == form.kinds[0])
    visible, hidden = (
        finding.convention._replace(mask=MaskForm(meaning, form.axes, float))
        for meaning in ("visible", "hidden")
    )
    for convention in visible, hidden:
        if raising := _raising_visible(search, finding, search.trial(convention, exercise)):
            return raising
    if form.meaning == "additive" and not finding.variants:
        return _too_small(search, Finding(visible, finding.assumed), exercise) or finding
    return finding


def _raising_visible(search: MistakeSearch, finding: Finding, trial: Trial) -> Finding | None:
    """`scores + mask * 1e9` rounds the visible scores, and that rounding gives it away."""
    others = tuple(variant for variant in finding.variants if not variant.of_mask)
    got: Any = trial.attempt.got
    unrounded = search.expected(finding._replace(variants=others), trial.exercise)
    for variant in known.RAISING_VISIBLE:
        raising = finding._replace(variants=(*others, variant))
        rounded = search.expected(raising, trial.exercise)
        if rounded is None or not agree(got, rounded):
            continue
        if 100 * abs(got - rounded).max() < abs(got - unrounded).max():
            return raising
    return None


def _too_small(search: MistakeSearch, right: Finding, exercise: Exercise) -> Finding | None:
    """`scores + (1 - mask) * -5`. Given 0 and 1, a true additive mask lowers by 1 at the most."""
    trial = search.trial(right.convention, exercise)
    if search.fits(right, trial):  # so it is for 0 and 1, and its hardest trials will name the leak
        leaking = not all(search.fits(right, hard) for hard in hardest_trials(search, right))
        return right if leaking else None
    return next((leak for number, leak in leaks(search, right, trial) if number < -1.01), None)
