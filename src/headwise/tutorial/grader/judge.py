"""The verdict on a learner's attention, layer or module."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from inspect import Parameter
from itertools import islice, product
from typing import Any

import numpy as np

from headwise.tutorial.grader import finite_masks, names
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
from headwise.tutorial.grader.exercises import LARGE_GAIN, LONG, ExerciseSizes, Weights
from headwise.tutorial.grader.parameters import Caller
from headwise.tutorial.grader.report import Report, Verdict, example_of
from headwise.tutorial.grader.search import Finding, MistakeSearch, Trial
from headwise.tutorial.grader.submission import Submission
from headwise.tutorial.grader.variants import BOTH_INTERLEAVED

_MOST_SMALLER = 400  # inputs tried for a small example
_HEADS_OF_ONE = (
    "It matches the reference, but its heads have size 1. The scale is then 1, so a missing or "
    "wrong one would not show. Check it with larger heads."
)


def grade(
    caller: Caller,
    kind: str,
    fixed: Fixed,
    sizes: ExerciseSizes,
    own_weights: Sequence[Weights] = (),
    any_d_k: bool = False,
) -> Report:
    """Each parameter that takes a mask is tried in turn, and `fixed` is about the first."""

    def report_with(mask: Parameter | None, fixed: Fixed) -> Report:
        return Judge(MistakeSearch(caller, mask, sizes, own_weights, any_d_k), kind, fixed).report()

    report = report_with(caller.first_mask, fixed)
    if "mask_ignored" in report.mistakes and caller.drop_guessed_mask():
        report = report_with(None, fixed)
    if not report.ok:
        return report
    notes, unchecked = list(report.notes), caller.never_passed()
    for mask in caller.masks[1:]:
        other = report_with(mask, report.conventions | {"mask": None})
        if other.ok:
            condition = f", if {other.conditions[0]}" if other.conventions["mask"] else ""
            notes.append(f"With {mask.name} it is right too{condition}.")
        elif names.is_flag(mask) and not other.ran:
            notes.append(f"With {mask.name} and no mask, it raises an error.")
            unchecked.append(mask.name)
        else:
            return other.with_notes(f"This is with {mask.name}.")
    return replace(report, notes=tuple(notes), unchecked=tuple(unchecked))


def with_definition(report: Report, submission: Submission) -> Report:
    """Code that ran has no failing line, so an unjudged report points to where it starts."""
    if report.verdict == "unjudged" and report.example and report.ran and submission.definition():
        return report.with_notes(f"It ran without an error {submission.definition()}")
    return report


def conventions_for(
    caller: Caller, mask: Parameter | None, fixed: Fixed, batched: bool
) -> list[Convention]:
    if fixed["layout"] and not caller.task.merged:
        layouts = [fixed["layout"]] if batched else []
    elif not batched:
        layouts = ["nd", "dn"]
    else:
        layouts = ["bnd", "nbd", "bdn"] if caller.task.merged else ["bhnd", "bnhd", "bnd"]
    weights: Sequence[str | None] = [None]
    if caller.task.matrices:
        weights = [fixed["weights"]] if fixed["weights"] else CHOICES["weights"]

    def forms(layout: str) -> Iterable[MaskForm | None]:
        if mask is None:
            return [None]
        return [FLAG] if names.is_flag(mask) else mask_forms(layout, fixed["mask"])

    return [Convention(x, form, w) for x, w in product(layouts, weights) for form in forms(x)]


class Judge:
    """Turns what a search finds into a report."""

    def __init__(self, search: MistakeSearch, kind: str, fixed: Fixed) -> None:
        self.search, self.kind, self.fixed, self.caller = search, kind, fixed, search.caller
        self.batched = conventions_for(self.caller, search.mask, fixed, batched=True)
        self.unbatched = conventions_for(self.caller, search.mask, fixed, batched=False)

    def report(self) -> Report:
        report = self.explained(most=2)
        return self._unexplained() if report is None else report

    def explained(self, most: int) -> Report | None:
        """The report, if up to `most` known mistakes give the code's numbers."""
        search, counts = self.search, range(most + 1)
        # Code that runs on a batch is judged on one: softmax(axis=1) is right only without.
        for conventions in self.batched, self.unbatched:
            finding = search.find(conventions, counts[:2])
            if finding is None and most:
                finding = finite_masks.find_leak(search, conventions)
            if finding := finding or search.find(conventions, counts[2:]):
                return self._judged(finite_masks.with_number_checked(search, finding))
            # The mask may raise, or another mistake may distort it: -1e9 is not quite -inf.
            finding = search.find_without_mask(conventions, counts) if search.mask else None
            if finding and finding.variants:
                return self._judged(finding, mask_known=False)
        return None

    def is_right_without_a_mask(self) -> bool:
        return bool(self.search.find_without_mask([*self.batched, *self.unbatched], [0]))

    def _judged(self, finding: Finding, mask_known: bool = True) -> Report:
        search, (convention, assumed, variants) = self.search, finding
        own, trials = assumed.weights, search.trials(convention)
        if any(variant.mistake == "values_not_weighted" for variant in variants):
            own = None  # W_q and W_k have no effect then, so what was found of them is void
        notes, mistakes = ([*own.notes], [*own.mistakes]) if own else ([], [])
        right = finding._replace(variants=())
        if own and BOTH_INTERLEAVED in variants:
            right = finding._replace(variants=(BOTH_INTERLEAVED,))
            notes.append("Its heads take every n-th column, in the split and the merge alike.")
        mistakes += [variant.mistake for variant in variants if variant not in right.variants]
        large = search.first_trial(convention, LARGE_GAIN)
        if self._overflows(finding, large):
            mistakes.append("softmax_overflow")
        if not mistakes:
            return self._judged_on_hard_inputs(right, notes)

        ran = [trial for trial in trials if trial.attempt.got is not None]
        if any("softmax" in variant.stages for variant in variants):
            # Along another axis a mask may empty a whole row, and NaN fits any convention.
            mask_known &= all(trial.attempt.is_finite for trial in ran)
        scales = [p.name for p in self.caller.submission.parameters if names.is_scale(p)]
        if scales and any("scale" in name for name in mistakes):
            notes.append(f"Its scale is not 1/sqrt(d_k), but {scales[0]} was left at its default.")
            return self._report("unjudged", right, notes, trials[0], mask_known=mask_known)
        if own and "heads_interleaved" in mistakes:
            notes.append("Training from scratch makes up for this; loaded weights do not.")
        failed = next((t for t in (*ran, large) if not search.fits(right, t)), ran[0])
        report = self._report("wrong", right, notes, failed, mistakes, mask_known)
        if variants and "b" in convention.layout and self._is_right_without_a_batch():
            note = "It is right without a batch. For both, count axes from the end, as -1."
            return report.with_notes(note).with_conditions("it is meant to take a batch")
        return report

    def _is_right_without_a_batch(self) -> bool:
        finding = self.search.find(self.unbatched, [0])
        if finding is None or finite_masks.with_number_checked(self.search, finding).variants:
            return False
        hardest = finite_masks.hardest_trials(self.search, finding)
        return all(self.search.fits(finding, trial) for trial in hardest)

    def _judged_on_hard_inputs(self, right: Finding, notes: list[str]) -> Report:
        """For code that is right on ordinary ones."""
        search, convention = self.search, right.convention
        hard = [(trial, f"{LONG} tokens") for trial in search.long_trials(convention)]
        if right.assumed.causal == "never":  # otherwise the hardest trials have the large scores
            hard.append((search.first_trial(convention, LARGE_GAIN), "large scores"))
        for trial in finite_masks.hardest_trials(search, right):
            hard.append((trial, "large scores under a mask"))
            if not search.fits(right, trial) and any(finite_masks.leaks(search, right, trial)):
                notes.append("It matches the reference on small scores, but not on large ones.")
                return self._report("wrong", right, notes, trial, ["mask_not_minus_infinity"])
        for trial, difficulty in hard:
            if not search.fits(right, trial):
                notes.append(
                    f"It matches the reference on small inputs, but not with {difficulty}."
                )
                return self._report("unjudged", right, notes, trial)
        if search.head_size(right) == 1:
            return self._report("unjudged", right, [*notes, _HEADS_OF_ONE])
        trials = [*search.trials(convention), *(trial for trial, _ in hard)]
        return self._report("right", right, [*notes, *self._notes_on_right_code(right, trials)])

    def _notes_on_right_code(self, right: Finding, trials: list[Trial]) -> Iterator[str]:
        convention, causal = right.convention, right.assumed.causal != "never"
        if not causal and not self.caller.masks:
            yield "It has no mask: every query sees every key."
        refused = [trial.limit for trial in trials if trial.attempt.got is None]
        for limit in dict.fromkeys(refused):
            if not causal or "keys" not in limit:
                yield f"It does not take {limit}, which attention in general allows."
        yield f"It matches the reference on {len(trials) - len(refused)} inputs, large scores too."
        yield from convention.alternatives(self.fixed)
        if convention.layout == "bnd" and not self.caller.task.merged:
            yield f"If it was to take {spelled('bhnd')}, {how_to_fix('layout', 'bhnd')}."

    def _overflows(self, finding: Finding, large: Trial) -> bool:
        """Whether large scores alone make the result non-finite."""
        expected = self.search.expected(finding, large.exercise)
        if expected is None or not np.isfinite(expected).all():
            return False
        if large.attempt.got is None:
            return large.attempt.error is OverflowError
        return not large.attempt.is_finite

    def _unexplained(self) -> Report:
        """Show the convention under which the code came furthest."""
        search, conventions = self.search, [*self.batched, *self.unbatched]

        def required(convention: Convention) -> list[Trial]:
            return [trial for trial in search.trials(convention) if not trial.limit]

        def progress(finding: Finding) -> tuple[Any, ...]:
            trials = required(finding.convention)
            expected, last = search.expected(finding, trials[0].exercise), trials[-1].attempt
            right_shape = expected is not None and trials[0].attempt.shape == expected.shape
            passed = sum(search.fits(finding, trial) for trial in trials)
            return passed, right_shape, last.got is not None, last.lines

        findings = (Finding(c, assumed) for c in conventions for assumed in search.assumptions(c))
        best = max(findings, key=progress)
        failed = next(t for t in search.trials(best.convention) if not search.fits(best, t))
        complete = [ts for ts in map(required, conventions) if ts[-1].attempt.got is not None]
        # NaN under every convention that it takes is no matter of convention.
        always_nan = bool(complete) and not any(
            all(trial.attempt.is_finite for trial in trials) for trials in complete
        )
        notes = []
        if failed.exercise.mask is not None and always_nan:
            notes.append("If the mask is multiplied by -inf, note that 0 * inf is NaN.")
        elif failed.exercise is not search.first_trial(best.convention).exercise:
            notes.append(f"It is right, except with {failed.limit or 'a mask'}.")
        if always_nan:
            return self._report("wrong", best, notes, failed, mask_known=False)
        return self._report("unjudged", best, notes, failed)

    def _smallest(self, right: Finding, failed: Trial) -> Trial:
        """A smaller input that fails in the same way, if there is one."""
        search, task = self.search, self.caller.task

        def has_right_shape(trial: Trial) -> bool:
            expected = search.expected(right, trial.exercise)
            return expected is not None and expected.shape == trial.attempt.shape

        # A wrong shape shows best where the axes differ in size, and a module has only one width.
        if not has_right_shape(failed) or (task.merged and not task.matrices):
            return failed
        if failed.exercise.sizes.n_q == LONG or search.fits(right, failed):
            return failed  # the fault needs many tokens, or float32
        for exercise in islice(task.smaller(failed.exercise), _MOST_SMALLER):
            trial = search.trial(right.convention, exercise)
            alike = has_right_shape(trial) and trial.attempt.is_finite == failed.attempt.is_finite
            if not alike or search.fits(right, trial):
                continue
            expected: Any = search.expected(right, exercise)
            if not abs(trial.attempt.got - expected).max() <= 1e-3:  # visible in print, or NaN
                return trial
        return failed

    def _report(
        self,
        verdict: Verdict,
        right: Finding,
        notes: list[str],
        failed: Trial | None = None,
        mistakes: Sequence[str] = (),
        mask_known: bool = True,
    ) -> Report:
        """`right` is what the code should compute."""
        submission, merged, example = self.caller.submission, self.caller.task.merged, None
        if failed:
            failed = self._smallest(right, failed)
            example = example_of(failed.attempt, self.search.expected(right, failed.exercise))
        shown = right.convention if mask_known else right.convention._replace(mask=None)
        first_input = "x" if merged and not self.caller.takes("k") else "q"
        tried = f"Tried in {submission.library}, with {first_input} as {shown.axes(merged)}"
        if shown.mask and "q" in shown.mask.axes:
            tried += f" and the mask as {spelled(shown.mask.axes)}"
        conditions = [*shown.conditions(first_input, merged)]
        if right.assumed.causal == "always":
            conditions.append("it is meant to be causal")
        elif right.assumed.causal == "unless masked":
            conditions.append("it is meant to be causal when it gets no mask")
        return Report(
            submission.name,
            self.kind,
            submission.library,
            tuple(dict.fromkeys(mistakes)),
            example,
            (f"{tried}.", *notes),
            verdict,
            {name: x and (self.fixed[name] or x) for name, x in shown.choices().items()},
            tuple(conditions),
        )
