"""Checking the two reshapes alone: the split into heads, and the merge."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from headwise.layer import merge_heads, split_heads
from headwise.tutorial.grader import mistakes
from headwise.tutorial.grader.exercises import Exercise
from headwise.tutorial.grader.learner import Attempt, Learner
from headwise.tutorial.grader.report import Report, example_of


class SplitSizes(NamedTuple):
    batch: int
    n: int
    heads: int
    d: int


SIZES = SplitSizes(2, 5, 3, 4), SplitSizes(3, 7, 2, 5)
_SMALLER = sorted(map(SplitSizes._make, product((1, 2, 3), repeat=4)), key=np.prod)
_LAYOUTS = {False: "(batch, heads, n, d)", True: "(batch * heads, n, d)"}
_HEAD_COUNTS = "n_heads", "num_heads", "nheads", "n_head", "nhead"


def grade(learner: Learner, kind: str) -> Report:
    by_layout = {
        folded: [_attempt(learner, kind, sizes, folded) for sizes in SIZES] for folded in _LAYOUTS
    }

    def report(folded: bool, *found: str) -> Report:
        note = f"Tried in {learner.library}, as a {kind} with the heads as {_LAYOUTS[folded]}."
        example = None
        if failed := next(filter(_is_wrong, by_layout[folded]), None):
            smaller = filter(_is_wrong, (_attempt(learner, kind, s, folded) for s in _SMALLER))
            alike = (attempt for attempt in smaller if attempt.progress == failed.progress)
            example = example_of(next(alike, failed))
        return Report(learner.name, kind, learner.library, found, example, (note,))

    for folded, attempts in by_layout.items():
        if not any(map(_is_wrong, attempts)):
            return report(folded)
    wrong_ways = _wrong_splits if kind == "split" else _wrong_merges
    for folded, attempts in by_layout.items():
        results = map(wrong_ways, (attempt.exercise for attempt in attempts), SIZES)
        for way in zip(*results, strict=True):  # one mistake, at each of the sizes
            if all(_gave(a, result) for a, (_, result) in zip(attempts, way, strict=True)):
                return report(folded, way[0][0])
    return report(max(by_layout, key=lambda folded: by_layout[folded][0].progress))


def _gave(attempt: Attempt, result: np.ndarray) -> bool:
    return attempt.got is not None and np.array_equal(attempt.got, result)


def _is_wrong(attempt: Attempt) -> bool:
    return not _gave(attempt, attempt.exercise.expected)


def _attempt(learner: Learner, kind: str, sizes: SplitSizes, folded: bool) -> Attempt:
    batch, n, heads, d = sizes
    x = np.arange(batch * n * heads * d, dtype=np.float64).reshape(batch, n, heads * d)
    expected = split_heads(x, heads, folded)
    if kind == "merge":
        x = x.reshape(expected.shape)
        expected = merge_heads(x, heads)
    if learner.required and learner.required[0].name.lower() in _HEAD_COUNTS:  # a factory
        given = {p.name: _size_called(p.name.lower(), sizes) for p in learner.required}
        made = Learner(lambda x: learner.fn(*given.values())(x), learner.library)
        return made.attempt(Exercise({"x": x, **given}, expected), x)
    inputs = {"x": x, **_size_arguments(learner, kind, sizes)}
    return learner.attempt(Exercise(inputs, expected), *inputs.values())


def _size_arguments(learner: Learner, kind: str, sizes: SplitSizes) -> dict[str, int]:
    """The sizes that the function asks for after x, recognised by their names."""
    wanted = learner.required[1:]
    if not wanted and (kind == "split" or not learner.required):
        wanted = learner.positional[1:2]
    wanted += [p for p in learner.positional[len(wanted) + 1 :][:1] if p.name.endswith("heads")]
    if not wanted and kind == "split":
        if learner.positional:
            raise ValueError(f"a split must take (x, n_heads), but {learner.name} takes only x")
        return {"n_heads": sizes.heads}
    return {p.name: _size_called(p.name.lower(), sizes) for p in wanted}


def _size_called(name: str, sizes: SplitSizes) -> int:
    if "batch" in name or name == "b":
        return sizes.batch
    if "seq" in name or "len" in name or "tokens" in name:
        return sizes.n
    if any(word in name for word in ("model", "embed", "feature", "hidden")):
        return sizes.heads * sizes.d
    if name.startswith("d") or name.endswith(("dim", "size")):
        return sizes.d
    return sizes.heads


def _wrong_splits(exercise: Exercise, sizes: SplitSizes) -> Iterator[tuple[str, np.ndarray]]:
    x, heads, shape = exercise.inputs["x"], sizes.heads, exercise.expected.shape
    yield "split_without_transpose", mistakes.reshape_into_heads(x, heads).reshape(shape)
    yield "heads_interleaved", mistakes.interleave_heads(x, heads).reshape(shape)
    if len(shape) == 3:
        yield "heads_before_batch", split_heads(x, heads).swapaxes(0, 1).reshape(shape)
    else:
        yield "split_without_transpose", x.reshape(*x.shape[:2], heads, -1)


def _wrong_merges(exercise: Exercise, sizes: SplitSizes) -> Iterator[tuple[str, np.ndarray]]:
    x, (batch, n, heads, d) = exercise.inputs["x"], sizes
    z = x.reshape(batch, heads, n, d)
    yield "merge_without_transpose", mistakes.reshape_out_of_heads(z)
    yield "heads_interleaved", np.moveaxis(z, 1, -1).reshape(batch, n, -1)
    if x.ndim == 3:
        yield "heads_before_batch", merge_heads(x.reshape(heads, batch, n, d).swapaxes(0, 1))
