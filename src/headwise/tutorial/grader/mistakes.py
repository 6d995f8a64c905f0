"""Attention computed wrongly on purpose, in each way that learners commonly get it wrong."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from headwise.layer import merge_heads, split_heads
from headwise.tutorial.grader.exercises import Exercise

# A mistake's name: (what goes wrong, the fix).
MISTAKES = {
    "split_without_transpose": (
        "The split into heads reshapes without the transpose, so a head does not get its own "
        "columns of every token.",
        "Reshape to (batch, n, heads, d), then swap axes 1 and 2 to get (batch, heads, n, d).",
    ),
    "merge_without_transpose": (
        "The merge of the heads reshapes without the transpose, so a token's row is filled with "
        "other tokens' results.",
        "Swap axes 1 and 2 back to (batch, n, heads, d), then reshape to (batch, n, heads * d).",
    ),
    "heads_interleaved": (
        "Each head gets every n-th column, where it should get a run of neighbouring columns.",
        "Put the heads before the head size in the reshape: (batch, n, heads, d).",
    ),
    "heads_before_batch": (
        "The folded axis runs head by head, where it should run batch entry by batch entry.",
        "Fold (batch, heads, n, d) into (batch * heads, n, d), with the batch outermost.",
    ),
    "softmax_wrong_axis": (
        "The softmax runs along the wrong axis, so a query's weights do not add up to 1.",
        "Normalise along the keys, the last axis: axis=-1, with keepdims=True in the sum.",
    ),
    "softmax_overflow": (
        "The softmax overflows: it is right for small scores, and not finite for large ones.",
        "Before exp, subtract each row's own largest score: s - s.max(axis=-1, keepdims=True).",
    ),
    "no_softmax": (
        "The scores weight the values directly, with no softmax.",
        "Apply the softmax along the last axis before multiplying by V.",
    ),
    "no_scale": (
        "The scores are not scaled.",
        "Divide q @ k.T by sqrt(d_k), where d_k is the size of one head.",
    ),
    "scale_by_d_model": (
        "The scores are divided by sqrt(d_model), the width of all the heads together.",
        "Divide by sqrt(d_k), the size of one head: d_model // n_heads.",
    ),
    "wrong_scale": (
        "The scores are scaled by d_k, by sqrt(d_k) as a factor, or by another axis's size.",
        "Divide by sqrt(d_k), where d_k is q.shape[-1] after the split into heads.",
    ),
    "keys_values_swapped": (
        "K and V are swapped: the scores come from the values, and the weights mix the keys.",
        "Take the scores from q and k, and multiply the weights by v.",
    ),
    "queries_keys_swapped": (
        "Q and K are swapped, so the scores are transposed.",
        "Compute q @ k.T, which has a row for each query.",
    ),
    "input_sliced": (
        "The input is sliced per head, so each head reads only a part of each token.",
        "Project the whole of x first, and slice the result: (x @ w_q)[..., h*d:(h+1)*d].",
    ),
    "no_output_projection": (
        "W_o is left out: the merged heads are returned as they are.",
        "Multiply the merged heads by w_o.",
    ),
    "weights_transposed": (
        "The matrices are used transposed, as torch's Linear stores them.",
        "These matrices are (in, out): write x @ w.",
    ),
    "mask_inverted": (
        "The mask is inverted: it hides the keys that should be visible.",
        "Here True means visible: where(mask, scores, -inf), or masked_fill(~mask, -inf).",
    ),
    "mask_after_softmax": (
        "The mask is applied after the softmax, so hidden keys have already taken their share.",
        "Set the hidden scores to -inf before the softmax.",
    ),
    "mask_off_by_one": (
        "The mask is off by one position.",
        "Under a causal mask, query i sees keys 0 to i, itself included: tril with diagonal 0. "
        "Use a given mask unshifted.",
    ),
    "mask_not_minus_infinity": (
        "The mask is multiplied into the scores or added to them as 0 and 1, which hides nothing.",
        "Set the hidden scores to -inf: a score of 0 still gets a weight. If you add a mask of "
        "0 and -inf, make it from this one first: where(mask, 0, -inf).",
    ),
    "mask_ignored": (
        "The mask has no effect.",
        "Assign the result: scores = where(mask, scores, -inf), before the softmax.",
    ),
}

_Way = tuple[str, str, Callable[..., Any]]  # the fields of a Variant


class Variant(NamedTuple):
    """One way to make a mistake: one stage of `compute`, replaced."""

    mistake: str
    stage: str
    replacement: Callable[..., Any]


def _softmax(s: np.ndarray, axis: int | None = -1) -> np.ndarray:
    exps = np.exp(s - s.max(axis, keepdims=True))
    return exps / exps.sum(axis, keepdims=True)


_RIGHT: dict[str, Callable[..., Any]] = {
    "project": lambda x, w, h: x @ w,
    "split": split_heads,
    "order": lambda q, k, v: (q, k, v),
    "scale": lambda q, k, v: q.shape[-1] ** -0.5,
    "visible": lambda mask: mask,
    "weigh": lambda s, mask, softmax: softmax(np.where(mask, s, -np.inf)),
    "softmax": _softmax,
    "merge": merge_heads,
    "output": lambda z, w: z @ w,
}


@np.errstate(all="ignore")
def compute(exercise: Exercise, *variants: Variant) -> tuple[np.ndarray, np.ndarray] | None:
    """The result with these mistakes, and which queries still see a key. None if it cannot run."""
    stage = _RIGHT | {variant.stage: variant.replacement for variant in variants}
    if "layout" in stage:  # a mistake that spans two stages
        stage |= stage["layout"]()
    inputs = exercise.inputs
    try:
        if "x" in inputs:
            x, h = inputs["x"], inputs["n_heads"]
            heads = [stage["split"](stage["project"](x, inputs[f"w_{p}"], h), h) for p in "qkv"]
        else:
            heads = list(inputs.values())
        q, k, v = stage["order"](*heads)
        scores = q @ k.swapaxes(-1, -2) * stage["scale"](q, k, v)
        if exercise.mask is None:
            nonempty, z = np.ones(scores.shape[-2], bool), stage["softmax"](scores) @ v
        else:
            mask = stage["visible"](exercise.mask)
            nonempty, z = mask.any(-1), stage["weigh"](scores, mask, stage["softmax"]) @ v
        return (stage["output"](stage["merge"](z), inputs["w_o"]) if "x" in inputs else z), nonempty
    except (ValueError, IndexError):  # the shapes do not allow this mistake
        return None


def variants(kind: str, masked: bool) -> list[Variant]:
    layer, mask = _layer_mistakes() if kind == "layer" else (), _mask_mistakes() if masked else ()
    return [Variant(*way) for way in (*_score_mistakes(), *layer, *mask)]


def _score_mistakes() -> Iterator[_Way]:
    yield "no_scale", "scale", lambda q, k, v: 1
    yield "scale_by_d_model", "scale", lambda q, k, v: (q.shape[-3] * q.shape[-1]) ** -0.5
    yield "wrong_scale", "scale", lambda q, k, v: 1 / q.shape[-1]
    yield "wrong_scale", "scale", lambda q, k, v: q.shape[-1] ** 0.5
    yield "wrong_scale", "scale", lambda q, k, v: v.shape[-1] ** -0.5
    yield "wrong_scale", "scale", lambda q, k, v: q.shape[-2] ** -0.5
    for axis in -2, -3, -4:
        yield "wrong_scale", "scale", lambda q, k, v, axis=axis: k.shape[axis] ** -0.5
    for over in -2, -3, -4, None:
        yield "softmax_wrong_axis", "softmax", lambda s, over=over: _softmax(s, over)
    yield "softmax_wrong_axis", "softmax", lambda s: np.exp(s) / np.exp(s).sum(-1)
    yield "no_softmax", "softmax", lambda s: s
    yield "keys_values_swapped", "order", lambda q, k, v: (q, v, k)
    yield "queries_keys_swapped", "order", lambda q, k, v: (k, q, v)


def _layer_mistakes() -> Iterator[_Way]:
    yield "split_without_transpose", "split", reshape_into_heads
    yield "merge_without_transpose", "merge", reshape_out_of_heads
    # Neither transposes, so that a token's heads attend to one another.
    untransposed = {
        "split": lambda x, h: x.reshape(*x.shape[:-1], h, -1),
        "merge": lambda z: z.reshape(*z.shape[:-2], -1),
    }
    yield "split_without_transpose", "layout", lambda: untransposed
    yield "heads_interleaved", "split", interleave_heads
    yield "no_output_projection", "output", lambda z, w: z
    transposed = {"project": lambda x, w, h: x @ w.T, "output": lambda z, w: z @ w.T}
    yield "weights_transposed", "layout", lambda: transposed
    yield "input_sliced", "project", lambda x, w, h: x
    for own_rows, own_columns in product((True, False), repeat=2):
        yield "input_sliced", "project", _sliced_input(own_rows, own_columns)


def _mask_mistakes() -> Iterator[_Way]:
    yield "mask_inverted", "visible", lambda mask: ~mask
    yield "mask_ignored", "visible", np.ones_like
    for fill in 0, -1e9, -np.inf:
        yield "mask_after_softmax", "weigh", lambda s, m, f, fill=fill: np.where(m, f(s), fill)
    yield "mask_not_minus_infinity", "weigh", lambda s, mask, softmax: softmax(s * mask)
    yield "mask_not_minus_infinity", "weigh", lambda s, mask, softmax: softmax(s + mask)
    for shifted in *_shifts(1), *_shifts(-1):
        yield "mask_off_by_one", "visible", shifted


def _shifts(by: int) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    def slide(mask: np.ndarray, axis: int, fill: bool | None) -> np.ndarray:
        moved = np.roll(mask, by, axis)
        edge = 0 if by > 0 else -1
        moved.swapaxes(axis, 0)[edge] = mask.swapaxes(axis, 0)[edge] if fill is None else fill
        return moved

    yield lambda mask: np.tril(np.ones_like(mask), by)
    yield lambda mask: np.tril(mask, by)
    for axis in -1, -2:
        yield lambda mask, axis=axis: np.roll(mask, by, axis)  # type: ignore[misc]
        yield lambda mask, axis=axis: mask | slide(mask, axis, False)  # type: ignore[misc]
        for fill in False, True, None:
            yield lambda mask, axis=axis, fill=fill: slide(mask, axis, fill)  # type: ignore[misc]
    if by < 0:
        yield lambda mask: mask & (np.eye(*mask.shape) == 0)


def _sliced_input(own_rows: bool, own_columns: bool) -> Callable[..., np.ndarray]:
    """Each head takes its slice of x through a square block of w: its own, or the first."""

    def project(x: np.ndarray, w: np.ndarray, h: int) -> np.ndarray:
        blocks = [np.split(rows, h, axis=1) for rows in np.split(w, h)]
        slices = enumerate(np.split(x, h, axis=-1))
        return np.concatenate([s @ blocks[i * own_rows][i * own_columns] for i, s in slices], -1)

    return project


def reshape_into_heads(x: np.ndarray, h: int) -> np.ndarray:
    return x.reshape(*x.shape[:-2], h, x.shape[-2], -1)


def reshape_out_of_heads(z: np.ndarray) -> np.ndarray:
    return z.reshape(*z.shape[:-3], z.shape[-2], -1)


def interleave_heads(x: np.ndarray, h: int) -> np.ndarray:
    return np.moveaxis(x.reshape(*x.shape[:-1], -1, h), -1, -3)
