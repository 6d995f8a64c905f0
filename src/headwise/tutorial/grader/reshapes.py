"""Checking the two reshapes alone: the split into heads, and the merge."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from headwise.layer import merge_heads, split_heads
from headwise.tutorial.grader import mistakes
from headwise.tutorial.grader.learner import Learner, Outcome
from headwise.tutorial.grader.report import Example, Report, compare


class Sizes(NamedTuple):
    batch: int
    n: int
    heads: int
    d: int


SIZES = Sizes(2, 5, 3, 4), Sizes(3, 7, 2, 5)
_SMALLER = sorted(map(Sizes._make, product((1, 2, 3), repeat=4)), key=np.prod)
_LAYOUTS = {False: "(batch, heads, n, d)", True: "(batch * heads, n, d)"}


class Attempt(NamedTuple):
    inputs: dict[str, Any]
    expected: np.ndarray
    outcome: Outcome
    wrong_results: list[tuple[str, np.ndarray]]  # what each known mistake would give

    def gives(self, result: np.ndarray) -> bool:
        return self.outcome.result is not None and np.array_equal(self.outcome.result, result)

    @property
    def progress(self) -> int:
        got = self.outcome.result
        return 0 if got is None else 1 + (got.shape == self.expected.shape)


def examine(learner: Learner, kind: str) -> Report:
    sittings = {
        folded: [_attempt(learner, kind, sizes, folded) for sizes in SIZES] for folded in _LAYOUTS
    }

    def report(folded: bool, found: tuple[str, ...] = (), wrong: bool = True) -> Report:
        note = f"Tried in {learner.library}, as a {kind} with the heads as {_LAYOUTS[folded]}."
        example = _smallest(learner, kind, folded, sittings[folded]) if wrong else None
        return Report(learner.name, kind, learner.library, found, example, (note,))

    for folded, attempts in sittings.items():
        if all(attempt.gives(attempt.expected) for attempt in attempts):
            return report(folded, wrong=False)
    for folded, attempts in sittings.items():
        for index, (name, _) in enumerate(attempts[0].wrong_results):
            if all(attempt.gives(attempt.wrong_results[index][1]) for attempt in attempts):
                return report(folded, (name,))
    return report(max(sittings, key=lambda folded: sittings[folded][0].progress))


def _attempt(learner: Learner, kind: str, sizes: Sizes, folded: bool) -> Attempt:
    batch, n, heads, d = sizes
    numbered = np.arange(batch * n * heads * d, dtype=np.float64)
    shape = (batch * heads, n, d) if folded else (batch, heads, n, d)
    if kind == "split":
        x = numbered.reshape(batch, n, heads * d)
        expected, wrong = split_heads(x, heads, folded), list(_wrong_splits(x, heads, shape))
    else:
        x = numbered.reshape(shape)
        expected, wrong = merge_heads(x, heads), list(_wrong_merges(x, sizes))
    if learner.required and _is_count(learner.required[0].name):  # it makes the function of x
        given = {p.name: _size_called(p.name.lower(), sizes) for p in learner.required}
        made = Learner(lambda x: learner.fn(*given.values())(x), learner.library)
        return Attempt({"x": x, **given}, expected, made.call(x), wrong)
    inputs = {"x": x, **_size_arguments(learner, kind, sizes)}
    return Attempt(inputs, expected, learner.call(*inputs.values()), wrong)


def _size_arguments(learner: Learner, kind: str, sizes: Sizes) -> dict[str, int]:
    """The sizes that the function asks for after x, recognised by their names."""
    wanted = learner.required[1:]
    if not wanted and (kind == "split" or not learner.required):
        wanted = learner.positional[1:2]
    wanted += [p for p in learner.positional[len(wanted) + 1 :][:1] if p.name.endswith("heads")]
    if not wanted and kind == "split":
        if learner.positional:
            raise ValueError(
                f"a split needs the number of heads, but {learner.name} takes only x; "
                "give a function of (x, n_heads)"
            )
        return {"n_heads": sizes.heads}
    return {p.name: _size_called(p.name.lower(), sizes) for p in wanted}


def _is_count(name: str) -> bool:
    return name.lower() in ("n_heads", "num_heads", "nheads", "n_head", "nhead")


def _size_called(name: str, sizes: Sizes) -> int:
    if "batch" in name or name == "b":
        return sizes.batch
    if "seq" in name or "len" in name or "tokens" in name:
        return sizes.n
    if any(word in name for word in ("model", "embed", "feature", "hidden")):
        return sizes.heads * sizes.d
    if name.startswith("d") or name.endswith(("dim", "size")):
        return sizes.d
    return sizes.heads


def _wrong_splits(
    x: np.ndarray, heads: int, shape: tuple[int, ...]
) -> Iterator[tuple[str, np.ndarray]]:
    yield "split_without_transpose", mistakes.reshape_into_heads(x, heads).reshape(shape)
    yield "heads_interleaved", mistakes.interleave_heads(x, heads).reshape(shape)
    if len(shape) == 3:
        yield "heads_before_batch", split_heads(x, heads).swapaxes(0, 1).reshape(shape)
    else:
        yield "split_without_transpose", x.reshape(*x.shape[:2], heads, -1)


def _wrong_merges(x: np.ndarray, sizes: Sizes) -> Iterator[tuple[str, np.ndarray]]:
    batch, n, heads, d = sizes
    z = x.reshape(batch, heads, n, d)
    yield "merge_without_transpose", mistakes.reshape_out_of_heads(z)
    yield "heads_interleaved", np.moveaxis(z, 1, -1).reshape(batch, n, -1)
    if x.ndim == 3:
        yield "heads_before_batch", merge_heads(x.reshape(heads, batch, n, d).swapaxes(0, 1))


def _smallest(learner: Learner, kind: str, folded: bool, attempts: list[Attempt]) -> Example:
    failed = next(attempt for attempt in attempts if not attempt.gives(attempt.expected))
    for sizes in _SMALLER:
        attempt = _attempt(learner, kind, sizes, folded)
        if not attempt.gives(attempt.expected) and attempt.progress == failed.progress:
            failed = attempt
            break
    got, trouble, _ = failed.outcome
    problem = trouble if got is None else compare(got, failed.expected)
    return Example(failed.inputs, failed.expected, got, problem)
