"""Attention computed rightly, or wrongly on purpose in the ways that learners get it wrong."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np

from headwise.layer import merge_heads, split_heads
from headwise.tutorial.grader.exercises import Exercise, Weights


class Assumptions(NamedTuple):
    """What the code is taken to do by itself."""

    causal: Literal["never", "always", "unless masked"] = "never"
    weights: Weights | None = None


class Result(NamedTuple):
    output: np.ndarray
    defined: np.ndarray  # (batch, n_q), or (1, 1): the queries that see a key


class Variant:
    """One way to make a mistake: some stages of `compute`, replaced."""

    def __init__(self, mistake: str, **stages: Callable[..., Any]) -> None:
        self.mistake, self.stages = mistake, stages
        self.of_mask = not stages.keys().isdisjoint({"causal", "visible", "weigh"})


def _softmax(s: np.ndarray, axis: int | None = -1, max_axis: int | None = None) -> np.ndarray:
    exps = np.exp(s - s.max(max_axis or axis, keepdims=True))
    return exps / exps.sum(axis, keepdims=True)


def _project(x: np.ndarray, w: np.ndarray, h: int) -> np.ndarray:
    return x @ w


_RIGHT: dict[str, Callable[..., Any]] = {
    "inputs": lambda q, k, v: (q, k, v),
    "matrices": lambda q, k, v: (q, k, v),
    "project": _project,
    "split": split_heads,
    "order": lambda q, k, v: (q, k, v),
    "transpose": lambda k: k.swapaxes(-1, -2),
    "scale": lambda k, v, x: k.shape[-1] ** -0.5,
    "causal": lambda lower: lower,
    "visible": lambda mask: mask,
    "weigh": lambda s, mask, softmax: softmax(np.where(mask, s, -np.inf)),
    "softmax": _softmax,
    "mix": lambda weights, v: weights @ v,
    "merge": merge_heads,
    "output": lambda z, w, columns: z @ w[:, columns],
}


@np.errstate(all="ignore")
def compute(
    exercise: Exercise,
    assumed: Assumptions,
    variants: tuple[Variant, ...] = (),
    columns: slice = slice(None),
    project: Callable[..., np.ndarray] = _project,
) -> Result | None:
    """The result with these mistakes, or None if the shapes do not allow them.

    For speed, `project` may remember its results, and `columns` may ask for only a part.
    """
    stage = _RIGHT | {"project": project}
    for variant in variants:
        stage |= variant.stages
    w, mask = assumed.weights or exercise.weights, exercise.mask
    try:
        heads = stage["inputs"](exercise.q, exercise.k, exercise.v)
        if w:
            parts = zip(heads, stage["matrices"](w.q, w.k, w.v), w.biases, strict=False)
            heads = [stage["project"](x, m, w.heads) + bias for x, m, bias in parts]
            heads = [stage["split"](x, w.heads) for x in heads]
        q, k, v = stage["order"](*heads)
        scores = q @ stage["transpose"](k) * stage["scale"](k, v, exercise.q)
        if mask is not None:
            mask = stage["visible"](np.broadcast_to(mask, scores.shape))
        if assumed.causal == "always" or (assumed.causal != "never" and mask is None):
            lower = stage["causal"](np.tri(*scores.shape[-2:], dtype=bool))
            mask = np.broadcast_to(lower, scores.shape) & (True if mask is None else mask)
        defined: Any
        if mask is None:
            weights, defined = stage["softmax"](scores), np.ones((1, 1), bool)
        else:
            weights = stage["weigh"](scores, mask, stage["softmax"])
            defined = np.all(mask.any(-1), 1)
        z = stage["mix"](weights, v)
        if not w:
            return Result(z[..., columns], defined)
        z = stage["merge"](z)
        z = z[..., columns] if w.o is None else stage["output"](z, w.o, columns)
        if isinstance(output_bias := w.biases[3], np.ndarray):
            z = z + output_bias[columns]
        return Result(z + exercise.q[..., columns] if w.residual else z, defined)
    except (ValueError, IndexError):
        return None


def reshape_into_heads(x: np.ndarray, h: int) -> np.ndarray:
    return x.reshape(*x.shape[:-2], h, x.shape[-2], -1)


def reshape_out_of_heads(z: np.ndarray) -> np.ndarray:
    return z.reshape(*z.shape[:-3], z.shape[-2], -1)


def split_interleaved(x: np.ndarray, h: int) -> np.ndarray:
    return np.moveaxis(x.reshape(*x.shape[:-1], -1, h), -1, -3)


def merge_interleaved(z: np.ndarray) -> np.ndarray:
    return np.moveaxis(z, -3, -1).reshape(*z.shape[:-3], z.shape[-2], -1)


def _score_mistakes() -> Iterator[Variant]:
    yield Variant("no_scale", scale=lambda k, v, x: 1)
    yield Variant("scale_by_d_model", scale=lambda k, v, x: (k.shape[-3] * k.shape[-1]) ** -0.5)
    yield Variant("scale_by_d_model", scale=lambda k, v, x: x.shape[-1] ** -0.5)
    for power in -1, 0.5, -2, -0.25:
        yield Variant("wrong_scale", scale=lambda k, v, x, power=power: k.shape[-1] ** power)
    yield Variant("wrong_scale", scale=lambda k, v, x: 2 / k.shape[-1])  # d_k ** 1 / 2
    yield Variant("wrong_scale", scale=lambda k, v, x: v.shape[-1] ** -0.5)
    yield Variant("wrong_scale", scale=lambda k, v, x: x.shape[-2] ** -0.5)
    for axis in -2, -3, -4:
        yield Variant("wrong_scale", scale=lambda k, v, x, axis=axis: k.shape[axis] ** -0.5)
    yield Variant(
        "values_not_weighted", mix=lambda w, v: w.sum(-1)[..., None] * v.sum(2)[:, :, None]
    )
    for over in -2, -3, -4, None:
        yield Variant("softmax_wrong_axis", softmax=partial(_softmax, axis=over))
    yield Variant("softmax_wrong_axis", softmax=lambda s: np.exp(s) / np.exp(s).sum(-1)[:, :, None])
    for over in -2, -3, None:  # only the sum runs along it
        yield Variant("softmax_wrong_axis", softmax=partial(_softmax, axis=over, max_axis=-1))
    yield Variant("no_softmax", softmax=lambda s: s)
    yield Variant("softmax_twice", softmax=lambda s: _softmax(_softmax(s)))
    yield Variant(
        "scale_after_softmax", scale=lambda k, v, x: 1, mix=lambda w, v: w @ v / v.shape[-1] ** 0.5
    )
    yield Variant("attention_transposed", mix=lambda w, v: w.swapaxes(-1, -2) @ v)
    yield Variant("keys_reshaped", transpose=lambda k: k.reshape(k.swapaxes(-1, -2).shape))
    yield Variant("keys_values_swapped", order=lambda q, k, v: (q, v, k))
    yield Variant("queries_keys_swapped", order=lambda q, k, v: (k, q, v))
    yield Variant("keys_values_swapped", inputs=lambda q, k, v: (q, v, k))
    for picks in (0, 0, 0), (0, 1, 1), (0, 2, 2), (0, 0, 2), (0, 1, 0):
        yield Variant("wrong_input", inputs=lambda *x, picks=picks: [x[i] for i in picks])


def _head_mistakes() -> Iterator[Variant]:
    yield Variant("split_without_transpose", split=reshape_into_heads)
    yield Variant("merge_without_transpose", merge=reshape_out_of_heads)
    yield Variant(  # neither transposes, so that a token's heads attend to one another
        "split_without_transpose",
        split=lambda x, h: x.reshape(*x.shape[:-1], h, -1),
        merge=lambda z: z.reshape(*z.shape[:-2], -1),
    )
    yield Variant("heads_interleaved", split=split_interleaved)
    yield Variant("heads_interleaved", merge=merge_interleaved)
    yield BOTH_INTERLEAVED
    yield Variant("heads_not_split", split=lambda x, h: x[:, None])
    yield Variant("heads_before_batch", merge=lambda z: merge_heads(_heads_first(z)))


def _heads_first(x: np.ndarray) -> np.ndarray:
    """Folded head by head, and unfolded batch entry by batch entry."""
    return x.swapaxes(0, 1).reshape(x.shape)


def _matrix_mistakes() -> Iterator[Variant]:
    yield Variant("no_output_projection", output=lambda z, w, columns: z[..., columns])
    transposed: dict[str, Callable[..., Any]] = {
        "project": lambda x, w, h: x @ w.T,
        "output": lambda z, w, columns: z @ w.T[:, columns],
    }
    yield Variant("weights_transposed", **transposed)
    yield Variant("weights_transposed", output=transposed["output"])
    yield Variant("input_sliced", project=lambda x, w, h: x)
    for own_rows, own_columns in product((True, False), repeat=2):
        yield Variant("input_sliced", project=partial(_project_slices, own_rows, own_columns))
    for picks in (0, 0, 0), (0, 1, 1), (0, 0, 2), (0, 1, 0):
        yield Variant("projection_reused", matrices=lambda *w, picks=picks: [w[i] for i in picks])


def _project_slices(own_rows: bool, own_columns: bool, x: Any, w: Any, h: int) -> np.ndarray:
    """Each head takes its slice of x through a square block of w: its own, or the first."""
    blocks = [np.split(rows, h, axis=1) for rows in np.split(w, h)]
    slices = enumerate(np.split(x, h, axis=-1))
    return np.concatenate([s @ blocks[i * own_rows][i * own_columns] for i, s in slices], -1)


def _weighing_mistakes() -> Iterator[Variant]:
    for fill in 0, -1e9, -np.inf:
        yield _filling_weights(fill)
    yield filling_scores(0)
    yield adding_to_scores(-1)  # a mask of 0 and 1 is added
    yield adding_to_scores(1)
    yield _masking_by("mask_not_minus_infinity", lambda scores, visible: scores * ~visible)
    yield _masking_by("mask_wrong_sign", lambda scores, visible: np.where(visible, scores, 1e9))
    yield _raising_visible(1e9, np.float32)


def _masking_by(mistake: str, change: Callable[[Any, Any], np.ndarray]) -> Variant:
    return Variant(mistake, weigh=lambda scores, visible, softmax: softmax(change(scores, visible)))


def filling_scores(value: float) -> Variant:
    return _masking_by("mask_not_minus_infinity", lambda s, visible: np.where(visible, s, value))


def adding_to_scores(value: float) -> Variant:
    return _masking_by("mask_not_minus_infinity", lambda s, visible: s + ~visible * value)


def _filling_weights(value: float) -> Variant:
    def weigh(scores: np.ndarray, visible: np.ndarray, softmax: Callable[..., Any]) -> np.ndarray:
        return np.where(visible, softmax(scores), value)

    return Variant("mask_after_softmax", weigh=weigh)


def _raising_visible(by: float, rounded_to: type) -> Variant:
    def change(scores: np.ndarray, visible: np.ndarray) -> np.ndarray:
        return (scores + visible * by).astype(rounded_to).astype(np.float64)

    return _masking_by("mask_wrong_sign", change)


def _given_mask_mistakes() -> Iterator[Variant]:
    yield Variant("mask_inverted", visible=np.logical_not)
    yield MASK_IGNORED
    yield Variant("mask_wrong_axis", visible=lambda mask: mask.swapaxes(-1, -2))
    yield Variant("heads_before_batch", visible=_heads_first)
    yield Variant(
        "heads_before_batch", visible=lambda m: m.reshape(m.swapaxes(0, 1).shape).swapaxes(0, 1)
    )
    for shifted in *_shifts(1), *_shifts(-1):
        yield Variant("mask_off_by_one", visible=shifted)


def _shifts(by: int) -> Iterator[Callable[..., np.ndarray]]:
    def slide(mask: np.ndarray, axis: int, fill: bool | None) -> np.ndarray:
        moved = np.roll(mask, by, axis)
        edge = 0 if by > 0 else -1
        moved.swapaxes(axis, 0)[edge] = mask.swapaxes(axis, 0)[edge] if fill is None else fill
        return moved

    yield lambda mask: np.tril(np.ones_like(mask), by)
    yield partial(np.tril, k=by)
    for axis in -1, -2:
        yield partial(np.roll, shift=by, axis=axis)
        yield lambda mask, axis=axis: mask | slide(mask, axis, False)
        for fill in False, True, None:
            yield partial(slide, axis=axis, fill=fill)
    if by < 0:
        yield lambda mask: mask & (np.eye(*mask.shape[-2:]) == 0)


# In a module this only renames columns of its own matrices.
BOTH_INTERLEAVED = Variant("heads_interleaved", split=split_interleaved, merge=merge_interleaved)
MASK_IGNORED = Variant("mask_ignored", visible=np.ones_like)
RAISING_VISIBLE = [
    _raising_visible(10.0**power, dtype)
    for power in (*range(4, 13), 15, 30)
    for dtype in (np.float32, np.float64)
]
SCORES, HEADS, MATRICES = [*_score_mistakes()], [*_head_mistakes()], [*_matrix_mistakes()]
WEIGHING, GIVEN_MASK = [*_weighing_mistakes()], [*_given_mask_mistakes()]
HEADS_TOKENS_SWAPPED = Variant(
    "heads_tokens_swapped",
    order=lambda *heads: [x.swapaxes(1, 2) for x in heads],
    mix=lambda w, v: (w @ v).swapaxes(1, 2),
)
SPLIT_INPUTS = [  # of code whose inputs have an axis of heads
    HEADS_TOKENS_SWAPPED,
    Variant(
        "merge_without_transpose",
        mix=lambda w, v: split_heads(reshape_out_of_heads(w @ v), v.shape[1]),
    ),
]
OWN_MASK_IGNORED = Variant("mask_ignored", causal=np.ones_like)
OWN_MASK = [
    Variant("mask_inverted", causal=np.logical_not),
    Variant("mask_inverted", causal=np.transpose),
    Variant("mask_off_by_one", causal=lambda lower: np.tril(np.ones_like(lower), 1)),
    Variant("mask_off_by_one", causal=partial(np.tril, k=-1)),
]
