"""Checking a module, or any object, that has matrices of its own."""

from dataclasses import replace
from itertools import permutations, product
from typing import Any

import numpy as np

from headwise.core.arrays import is_tensor
from headwise.tutorial.grader import attention
from headwise.tutorial.grader.conventions import Convention, Fixed
from headwise.tutorial.grader.exercises import Exercise, ExerciseSizes, MaskKind, agree
from headwise.tutorial.grader.instances import arrays_in, is_lazy, is_module, weights_in
from headwise.tutorial.grader.learner import Attempt, Learner
from headwise.tutorial.grader.parameters import Caller
from headwise.tutorial.grader.report import Report, example_of
from headwise.tutorial.grader.wiring import Unmodelled, Wiring

_MOST_TOKENS = 64  # for code that takes only the length that it was built for
_MOST_WIDTHS = 6


def grade(learner: Learner, owner: Any, fixed: Fixed, declared: dict[str, int]) -> Report | None:
    """`owner` is a copy, whose weights are overwritten. None if it turns out to have none."""

    def failed(attempt: Attempt, *mistakes: str) -> Report:
        notes = (f"Tried in {learner.library}.",)
        example = example_of(attempt, None)
        verdict: Any = "wrong" if mistakes else "unjudged"
        return Report(learner.name, "module", learner.library, mistakes, example, notes, verdict)

    try:
        caller = Caller(learner, "module")
    except ValueError as error:
        return failed(Attempt({}, None, f"It was not called: {error}."))
    mask = caller.first_mask
    exercise, convention, attempt = _first_call(caller, mask, owner, declared)
    if attempt.got is None:
        return failed(attempt)

    def call(exercise: Exercise) -> np.ndarray | None:
        got = caller.attempt(exercise, convention, mask).got
        return got.swapaxes(-1, -2) if got is not None and convention.layout[-1] == "n" else got

    before, state = weights_in(owner), _random_state(owner)
    if not agree(caller.attempt(exercise, convention, mask).got, attempt.got):
        changing = attempt._replace(failure="Two calls with one input give different results.")
        return failed(changing, *["random_in_eval"] * (_random_state(owner) != state))
    # What a call replaces is a result that it keeps.
    after = weights_in(owner)
    weights: dict[str, Any] = {name: x for name, x in before.items() if x is after.get(name)}
    if not weights:
        return None
    views = {name: x.detach().numpy() if is_tensor(x) else x for name, x in weights.items()}
    try:
        candidates = Wiring(views, exercise, call).candidates(declared.get("n_heads"))
    except Unmodelled as error:
        reason = (
            f"It runs, but {error}. It may be wrong, or do something that check does not model, "
            "such as normalisation, a residual connection or a position bias."
        )
        return failed(attempt._replace(failure=reason))

    report = attention.grade(caller, "module", fixed, exercise.sizes, candidates)
    registered = {id(x) for x in owner.parameters()} if is_module(owner) else None
    loose = [
        name for name, x in weights.items() if registered is not None and id(x) not in registered
    ]
    if loose:
        note = (
            f"{loose[0]} is not among its parameters(), so it would not be trained. Use "
            "nn.Parameter for a tensor, and nn.ModuleList for a list of modules."
        )
        return replace(report, notes=(*report.notes, note))
    return report


def _random_state(owner: Any) -> bytes | None:
    """Only a torch module has an eval mode, in which it must draw nothing."""
    if not is_module(owner):
        return None
    import torch

    return torch.get_rng_state().numpy().tobytes()


def _first_call(
    caller: Caller, mask: Any, owner: Any, declared: dict[str, int]
) -> tuple[Exercise, Convention, Attempt]:
    """An input that it takes, since its width is not known; or else the one that came furthest."""
    shapes = [x.shape for x in weights_in(owner).values() if not is_lazy(x)]
    widths = [n for shape in shapes if len(shape) > 1 for n in reversed(shape) if n > 1]
    widths = [declared.get("d_model", 0), *widths, *[32] * (not widths)]
    others = [x.shape[-1] for _, x in arrays_in(owner) if not is_lazy(x) and x.ndim > 1]
    lengths = [5, 4, *(n for n in others if 2 < n <= _MOST_TOKENS)]
    batch = 2 if declared.get("n_heads") == 3 else 3

    unfixed: Fixed = {"mask": None, "layout": None, "weights": None}
    conventions = [Convention(layout) for layout in ("bnd", "nd", "bdn", "dn")]
    if mask and mask.default is mask.empty:
        conventions += attention.conventions_for(caller, mask, unfixed, batched=True)
        conventions += attention.conventions_for(caller, mask, unfixed, batched=False)
    task = caller.task._replace(inputs=1) if caller.context_is_optional else caller.task
    failures = []
    widths = [width for width in dict.fromkeys(widths) if width][:_MOST_WIDTHS]
    pairs = [*zip(widths, widths, strict=True), *permutations(widths * (task.inputs > 1), 2)]
    for n, (width, context) in product(dict.fromkeys(lengths), pairs):
        for convention in conventions:
            sizes = ExerciseSizes(batch, 1, n, n, width, context)
            kind: MaskKind = convention.mask.kinds[0] if convention.mask else "none"
            exercise = task.make(convention.sizes(sizes, True), kind)
            attempt = caller.attempt(exercise, convention, mask)
            if attempt.got is not None and attempt.got.ndim > 1 and np.isfinite(attempt.got).any():
                return replace(exercise, sizes=sizes), convention, attempt
            if attempt.got is not None:
                attempt = Attempt(
                    attempt.inputs, None, "Its result is all NaN, or has too few axes."
                )
            failures.append((exercise, convention, attempt))
    return max(failures, key=lambda failure: (not failure[2].error, failure[2].lines))
