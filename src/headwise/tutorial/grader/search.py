"""The search over conventions and mistakes for those that give a learner's own numbers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from inspect import Parameter
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from headwise.tutorial.grader import variants as known
from headwise.tutorial.grader.conventions import FLAG, Convention, MaskForm
from headwise.tutorial.grader.exercises import (
    LONG,
    TOLERANCE,
    Exercise,
    ExerciseSizes,
    MaskKind,
    Weights,
    agree,
)
from headwise.tutorial.grader.learner import Attempt
from headwise.tutorial.grader.parameters import Caller
from headwise.tutorial.grader.variants import Reading, Variant, compute

Variants = tuple[Variant, ...]
_FEW_COLUMNS = slice(8)  # enough to rule out most candidates, however wide the layer is


class Trial(NamedTuple):
    exercise: Exercise
    attempt: Attempt
    limit: str = ""  # if the code may refuse this exercise, what it then cannot take


class Finding(NamedTuple):
    convention: Convention
    reading: Reading
    variants: Variants = ()


class Search:
    """Calls and computations are remembered, since many conventions share them."""

    def __init__(
        self,
        caller: Caller,
        mask: Parameter | None,
        sizes: ExerciseSizes,
        other_sizes: dict[str, ExerciseSizes],
        own_weights: Sequence[Weights] = (),
    ) -> None:
        self.caller, self.mask, self.sizes, self._other_sizes = caller, mask, sizes, other_sizes
        self._own_weights = own_weights
        # Only its name can tell that code which hides nothing was meant to.
        name = caller.learner.name.lower()
        self._named_causal = not caller.masks and bool(re.search("(?<!non)(?<!non_)causal", name))
        self._projected: dict[tuple[int, int], tuple[Any, ...]] = {}
        self._survivors: dict[tuple, list[Variants]] = {}
        self._exercise, self._attempt = cache(self._make), cache(caller.attempt)
        self._computed, self._candidates = cache(self._compute), cache(self._combine)
        self.trials = cache(self._run)

    def find(self, conventions: Sequence[Convention], most: int = 2) -> Finding | None:
        """The fewest mistakes, under the earliest convention, that give all the results."""
        for count, convention in product(range(most + 1), conventions):
            for finding in self._explanations(convention, count, masked=bool(convention.mask)):
                if not self._heeds_another_mask(finding, conventions):
                    return self._with_sign_checked(finding)
        return None

    def find_without_mask(self, conventions: Sequence[Convention], most: int) -> Finding | None:
        """For a mask that raises, or that another mistake distorts: -1e9 is not quite -inf."""
        for count, convention in product(range(most + 1), conventions if self.mask else ()):
            for finding in self._explanations(convention, count, masked=False):
                return finding if count else None
        return None

    def readings(self, convention: Convention) -> Iterator[Reading]:
        causal: tuple[Any, ...] = "never", "always", "unless masked"
        if not self.caller.masks:
            causal = causal[self._named_causal : 2]
        elif convention.mask == FLAG:
            causal = causal[:1]
        elif self.mask and self.mask.default is Parameter.empty:
            causal = causal[:2]
        own: Sequence[Weights | None] = self._own_weights or [None]
        return (Reading(*pair) for pair in product(causal, own))

    def trial(self, convention: Convention, exercise: Exercise, limit: str = "") -> Trial:
        if exercise.mask is None and convention.mask != FLAG:
            convention = convention._replace(mask=None)
        return Trial(exercise, self._attempt(exercise, convention, self.mask), limit)

    def first_trial(self, convention: Convention, large: bool = False) -> Trial:
        """One in which nothing is hidden."""
        needs_mask = convention.mask and self.mask and self.mask.default is Parameter.empty
        sizes = convention.sizes(self.sizes, self.caller.task.merged)
        return self.trial(convention, self._exercise(sizes, "all" if needs_mask else "none", large))

    def long_trials(self, convention: Convention) -> Iterator[Trial]:
        """Those that it takes, of more tokens than a window or a block usually has."""
        trials = self.trials(convention)
        sizes = trials[0].exercise.sizes._replace(batch=1, n_q=LONG, n_k=LONG)
        for kind in dict.fromkeys(trials[i].exercise.mask_kind for i in (0, -1)):
            trial = self.trial(convention, self._exercise(sizes, kind, False))
            if len(trial.attempt.shape) == len(convention.layout):  # squeeze() may drop the batch
                yield trial

    def expected(self, finding: Finding, exercise: Exercise) -> np.ndarray | None:
        computed = self._computed(exercise, finding.reading, finding.variants)
        return computed and finding.convention.arrange(computed[0])

    def fits(self, finding: Finding, trial: Trial) -> bool:
        """Whether the finding gives the trial's result, in the rows that have an agreed one."""
        (convention, reading, variants), exercise, got = finding, trial.exercise, trial.attempt.got
        square = exercise.sizes.n_q == exercise.sizes.n_k
        if got is None or (reading.causal != "never" and not square):  # aligned at either corner
            return got is not None or bool(trial.limit)
        if exercise.mask is None and reading.causal == "never":
            variants = tuple(v for v in variants if not v.of_mask)
        for few in True, False:
            computed = self._computed(exercise, reading, variants, few)
            if computed is None or got.ndim != len(convention.layout) or not got.size:
                return False
            wanted, rows = computed
            before_d = [slice(None)] * convention.layout.index("d")
            part = got[(*before_d, _FEW_COLUMNS)] if few else got
            if exercise.mask_kind == "padding" and square and not variants:
                rows = rows & np.asarray(exercise.mask)[:, 0, 0]  # padded queries may give anything
            # The last number is the last in every layout, and it rules out nearly everything.
            last, other = wanted.item(-1), part.item(-1)
            if rows.item(-1) and not exercise.large and abs(last - other) > 0.01 * (1 + abs(last)):
                return False
            if convention.arrange(wanted).shape != part.shape:
                return False
            kept: Any = ...
            if not rows.all() and rows.shape[1] == wanted.shape[-2]:
                kept = np.expand_dims(rows, (1, 3) if wanted.ndim == 4 else 2)
                kept = convention.arrange(np.broadcast_to(kept, wanted.shape))
            tolerance = TOLERANCE * (100 if exercise.large else 1)
            if not agree(part[kept], convention.arrange(wanted)[kept], tolerance):
                return False
        return True

    def _run(self, convention: Convention) -> list[Trial]:
        """It stops at the first exercise that the code must take and does not."""
        plain = self.first_trial(convention).exercise.mask_kind
        kinds = plain, *(convention.mask.kinds if convention.mask else ())
        trials = []
        for kind, (limit, sizes) in product(kinds, {"": self.sizes, **self._other_sizes}.items()):
            # Beside a context, a mask may be meant for self-attention alone.
            only_square = kind == "causal" or (kind != plain and self.caller.context_is_optional)
            if only_square and sizes.n_q != sizes.n_k:
                continue
            exercise = self._exercise(convention.sizes(sizes, self.caller.task.merged), kind, False)
            trials.append(self.trial(convention, exercise, limit))
            if trials[-1].attempt.got is None and not limit:
                break
        return trials

    def _make(self, sizes: ExerciseSizes, kind: MaskKind, large: bool) -> Exercise:
        task = self.caller.task
        if self.caller.context_is_optional and sizes.n_q == sizes.n_k:
            task = task._replace(inputs=1)
        exercise = task.make(sizes, kind, large)
        if task.merged and not task.matrices and not self._own_weights:  # it only splits heads
            same = np.eye(sizes.heads * sizes.d_k)
            return replace(exercise, weights=Weights(same, same, same, None, sizes.heads))
        return exercise

    def _compute(
        self, exercise: Exercise, reading: Reading, variants: Variants, few: bool = False
    ) -> tuple[np.ndarray, np.ndarray] | None:
        columns = _FEW_COLUMNS if few else slice(None)
        return compute(exercise, reading, variants, columns, self._project)

    def _project(self, x: np.ndarray, w: np.ndarray, heads: int) -> np.ndarray:
        if (key := (id(x), id(w))) not in self._projected:
            self._projected[key] = x @ w, x, w  # holding them keeps their ids in use
        return self._projected[key][0]

    def _combine(self, count: int, masked: bool, causal: bool) -> list[Variants]:
        task = self.caller.task
        ways = [*known.SCORES, *(known.HEADS if task.merged else known.SPLIT_INPUTS)]
        ways += known.MATRICES * bool(task.matrices) + known.GIVEN_MASK * masked
        ways += [known.OWN_MASK_IGNORED] * self._named_causal
        ways += known.OWN_MASK * causal + known.WEIGHING * (masked or causal)
        return [variants for variants in combinations(ways, count) if _compatible(variants)]

    def _explanations(self, convention: Convention, count: int, masked: bool) -> Iterator[Finding]:
        """Those with `count` mistakes. Unless `masked`, only trials that hide nothing count."""
        first = self.first_trial(convention)
        for reading in self.readings(convention) if first.attempt.got is not None else ():
            own_mask = reading.causal != "never"
            if count == 2 and (len(self._own_weights) > 8 or (convention.mask and own_mask)):
                return  # too many to try in pairs
            right = Finding(convention, reading)
            got = np.asarray(first.attempt.got).tobytes()
            key = first.exercise, got, convention.layout, masked, reading, count
            if key not in self._survivors:
                candidates = self._candidates(count, masked, own_mask)
                self._survivors[key] = [
                    v for v in candidates if self.fits(Finding(convention, reading, v), first)
                ]
            if not self._survivors[key]:
                continue
            plain = [t for t in self.trials(convention) if t.exercise.hides_nothing]
            hiding = [t for t in self.trials(convention) if masked and not t.exercise.hides_nothing]
            if any(trial.attempt.got is None and not trial.limit for trial in hiding):
                return
            for variants in self._survivors[key]:
                finding, trials = right._replace(variants=variants), hiding + plain
                fitting = all(self.fits(finding, trial) for trial in trials)
                if fitting and (not variants or any(self._confirms(finding, t) for t in trials)):
                    yield finding

    def _confirms(self, finding: Finding, trial: Trial) -> bool:
        """Whether a wrong result, and not only NaN or an empty row, shows the mistakes."""
        computed = self._computed(trial.exercise, finding.reading, finding.variants)
        if trial.attempt.got is None or computed is None or not computed[1].any():
            return False
        return np.isfinite(computed[0]).any() and not self.fits(Finding(*finding[:2]), trial)

    def _heeds_another_mask(self, finding: Finding, conventions: Sequence[Convention]) -> bool:
        """Code that seems to ignore a mask in one form may only be waiting for another."""
        convention, reading, variants = finding
        if not convention.mask or not any(variant.of_mask for variant in variants):
            return False
        others = [variant for variant in variants if not variant.of_mask]
        ignoring = Finding(convention, reading, (*others, known.MASK_IGNORED))

        def ignores(form: Convention) -> bool:
            return all(t.attempt.got is None or self.fits(ignoring, t) for t in self.trials(form))

        forms = (c for c in conventions if c._replace(mask=convention.mask) == convention)
        return ignores(convention) and not all(map(ignores, forms))

    def _with_sign_checked(self, finding: Finding) -> Finding:
        """`scores + mask * 1e9` passes in float64, or as an additive mask. Its rounding tells."""
        convention, reading, variants = finding
        if not convention.mask or "k" not in convention.mask.axes:
            return finding
        others = tuple(v for v in variants if not v.of_mask)
        kind = convention.mask.kinds[0]
        exercise = next(e for e, *_ in self.trials(convention) if e.mask_kind == kind)
        for meaning in "visible", "hidden":
            form = MaskForm(meaning, convention.mask.axes, float)
            got = self.trial(convention._replace(mask=form), exercise).attempt.got
            tried = [others, *((*others, variant) for variant in known.RAISING_VISIBLE)]
            wanted: list[Any] = [
                self.expected(Finding(convention, reading, v), exercise) for v in tried
            ]
            close = [i for i, x in enumerate(wanted) if i and x is not None and agree(got, x)]
            for i in close:
                if 100 * abs(got - wanted[i]).max() < abs(got - wanted[0]).max():
                    return finding._replace(variants=tried[i])
        return finding


def _compatible(variants: Variants) -> bool:
    stages = [stage for variant in variants for stage in variant.stages]
    # Along another axis, a correct mask of -1e9 can act just like a wrong one.
    other_axis = "softmax" in stages or known.HEADS_TOKENS_SWAPPED in variants
    ambiguous = other_axis and any(variant.of_mask for variant in variants)
    return len(set(stages)) == len(stages) and not ambiguous
