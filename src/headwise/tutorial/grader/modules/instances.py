"""Checking an object: on a copy, whose weights are overwritten."""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations, product
from typing import Any

import numpy as np

from headwise.core.arrays import is_tensor
from headwise.tutorial.grader import judge
from headwise.tutorial.grader.conventions import CHOICES, Convention, Fixed
from headwise.tutorial.grader.exercises import Exercise, ExerciseSizes, MaskKind, agree
from headwise.tutorial.grader.functions import check_function
from headwise.tutorial.grader.modules import arrays
from headwise.tutorial.grader.modules.norms import Norms
from headwise.tutorial.grader.modules.probe import Probe, Unmodelled
from headwise.tutorial.grader.modules.wiring import Wiring
from headwise.tutorial.grader.names import sizes_among
from headwise.tutorial.grader.parameters import Caller, UnknownParameters
from headwise.tutorial.grader.report import Report, unjudged, wrong_shape
from headwise.tutorial.grader.submission import Attempt, Submission, describe

_MOST_TOKENS = 256  # for code that takes only the length that it was built for
_MOST_WIDTHS = 6


def check_instance(
    fn: Any, kind: str | None, library: str | None, fixed: Fixed, declared: dict[str, int]
) -> Report:
    """Anything that holds no matrices of its own is checked as a function."""
    if inspect.ismethod(fn) and fn.__name__ in ("forward", "__call__"):
        fn = fn.__self__
    owner = fn.__self__ if inspect.ismethod(fn) else fn
    is_function = inspect.isroutine(owner) or isinstance(owner, partial)
    if is_function or not (arrays.is_torch_module(owner) or arrays.has_matrices(owner)):
        return check_function(fn, kind, library, fixed, declared)
    not_called = partial(unjudged, type(owner).__name__, "module", library or "torch")
    try:
        module = arrays.copy_of(owner)
    except Exception as error:
        return not_called(f"It could not be copied: {describe(error)}")
    if owner is not fn:
        return check_function(getattr(module, fn.__name__), kind, library, fixed, declared)
    if kind not in ("split", "merge") and arrays.has_matrices(module):
        on_tensors = any(map(is_tensor, arrays.weights_in(module).values()))
        submission = Submission(module, library or ("torch" if on_tensors else "numpy"))
        report = _grade(submission, fixed, sizes_among(vars(module)) | declared)
        if report is not None:
            return judge.with_definition(report, submission)
    if not kind and len(Submission(module).required) == 1:
        advice = "Make its layers in __init__, and keep them on self."
        return not_called(f"It holds no matrices. {advice}")
    return check_function(module, kind, library, fixed, declared)


def _grade(submission: Submission, fixed: Fixed, declared: dict[str, int]) -> Report | None:
    """None if the module turns out to have no weights."""
    module: Any = submission.fn
    failed = partial(unjudged, submission.name, "module", submission.library)
    tried = f"Tried in {submission.library}."
    try:
        caller = Caller(submission, "module")
    except UnknownParameters as error:
        return failed(str(error))
    exercise, convention, attempt = _first_call(caller, declared)
    if attempt.got is None:
        return failed(attempt, tried)

    before, state = arrays.weights_in(module), _random_state(module)
    if not agree(caller.attempt(exercise, convention, caller.first_mask).got, attempt.got):
        changing = attempt._replace(failure="Two calls with one input give different results.")
        if _random_state(module) == state:
            return failed(changing, tried)
        return replace(failed(changing, tried), verdict="wrong", mistakes=("random_in_eval",))
    # What a call replaces is a result that it keeps.
    after = arrays.weights_in(module)
    weights = {name: x for name, x in before.items() if x is after.get(name)}
    if not weights:
        return None
    try:
        report = _grade_weights(Probe(caller, exercise, convention, weights), fixed, declared)
    except Unmodelled as error:
        shape, result = exercise.q.shape, convention.restore(attempt.got).shape
        reason = (
            f"It runs, but {error}. It may be wrong, or do something that check does not model, "
            "such as a position bias, a gate or a feed-forward layer."
        )
        if result[:-1] != shape[:-1]:
            reason = wrong_shape(attempt.got.shape, convention.arrange(exercise.q).shape)
        return failed(attempt._replace(failure=reason), tried)
    return report.with_notes(*_untrained(module, weights))


