"""The ways in which right code may differ: what a mask means, and how axes are ordered."""

from collections.abc import Iterator
from itertools import product
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from headwise.tutorial.grader.exercises import ExerciseSizes, MaskKind

MaskChoice = Literal["visible", "hidden", "additive", "padding", "lengths"]
LayoutChoice = Literal["bhnd", "bnhd"]
WeightsChoice = Literal["in_out", "out_in"]
CHOICES = {
    "mask": get_args(MaskChoice),
    "layout": get_args(LayoutChoice),
    "weights": get_args(WeightsChoice),
}
Fixed = dict[str, str | None]  # a choice, or None, for each key of CHOICES

_AXES = {"b": "batch", "h": "heads", "q": "n_q", "k": "n_k", "m": "d_model"}
_MEANINGS = {
    "visible": "True means visible",
    "hidden": "True means hidden",
    "additive": "the mask is added, with -inf for hidden",
    "lengths": "the mask is each batch entry's length",
}
_MATRICES = {"in_out": "the matrices are (in, out)", "out_in": "the matrices are (out, in)"}


def spelled(axes: str) -> str:
    """
    >>> spelled("b1qk")
    '(batch, 1, n_q, n_k)'
    """
    return f"({', '.join(_AXES.get(axis, axis) for axis in axes)})"


def how_to_fix(name: str, choice: str) -> str:
    return f'pass {name}="{choice}" (--{name} {choice})'


class MaskForm(NamedTuple):
    meaning: str  # a key of _MEANINGS, or "flag" for a bool that asks for a causal mask
    axes: str = ""
    dtype: type = bool

    @property
    def choice(self) -> str | None:
        if self.axes in ("bk", "kb", "k") and self.meaning != "additive":
            return "padding"
        return None if self.meaning == "flag" else self.meaning

    @property
    def kinds(self) -> tuple[MaskKind, ...]:
        """The masks that this form can express."""
        if "q" in self.axes:
            return "random" if "b" in self.axes else "shared", "causal"
        return ("causal",) if self.meaning == "flag" else ("padding",)

    def encode(self, visible: np.ndarray) -> Any:
        """A (batch, 1, n_q, n_k) mask, as the learner's code expects it."""
        if self.meaning == "flag":
            return not visible.all()
        if self.meaning == "lengths":
            return visible[:, 0, 0].sum(-1)
        kept = visible[tuple(slice(None) if axis in self.axes else 0 for axis in "bhqk")]
        axes = self.axes.replace("1", "")
        kept = kept.transpose([sorted(axes, key="bqk".index).index(axis) for axis in axes])
        kept = np.expand_dims(kept, [i for i, axis in enumerate(self.axes) if axis == "1"])
        if self.meaning == "additive":
            return np.where(kept, 0.0, -np.inf)
        return (kept == (self.meaning == "visible")).astype(self.dtype)


FLAG = MaskForm("flag")


def mask_forms(layout: str, fixed: str | None) -> Iterator[MaskForm]:
    """The usual ones first. "padding" fixes only the shape, and the others only the meaning."""
    batched = "b" in layout
    shapes = ["qk", "bqk", "b1qk", "bk", "b1k", "b11k"] if batched else ["qk", "k"]
    if layout.endswith("dn"):  # with a column for each token, scores may have one for each query
        shapes.append("kq")
    if layout == "nbd":
        shapes += ["qkb", "kb"]
    for axes in shapes:
        # torch refuses `1 - mask` for booleans, and `~mask` for floats.
        ways = [*product((bool, float), ("visible", "hidden")), (float, "additive")]
        for dtype, meaning in ways:
            if fixed in (None, meaning) or (fixed == "padding" and "q" not in axes):
                yield MaskForm(meaning, axes, dtype)
    if batched and fixed in (None, "lengths"):
        yield MaskForm("lengths", "b")
    if fixed is None:
        yield FLAG


class Convention(NamedTuple):
    layout: str  # the axes of q, or of x, such as "bhnd"
    mask: MaskForm | None = None
    weights: str | None = None

    def sizes(self, sizes: ExerciseSizes, merged: bool) -> ExerciseSizes:
        """With 1 for an axis that the layout lacks."""
        heads = sizes.heads if merged or "h" in self.layout else 1
        return sizes._replace(batch=sizes.batch if "b" in self.layout else 1, heads=heads)

    def arrange(self, x: np.ndarray) -> np.ndarray:
        """From (batch, heads, n, d) or (batch, n, d)."""
        return np.einsum(f"{'bhnd' if x.ndim == 4 else 'bnd'}->{self.layout}", x)

    def restore(self, x: np.ndarray) -> np.ndarray:
        """Back to (batch, n, d). An array with other axes than the layout's stays as it is."""
        if x.ndim != len(self.layout):
            return x
        if "b" not in self.layout:
            return np.einsum(f"{self.layout}->nd", x)[None]
        return np.einsum(f"{self.layout}->bnd", x)

    def axes(self, merged: bool) -> str:
        return spelled(self.layout.replace("d", "m") if merged else self.layout)

    def choices(self) -> Fixed:
        layout = self.layout if self.layout in CHOICES["layout"] else None
        return {"mask": self.mask and self.mask.choice, "layout": layout, "weights": self.weights}

    def conditions(self, first: str, merged: bool) -> Iterator[str]:
        """What the verdict depends on. `first` names the first input."""
        if self.mask and self.mask != FLAG:
            yield _MEANINGS[self.mask.meaning]
            if "q" not in self.mask.axes and "k" in self.mask.axes:
                yield f"the mask is {spelled(self.mask.axes)}"
        if self.layout not in ("bhnd", "bnd", "nd") or (self.layout == "bnd" and not merged):
            yield f"{first} is {self.axes(merged)}"
        if self.weights:
            yield _MATRICES[self.weights]

    def alternatives(self, fixed: Fixed) -> Iterator[str]:
        """What to pass if the learner meant something else."""
        meaning = self.mask and self.mask.meaning
        if meaning in ("visible", "hidden", "additive") and fixed["mask"] in (None, "padding"):
            other = "hidden" if meaning == "visible" else "visible"
            yield f"If True was to mean {other}, {how_to_fix('mask', other)}."
        if self.layout == "bnhd" and not fixed["layout"]:
            yield f"If {spelled('bhnd')} was meant, {how_to_fix('layout', 'bhnd')}."
        if self.weights and not fixed["weights"]:
            other = "out_in" if self.weights == "in_out" else "in_out"
            yield f"If ({other.replace('_', ', ')}) was meant, {how_to_fix('weights', other)}."
