"""Checking the two reshapes alone: the split into heads, and the merge."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from headwise.layer import merge_heads, split_heads
from headwise.tutorial.grader import variants
from headwise.tutorial.grader.conventions import Convention, Fixed, how_to_fix, spelled
from headwise.tutorial.grader.names import role_of
from headwise.tutorial.grader.report import Report, Verdict, example_of
from headwise.tutorial.grader.submission import Attempt, Submission


class SplitSizes(NamedTuple):
    batch: int
    n: int
    heads: int
    d: int


class _Outcome(NamedTuple):
    attempt: Attempt
    expected: np.ndarray
    sizes: SplitSizes

    def gave(self, result: np.ndarray) -> bool:
        return self.attempt.got is not None and np.array_equal(self.attempt.got, result)

    @property
    def right(self) -> bool:
        return self.gave(self.expected)

    @property
    def progress(self) -> int:
        """0 for no result, 1 for a result of the wrong shape, and 2 for the right shape."""
        got = self.attempt.got
        return 0 if got is None else 1 + (got.shape == self.expected.shape)


_SIZES = SplitSizes(2, 5, 3, 4), SplitSizes(3, 7, 2, 5)
_SMALLER = sorted(map(SplitSizes._make, product((1, 2, 3), repeat=4)), key=np.prod)
_LAYOUTS = {"bhnd": spelled("bhnd"), "folded": "(batch * heads, n, d)", "bnhd": spelled("bnhd")}


def is_factory(submission: Submission) -> bool:
    """Whether it takes only sizes, and so must return the function of x."""
    return bool(submission.required) and role_of(submission.required[0].name) in ("n_heads", "d_k")


def grade(submission: Submission, kind: str, fixed: Fixed, declared: dict[str, int]) -> Report:
    all_sizes: tuple[SplitSizes, ...] = _SIZES
    if heads := declared.get("n_heads"):
        d = declared.get("d_k") or declared.get("d_model", 0) // heads
        all_sizes = tuple(s._replace(heads=heads, d=d or s.d) for s in _SIZES)
    results = {
        layout: [_run(submission, kind, sizes, layout, declared) for sizes in all_sizes]
        for layout in _LAYOUTS
        if fixed["layout"] in (None, layout.replace("folded", "bhnd"))
    }

    def report(verdict: Verdict, layout: str, *mistakes: str) -> Report:
        convention = Convention(layout.replace("folded", "bhnd"))
        notes = [
            f"Tried in {submission.library}, as a {kind} with the heads as {_LAYOUTS[layout]}."
        ]
        example = None
        if failed := next((result for result in results[layout] if not result.right), None):
            smaller = (_run(submission, kind, s, layout, declared) for s in _SMALLER)
            alike = (r for r in smaller if not r.right and r.progress == failed.progress)
            shown = next(alike, failed) if failed.progress == 2 and not declared else failed
            example = example_of(shown.attempt, shown.expected)
        else:
            notes += convention.alternatives(fixed)
        if mistakes and "bnhd" in results and all(result.right for result in results["bnhd"]):
            notes.append(f"If {spelled('bnhd')} was meant, {how_to_fix('layout', 'bnhd')}.")
        conditions = (f"the heads are {_LAYOUTS[layout]}",) if layout == "bnhd" else ()
        return Report(
            submission.name,
            kind,
            submission.library,
            mistakes,
            example,
            tuple(notes),
            verdict,
            convention.choices(),
            conditions,
        )

    # A merge that forgets its transpose is also a right merge of (batch, n, heads, d).
    for layouts in ["bhnd", "folded"], ["bnhd"]:
        tried = {layout: results[layout] for layout in layouts if layout in results}
        for layout, outcomes in tried.items():
            if all(result.right for result in outcomes):
                return report("right", layout)
        for layout, outcomes in tried.items():
            first, second = (_mistakes_made(kind, layout, x, fixed) for x in outcomes)
            for mistake in first:
                if mistake in second:
                    return report("wrong", layout, mistake)
    progress = {layout: min(r.progress for r in outcomes) for layout, outcomes in results.items()}
    best = max(results, key=lambda layout: (progress[layout], results[layout][0].attempt.lines))
    # Another shape may be a layout that is not modelled, but x itself is none.
    unchanged = all(result.gave(result.attempt.inputs["x"]) for result in results[best])
    return report("wrong" if progress[best] == 2 or unchanged else "unjudged", best)


def _arranged(heads: np.ndarray, layout: str) -> np.ndarray:
    if layout == "folded":
        return heads.reshape(-1, *heads.shape[2:])
    return heads.swapaxes(1, 2) if layout == "bnhd" else heads


def _run(
    submission: Submission, kind: str, sizes: SplitSizes, layout: str, declared: dict[str, int]
) -> _Outcome:
    batch, n, heads, d = sizes
    numbers = np.arange(batch * n * heads * d, dtype=np.float64)
    if kind == "split":
        x = numbers.reshape(batch, n, heads * d)
        expected = _arranged(split_heads(x, heads), layout)
    else:
        z = numbers.reshape(batch, heads, n, d)
        x, expected = _arranged(z, layout), merge_heads(z)
    if is_factory(submission):
        given = {p.name: _size_called(p.name.lower(), sizes) for p in submission.required}
        made = Submission(lambda x: submission.fn(*given.values())(x), submission.library)
        return _Outcome(made.attempt({"x": x, **given}, x), expected, sizes)
    inputs = {"x": x, **_size_arguments(submission, kind, sizes, "n_heads" in declared)}
    return _Outcome(submission.attempt(inputs, *inputs.values()), expected, sizes)


def _size_arguments(
    submission: Submission, kind: str, sizes: SplitSizes, knows_heads: bool
) -> dict[str, int]:
    """The sizes that the function asks for after x, recognised by their names."""
    wanted = submission.required[1:]
    if not wanted and (kind == "split" or not submission.required):
        wanted = submission.positional[1:2]
    wanted += [p for p in submission.positional[len(wanted) + 1 :][:1] if p.name.endswith("heads")]
    if not wanted and kind == "split" and not knows_heads:
        if submission.positional:
            raise ValueError(f"a split must take (x, n_heads), but {submission.name} takes only x")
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


def _mistakes_made(kind: str, layout: str, result: _Outcome, fixed: Fixed) -> list[str]:
    possible = _mistakes(kind, layout, result, bool(fixed["layout"]))
    return [mistake for mistake, wrong in possible if result.gave(wrong)]


def _mistakes(
    kind: str, layout: str, result: _Outcome, layout_fixed: bool
) -> Iterator[tuple[str, np.ndarray]]:
    x, (batch, n, heads, d) = result.attempt.inputs["x"], result.sizes
    if kind == "split":
        yield "split_without_transpose", _arranged(variants.reshape_into_heads(x, heads), layout)
        yield "heads_interleaved", _arranged(variants.split_interleaved(x, heads), layout)
        if layout == "folded":
            yield "heads_before_batch", _arranged(split_heads(x, heads).swapaxes(0, 1), layout)
        elif layout == "bhnd" and layout_fixed:
            yield "split_without_transpose", x.reshape(batch, n, heads, d)
        return
    z = x.swapaxes(1, 2) if layout == "bnhd" else x.reshape(batch, heads, n, d)
    yield "merge_without_transpose", variants.reshape_out_of_heads(z)
    yield "heads_interleaved", variants.merge_interleaved(z)
    if layout == "folded":
        yield "heads_before_batch", merge_heads(x.reshape(heads, batch, n, d).swapaxes(0, 1))
    elif layout == "bhnd" and layout_fixed:
        yield "merge_without_transpose", x.reshape(batch, heads, n * d)
