"""The search over conventions and mistakes for those that give a learner's own numbers."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from inspect import Parameter
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from headwise.tutorial.grader import variants as known
from headwise.tutorial.grader.conventions import FLAG, Convention
from headwise.tutorial.grader.exercises import (
    LONG,
    TOLERANCE,
    Exercise,
    ExerciseSizes,
    MaskKind,
    Weights,
    agree,
)
from headwise.tutorial.grader.parameters import Caller
from headwise.tutorial.grader.submission import Attempt
from headwise.tutorial.grader.variants import Assumptions, Result, Variant

Variants = tuple[Variant, ...]
_FEW_COLUMNS = slice(8)  # enough to rule out most candidates, however wide the layer is
_MOST_WEIGHTS_FOR_PAIRS = 8  # with more candidates for a module's matrices, pairs take too long


class Trial(NamedTuple):
    exercise: Exercise
    attempt: Attempt
    limit: str = ""  # if the code may refuse this exercise, what it then cannot take


class Finding(NamedTuple):
    """An account of what the code computes."""

    convention: Convention
    assumed: Assumptions
    variants: Variants = ()


class MistakeSearch:
    """Calls and computations are remembered, since many conventions share them."""

    def __init__(
        self,
        caller: Caller,
        mask: Parameter | None,
        sizes: ExerciseSizes,
        own_weights: Sequence[Weights] = (),
        any_d_k: bool = False,
    ) -> None:
        self.caller, self.mask, self.sizes = caller, mask, sizes
        self._own_weights = own_weights
        self._sizes_by_limit = {"": sizes}
        if caller.task.inputs > 1:
            self._sizes_by_limit["more keys than queries"] = sizes._replace(n_k=sizes.n_q + 2)
        if not caller.task.merged:
            self._sizes_by_limit["a d_v other than d_k"] = sizes._replace(d_v=sizes.d_k + 3)
        if any_d_k:
            self._sizes_by_limit[f"a d_k other than {sizes.d_k}"] = sizes._replace(d_k=6, d_v=6)
        # Only its name can tell that code which hides nothing was meant to.
        name = caller.submission.name.lower()
        self._named_causal = not caller.masks and bool(re.search("(?<!non)(?<!non_)causal", name))
        self._projected: dict[tuple[int, int], tuple[np.ndarray, ...]] = {}
        self._survivors: dict[tuple[Any, ...], list[Variants]] = {}
        self._exercise, self._attempt = cache(self.exercise), cache(caller.attempt)
        self._result, self._candidates = cache(self.compute), cache(self._combine)
        self.trials = cache(self._run_trials)

    def find(self, conventions: Sequence[Convention], counts: Iterable[int]) -> Finding | None:
        """The fewest mistakes, under the earliest convention, that give all the results."""
        for count, convention in product(counts, conventions):
            for finding in self._findings(convention, count, masked=bool(convention.mask)):
                if not self._heeds_another_mask(finding, conventions):
                    return finding
        return None

    def find_without_mask(
        self, conventions: Sequence[Convention], counts: Iterable[int]
    ) -> Finding | None:
        """The same, for only those results in which no mask hides anything."""
        for count, convention in product(counts, conventions):
            for finding in self._findings(convention, count, masked=False):
                return finding
        return None

    def _findings(self, convention: Convention, count: int, masked: bool) -> Iterator[Finding]:
        """Those with `count` mistakes. Unless `masked`, only trials that hide nothing count."""
        first = self.first_trial(convention)
        if first.attempt.got is None:
            return
        for assumed in self.assumptions(convention):
            two_masks = convention.mask and assumed.causal != "never"
            if count == 2 and (two_masks or len(self._own_weights) > _MOST_WEIGHTS_FOR_PAIRS):
                return
            right = Finding(convention, assumed)
            if not self._fitting(right, count, masked, [first]):
                continue
            trials = [t for t in self.trials(convention) if masked or t.exercise.hides_nothing]
            if any(trial.attempt.got is None and not trial.limit for trial in trials):
                return
            for variants in self._fitting(right, count, masked, trials):
                finding = right._replace(variants=variants)
                if not variants or any(self._confirms(finding, trial) for trial in trials):
                    yield finding

    def assumptions(self, convention: Convention) -> Iterator[Assumptions]:
        causal: tuple[Any, ...] = "never", "always", "unless masked"
        if self._named_causal:
            causal = ("always",)
        elif convention.mask == FLAG:
            causal = ("never",)
        elif not self.caller.masks or self._needs_mask:
            causal = "never", "always"
        own: Sequence[Weights | None] = self._own_weights or [None]
        return (Assumptions(*pair) for pair in product(causal, own))

    def head_size(self, finding: Finding) -> int:
        own = finding.assumed.weights
        return own.q.shape[1] // own.heads if own else self.sizes.d_k

    @property
    def _needs_mask(self) -> bool:
        return self.mask is not None and self.mask.default is Parameter.empty

    def exercise(
        self, sizes: ExerciseSizes, kind: MaskKind, gain: float = 1.0, seed: int = 0
    ) -> Exercise:
        task = self.caller.task
        if self.caller.context_is_optional and sizes.n_q == sizes.n_k:
            task = task._replace(inputs=1)
        exercise = task.make(sizes, kind, gain, seed=seed)
        if task.merged and not task.matrices and not self._own_weights:  # it only splits heads
            same = np.eye(sizes.heads * sizes.d_k)
            return replace(exercise, weights=Weights(same, same, same, None, sizes.heads))
        return exercise

    def trial(self, convention: Convention, exercise: Exercise, limit: str = "") -> Trial:
        if exercise.mask is None and convention.mask != FLAG:
            convention = convention._replace(mask=None)
        return Trial(exercise, self._attempt(exercise, convention, self.mask), limit)

    def first_trial(self, convention: Convention, gain: float = 1.0) -> Trial:
        """One whose mask, if it must have one, hides nothing."""
        sizes = convention.sizes(self.sizes, self.caller.task.merged)
        kind = "all" if convention.mask and self._needs_mask else "none"
        return self.trial(convention, self._exercise(sizes, kind, gain))

    def long_trials(self, convention: Convention) -> Iterator[Trial]:
        """Those that it takes, of more tokens than a window or a block usually has."""
        trials = self.trials(convention)
        sizes = trials[0].exercise.sizes._replace(batch=1, n_q=LONG, n_k=LONG)
        for kind in dict.fromkeys([trials[0].exercise.mask_kind, trials[-1].exercise.mask_kind]):
            trial = self.trial(convention, self._exercise(sizes, kind, 1.0))
            if len(trial.attempt.shape) == len(convention.layout):  # squeeze() may drop the batch
                yield trial

    def _run_trials(self, convention: Convention) -> list[Trial]:
        """It stops at the first exercise that the code must take and does not."""
        plain = self.first_trial(convention).exercise.mask_kind
        kinds = plain, *(convention.mask.kinds if convention.mask else ())
        trials = []
        for kind, (limit, sizes) in product(kinds, self._sizes_by_limit.items()):
            # Beside a context, a mask may be meant for self-attention alone.
            only_square = kind == "causal" or (kind != plain and self.caller.context_is_optional)
            if only_square and sizes.n_q != sizes.n_k:
                continue
            exercise = self._exercise(convention.sizes(sizes, self.caller.task.merged), kind, 1.0)
            trials.append(self.trial(convention, exercise, limit))
            if trials[-1].attempt.got is None and not limit:
                break
        return trials

    def compute(
        self, exercise: Exercise, assumed: Assumptions, variants: Variants, few: bool = False
    ) -> Result | None:
        columns = _FEW_COLUMNS if few else slice(None)
        return known.compute(exercise, assumed, variants, columns, self._project)

    def _project(self, x: np.ndarray, w: np.ndarray, heads: int) -> np.ndarray:
        key = id(x), id(w)
        if key not in self._projected:
            self._projected[key] = x @ w, x, w  # holding them keeps their ids in use
        return self._projected[key][0]

    def expected(self, finding: Finding, exercise: Exercise) -> np.ndarray | None:
        result = self._result(exercise, finding.assumed, finding.variants, False)
        return None if result is None else finding.convention.arrange(result.output)

    def fits(self, finding: Finding, trial: Trial) -> bool:
        """Whether the finding gives the trial's result, in the rows that have an agreed one."""
        convention, assumed, variants = finding
        exercise, got = trial.exercise, trial.attempt.got
        if got is None:
            return bool(trial.limit)
        square = exercise.sizes.n_q == exercise.sizes.n_k
        if assumed.causal != "never" and not square:  # its mask may start at either corner
            return True
        if got.ndim != len(convention.layout) or not got.size:
            return False
        if exercise.mask is None and assumed.causal == "never":
            variants = tuple(variant for variant in variants if not variant.of_mask)
        first_columns = got[(slice(None),) * convention.layout.index("d") + (_FEW_COLUMNS,)]
        for few, part in (True, first_columns), (False, got):
            result = self._result(exercise, assumed, variants, few)
            if result is None:
                return False
            if not variants:
                result = result._replace(defined=result.defined & exercise.real_queries)
            if not _matches(part, result, convention, exercise.large):
                return False
        return True

    def _fitting(
        self, right: Finding, count: int, masked: bool, trials: list[Trial]
    ) -> list[Variants]:
        """The mistakes that fit every trial. Conventions with equal results share the work."""
        convention, assumed, _ = right
        survivors = self._candidates(count, masked, assumed.causal != "never")
        key: tuple[Any, ...] = convention.layout, assumed, count, masked
        for trial in trials:
            if trial.attempt.got is None:
                continue
            key = key, trial.exercise, trial.attempt.shape, trial.attempt.got.tobytes()
            if key not in self._survivors:
                self._survivors[key] = [
                    variants
                    for variants in survivors
                    if self.fits(Finding(convention, assumed, variants), trial)
                ]
            survivors = self._survivors[key]
        return survivors

    def _combine(self, count: int, masked: bool, causal: bool) -> list[Variants]:
        task = self.caller.task
        groups = [
            (known.SCORES, True),
            (known.HEADS, task.merged),
            (known.SPLIT_INPUTS, not task.merged),
            (known.MATRICES, bool(task.matrices)),
            (known.GIVEN_MASK, masked),
            ([known.OWN_MASK_IGNORED], self._named_causal),
            (known.OWN_MASK, causal),
            (known.WEIGHING, masked or causal),
        ]
        possible = [variant for group, applies in groups if applies for variant in group]
        return [variants for variants in combinations(possible, count) if _compatible(variants)]

    def _confirms(self, finding: Finding, trial: Trial) -> bool:
        """Whether a wrong result, and not only NaN or an empty row, shows the mistakes."""
        result = self._result(trial.exercise, finding.assumed, finding.variants, False)
        if trial.attempt.got is None or result is None or not result.defined.any():
            return False
        right = finding._replace(variants=())
        return np.isfinite(result.output).any() and not self.fits(right, trial)

    def _heeds_another_mask(self, finding: Finding, conventions: Sequence[Convention]) -> bool:
        """Code that seems to ignore a mask in one form may only be waiting for another."""
        convention, assumed, variants = finding
        if not convention.mask or not any(variant.of_mask for variant in variants):
            return False
        others = [variant for variant in variants if not variant.of_mask]
        ignoring = Finding(convention, assumed, (*others, known.MASK_IGNORED))

        def ignores(form: Convention) -> bool:
            return all(t.attempt.got is None or self.fits(ignoring, t) for t in self.trials(form))

        forms = (c for c in conventions if c._replace(mask=convention.mask) == convention)
        return ignores(convention) and not all(map(ignores, forms))