def _grade_weights(probe: Probe, fixed: Fixed, declared: dict[str, int]) -> Report:
    norms = Norms(probe)
    with norms.bypassed():
        residual = probe.adds_its_input()
        around = ["a residual connection"] if residual else []
        if norms:
            around += norms.places(residual)
        wiring = Wiring(probe, residual, has_norms=bool(norms))
        candidates = wiring.candidates(declared.get("n_heads"))
        report = judge.grade(probe.caller, "module", fixed, probe.exercise.sizes, candidates)
    if around:
        report = report.with_conditions(f"it is meant to have {' and '.join(around)}")
    if norms:
        report = report.with_notes("The attention itself was checked with the norm bypassed.")
    if report.ok and declared.get("n_heads") == 1:
        return replace(report, unchecked=(*report.unchecked, "more than one head"))
    return report


def _untrained(module: Any, weights: dict[str, Any]) -> Iterator[str]:
    """A note on the first weight that an optimiser would miss."""
    if not arrays.is_torch_module(module):
        return
    registered = {id(x) for x in module.parameters()}
    if loose := [name for name, x in weights.items() if id(x) not in registered]:
        yield (
            f"{loose[0]} is not among its parameters(), so it would not be trained. Use "
            "nn.Parameter for a tensor, and nn.ModuleList for a list of modules."
        )


def _random_state(module: Any) -> bytes | None:
    """Only a torch module has an eval mode, in which it must draw nothing."""
    if not arrays.is_torch_module(module):
        return None
    return sys.modules["torch"].get_rng_state().numpy().tobytes()


def _first_call(caller: Caller, declared: dict[str, int]) -> tuple[Exercise, Convention, Attempt]:
    """An input that it takes, since its sizes are not known; or else the one that came furthest."""
    mask = caller.first_mask
    conventions = [Convention(layout) for layout in ("bnd", "nd", "bdn", "dn")]
    if mask and mask.default is mask.empty:
        for batched in True, False:
            conventions += judge.conventions_for(caller, mask, dict.fromkeys(CHOICES), batched)
    task = caller.task._replace(inputs=1) if caller.context_is_optional else caller.task
    failures = []
    for sizes, convention in product(_likely_sizes(caller, declared, task.inputs), conventions):
        kind: MaskKind = convention.mask.kinds[0] if convention.mask else "none"
        exercise = task.make(convention.sizes(sizes, merged=True), kind)
        attempt = caller.attempt(exercise, convention, mask)
        if attempt.got is not None:
            if attempt.got.ndim > 1 and np.isfinite(attempt.got).any():
                return replace(exercise, sizes=sizes), convention, attempt
            attempt = Attempt(attempt.inputs, None, "Its result is all NaN, or has too few axes.")
        failures.append((exercise, convention, attempt))

    def progress(failure: tuple[Exercise, Convention, Attempt]) -> tuple[Any, ...]:
        *_, attempt = failure
        return attempt.error is None, attempt.lines

    return max(failures, key=progress)


def _likely_sizes(caller: Caller, declared: dict[str, int], inputs: int) -> Iterator[ExerciseSizes]:
    """Widths from its matrices, and lengths from its settings and from the masks that it holds."""
    module = caller.submission.fn

    def shapes(found: dict[str, Any]) -> list[tuple[int, ...]]:
        return [x.shape for x in found.values() if not arrays.is_lazy(x) and x.ndim > 1]

    widths = [n for shape in shapes(arrays.weights_in(module)) for n in reversed(shape) if n > 1]
    widths = list(dict.fromkeys(filter(None, [declared.get("d_model"), *(widths or [32])])))
    del widths[_MOST_WIDTHS:]
    pairs = [(width, width) for width in widths]  # of the queries and of the context
    if inputs > 1:
        pairs += permutations(widths, 2)
    own_length = (sizes_among(caller.submission.surroundings()) | declared).get("length", 0)
    lengths = [5, own_length, 4, *(shape[-1] for shape in shapes(arrays.arrays_in(module)))]
    batch = 2 if declared.get("n_heads") == 3 else 3
    for n, (width, context_width) in product(dict.fromkeys(lengths), pairs):
        if 2 < n <= _MOST_TOKENS:
            yield ExerciseSizes(batch, 1, n, n, width, context_width)
