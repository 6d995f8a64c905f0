"""The verdict on a learner's attention, layer or module."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from inspect import Parameter
from itertools import islice, product
from typing import Any

import numpy as np

from headwise.tutorial.grader.conventions import (
    CHOICES,
    FLAG,
    Convention,
    Fixed,
    MaskForm,
    how_to_fix,
    mask_forms,
    spelled,
)
from headwise.tutorial.grader.exercises import LONG, ExerciseSizes, Weights
from headwise.tutorial.grader.parameters import Caller, is_flag, is_scale
from headwise.tutorial.grader.report import Report, Verdict, example_of
from headwise.tutorial.grader.search import Finding, Search, Trial
from headwise.tutorial.grader.variants import BOTH_INTERLEAVED

# Head sizes that code may be written for, and the most mistakes to look for at each.
_USUAL_HEAD_SIZES = {8: 0, 16: 0, 32: 0, 128: 0, 64: 1}
_MOST_SMALLER = 400  # inputs tried for a small example


def grade_function(caller: Caller, kind: str, fixed: Fixed, declared: dict[str, int]) -> Report:
    """`declared` has the sizes that the code is written for, if any."""
    merged, d_model = caller.task.merged, declared.get("d_model", 0)
    told = any(map(caller.takes, ("n_heads", "d_k"))) or not caller.learner.positional
    heads = declared.get("n_heads") or (1 if merged and not told else 4 if d_model % 3 else 3)
    d_k = declared.get("d_k") or d_model // heads * (merged or "n_heads" in declared)

    def sizes(d_k: int) -> ExerciseSizes:
        return ExerciseSizes(3 if heads == 2 else 2, heads, 5, 5, d_k, d_k)

    report = grade(caller, kind, fixed, sizes(d_k or ExerciseSizes().d_k), any_d_k=not d_k)
    if report.verdict == "unjudged" and not d_k:  # it may divide by a number of its own
        for size, most in _USUAL_HEAD_SIZES.items():
            judge = _Judge(_search(caller, caller.first_mask, sizes(size)), kind, fixed)
            found = judge.explained(most)
            if (
                found is not None
                and found.verdict != "unjudged"
                and "scale" not in str(found.mistakes)
            ):
                report, d_k = grade(caller, kind, fixed, sizes(size)), size
                break
    return replace(report, conditions=(*report.conditions, *[f"d_k is {d_k}"] * bool(d_k)))


def grade(
    caller: Caller,
    kind: str,
    fixed: Fixed,
    sizes: ExerciseSizes,
    own_weights: Sequence[Weights] = (),
    any_d_k: bool = False,
) -> Report:
    """Each parameter that takes a mask is tried in turn, and `fixed` is about the first."""

    def judge(mask: Parameter | None, fixed: Fixed) -> Report:
        return _Judge(_search(caller, mask, sizes, own_weights, any_d_k), kind, fixed).report()

    report = judge(caller.first_mask, fixed)
    if "mask_ignored" in report.mistakes and caller.drop_guessed_mask():
        report = judge(None, fixed)
    for mask in caller.masks[1:] if report.ok else ():
        other = judge(mask, report.conventions | {"mask": None})
        if other.ok:
            condition = f", if {other.conditions[0]}" if other.conventions["mask"] else ""
            note = f"With {mask.name} it is right too{condition}."
        elif is_flag(mask) and other.example and other.example.got is None:
            note = f"{mask.name} is not checked: it raises an error without a mask."
        else:
            return replace(other, notes=(*other.notes, f"This is with {mask.name}."))
        report = replace(report, notes=(*report.notes, note))
    return report


def _search(
    caller: Caller,
    mask: Parameter | None,
    sizes: ExerciseSizes,
    own_weights: Sequence[Weights] = (),
    any_d_k: bool = False,
) -> Search:
    others = {}
    if caller.task.inputs > 1:
        others["more keys than queries"] = sizes._replace(n_k=sizes.n_q + 2)
    if not caller.task.merged:
        others["a d_v other than d_k"] = sizes._replace(d_v=sizes.d_k + 3)
    if any_d_k:
        others[f"a d_k other than {sizes.d_k}"] = sizes._replace(d_k=6, d_v=6)
    return Search(caller, mask, sizes, others, own_weights)


def conventions_for(
    caller: Caller, mask: Parameter | None, fixed: Fixed, batched: bool
) -> list[Convention]:
    layouts = ["bnd", "nbd", "bdn"] if caller.task.merged else ["bhnd", "bnhd", "bnd"]
    if fixed["layout"] and not caller.task.merged:
        layouts = [fixed["layout"]] * batched
    elif not batched:
        layouts = ["nd", "dn"]
    weights: Sequence[str | None] = [None]
    if caller.task.matrices:
        weights = [fixed["weights"]] if fixed["weights"] else CHOICES["weights"]

    def forms(layout: str) -> Iterable[MaskForm | None]:
        if mask is None:
            return [None]
        return [FLAG] if is_flag(mask) else mask_forms(layout, fixed["mask"])

    return [Convention(x, form, w) for x, w in product(layouts, weights) for form in forms(x)]


class _Judge:
    def __init__(self, search: Search, kind: str, fixed: Fixed) -> None:
        self.search, self.kind, self.fixed, self.caller = search, kind, fixed, search.caller
        self.first = "x" if self.caller.task.merged and not self.caller.takes("k") else "q"
        self.batched = conventions_for(self.caller, search.mask, fixed, True)
        self.unbatched = conventions_for(self.caller, search.mask, fixed, False)

    def report(self) -> Report:
        report = self.explained(most=2)
        return self._unexplained() if report is None else report

    def explained(self, most: int) -> Report | None:
        # Code that runs on a batch is judged on one: softmax(axis=1) is right only without.
        for conventions in self.batched, self.unbatched:
            if finding := self.search.find(conventions, most):
                return self._found(finding)
            if finding := self.search.find_without_mask(conventions, most):
                return self._found(finding, mask_known=False)
        return None

    def _found(self, finding: Finding, mask_known: bool = True) -> Report:
        search, (convention, reading, variants) = self.search, finding
        own, trials = reading.weights, search.trials(convention)
        if any(variant.mistake == "values_not_weighted" for variant in variants):
            own = None  # W_q and W_k have no effect then, so what was found of them is void
        notes = list(own.notes if own else ())
        if own and BOTH_INTERLEAVED in variants:
            variants = tuple(variant for variant in variants if variant is not BOTH_INTERLEAVED)
            notes.append("Its heads take every n-th column, in the split and the merge alike.")
        right = finding._replace(variants=tuple({*finding.variants} - {*variants}))
        mistakes = [*(own.mistakes if own else ()), *(variant.mistake for variant in variants)]
        large = search.first_trial(convention, large=True)
        if self._overflows(finding, large):
            mistakes.append("softmax_overflow")
        if any("softmax" in variant.stages for variant in variants):
            # Along another axis a mask may empty a whole row, and NaN fits any convention.
            mask_known &= all(
                t.attempt.got is None or np.isfinite(t.attempt.got).all() for t in trials
            )
        shown = convention if mask_known else convention._replace(mask=None)

        knobs = [p.name for p in self.caller.learner.parameters if is_scale(p)]
        if knobs and any("scale" in name for name in mistakes):
            notes.append(f"Its scale is not 1/sqrt(d_k), but {knobs[0]} was left at its default.")
            return self._report("unjudged", right, shown, notes, trials[0])
        if mistakes:
            if own and "heads_interleaved" in mistakes:
                notes.append("Training from scratch makes up for this; loaded weights do not.")
            ran = [trial for trial in trials if trial.attempt.got is not None]
            wrong = next((t for t in (*ran, large) if not search.fits(right, t)), ran[0])
            report = self._report("wrong", right, shown, notes, wrong, mistakes)
            alone = search.find(self.unbatched, 0) if variants else None
            if alone and not alone.variants:
                note = "It is right without a batch. For both, count axes from the end, as -1."
                conditions = *report.conditions, "it is meant to take a batch"
                return replace(report, notes=(*report.notes, note), conditions=conditions)
            return report
        extremes = [large, *search.long_trials(convention)]
        if failed := next((trial for trial in extremes if not search.fits(finding, trial)), None):
            what = "large scores" if failed is large else f"{LONG} tokens"
            notes.append(f"It matches the reference on small inputs, but not with {what}.")
            return self._report("unjudged", right, shown, notes, failed)
        notes += self._limits(finding, trials + extremes)
        return self._report("right", right, shown, notes)

    def _limits(self, finding: Finding, trials: list[Trial]) -> Iterator[str]:
        """The notes on right code."""
        convention, reading, _ = finding
        ran = [trial for trial in trials if trial.attempt.got is not None]
        if reading.causal == "never" and not self.caller.masks:
            yield "It has no mask: every query sees every key."
        for limit in dict.fromkeys(trial.limit for trial in trials if trial.attempt.got is None):
            if reading.causal == "never" or "keys" not in limit:
                yield f"It does not take {limit}, which attention in general allows."
        yield f"It matches the reference on {len(ran)} inputs, large scores too."
        yield from convention.alternatives(self.fixed)
        if convention.layout == "bnd" and not self.caller.task.merged:
            yield f"If it was to take {spelled('bhnd')}, {how_to_fix('layout', 'bhnd')}."

    def _overflows(self, finding: Finding, large: Trial) -> bool:
        """Whether large scores alone make the result non-finite."""
        expected, got = self.search.expected(finding, large.exercise), large.attempt.got
        if expected is None or not np.isfinite(expected).all():
            return False
        return large.attempt.error is OverflowError if got is None else not np.isfinite(got).all()

    def _unexplained(self) -> Report:
        """Show the convention under which the code came furthest."""
        search, conventions = self.search, [*self.batched, *self.unbatched]

        def progress(finding: Finding) -> tuple[Any, ...]:
            trials = [trial for trial in search.trials(finding.convention) if not trial.limit]
            expected = search.expected(finding, trials[0].exercise)
            shaped = trials[0].attempt.shape == getattr(expected, "shape", None)
            ran = trials[-1].attempt.got is not None
            right = sum(search.fits(finding, trial) for trial in trials)
            return right, shaped, ran, trials[-1].attempt.lines

        best = max((Finding(c, r) for c in conventions for r in search.readings(c)), key=progress)
        failed = next(t for t in search.trials(best.convention) if not search.fits(best, t))
        results = [[t.attempt.got for t in search.trials(c) if not t.limit] for c in conventions]
        complete: list[Any] = [gots for gots in results if gots[-1] is not None]
        # NaN under every convention that it takes is no matter of convention.
        wrong = complete and not any(all(np.isfinite(x).all() for x in gots) for gots in complete)
        notes = []
        if failed.exercise.mask is not None and wrong:
            notes.append("If the mask is multiplied by -inf, note that 0 * inf is NaN.")
        elif failed.exercise is not search.first_trial(best.convention).exercise:
            notes.append(f"It is right, except with {failed.limit or 'a mask'}.")
        verdict: Verdict = "wrong" if wrong else "unjudged"
        shown = best.convention._replace(mask=None) if wrong else best.convention
        return self._report(verdict, best, shown, notes, failed)

    def _smallest(self, right: Finding, failed: Trial) -> Trial:
        def symptom(trial: Trial) -> object:
            got, expected = trial.attempt.got, self.search.expected(right, trial.exercise)
            if got is None or expected is None:
                return None
            return expected.shape == got.shape, np.isfinite(got).all()

        task = self.caller.task
        if failed.attempt.got is None or (task.merged and not task.matrices):
            return failed
        if failed.exercise.sizes.n_q == LONG or self.search.fits(right, failed):
            return failed  # the fault needs many tokens, or float32
        exercises = islice(task.smaller(failed.exercise), _MOST_SMALLER)
        smaller = (self.search.trial(right.convention, exercise) for exercise in exercises)
        alike = (trial for trial in smaller if symptom(trial) == symptom(failed))
        return next((trial for trial in alike if not self.search.fits(right, trial)), failed)

    def _report(
        self,
        verdict: Verdict,
        right: Finding,
        shown: Convention,
        notes: list[str],
        failed: Trial | None = None,
        mistakes: Sequence[str] = (),
    ) -> Report:
        learner, example = self.caller.learner, None
        if failed:
            failed = self._smallest(right, failed)
            example = example_of(failed.attempt, self.search.expected(right, failed.exercise))
        axes = shown.axes(self.caller.task.merged)
        tried = f"Tried in {learner.library}, with {self.first} as {axes}"
        if shown.mask and "q" in shown.mask.axes:
            tried += f" and the mask as {spelled(shown.mask.axes)}"
        conditions = [*shown.conditions(self.first, self.caller.task.merged)]
        if right.reading.causal != "never":
            unless = " when it gets no mask" * (right.reading.causal != "always")
            conditions.append(f"it is meant to be causal{unless}")
        return Report(
            learner.name,
            self.kind,
            learner.library,
            tuple(dict.fromkeys(mistakes)),
            example,
            (f"{tried}.", *notes),
            verdict,
            {name: x and (self.fixed[name] or x) for name, x in shown.choices().items()},
            tuple(conditions),
        )