def _matches(got: np.ndarray, result: Result, convention: Convention, large: bool) -> bool:
    wanted, defined = result
    # The last number is the last in every layout, and it rules out nearly everything.
    last = wanted.item(-1)
    if defined.item(-1) and not large and not _roughly_equal(got.item(-1), last):
        return False
    arranged = convention.arrange(wanted)
    if arranged.shape != got.shape:
        return False
    tolerance = 100 * TOLERANCE if large else TOLERANCE
    if defined.all() or defined.shape[1] != wanted.shape[-2]:
        return agree(got, arranged, tolerance)
    by_query = np.expand_dims(defined, (1, 3) if wanted.ndim == 4 else 2)
    compared = convention.arrange(np.broadcast_to(by_query, wanted.shape))
    return agree(got[compared], arranged[compared], tolerance)


def _roughly_equal(got: float, wanted: float) -> bool:
    return abs(got - wanted) <= 0.01 * (1 + abs(wanted)) or not math.isfinite(wanted)


def _compatible(variants: Variants) -> bool:
    stages = [stage for variant in variants for stage in variant.stages]
    # Along another axis, a correct mask of -1e9 can act just like a wrong one.
    other_axis = "softmax" in stages or known.HEADS_TOKENS_SWAPPED in variants
    ambiguous = other_axis and any(variant.of_mask for variant in variants)
    return len(set(stages)) == len(stages) and not ambiguous
