"""The inputs that a learner's attention is tried on, before any convention is applied."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

TOLERANCE = 1e-4  # of the largest right value, which leaves room for float32
LARGE_GAIN = 32.0  # gives scores in the thousands, whose exp overflows in float64 too
LONG = 130  # tokens

# "shared" is random, and the same for every batch entry.
MaskKind = Literal["none", "all", "shared", "random", "causal", "padding"]


class ExerciseSizes(NamedTuple):
    """Axes differ in size, so that a confused one cannot go unnoticed."""

    batch: int = 2
    heads: int = 3
    n_q: int = 5
    n_k: int = 5
    d_k: int = 8
    d_v: int = 8  # before the projections, it sets the width of a context


@dataclass(frozen=True, eq=False)
class Weights:
    """A layer's matrices, as (in, out)."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    o: np.ndarray | None
    heads: int
    biases: tuple[np.ndarray | float, ...] = (0.0,) * 4
    mistakes: tuple[str, ...] = ()  # in how a module uses its matrices
    notes: tuple[str, ...] = ()
    residual: bool = False  # whether the input is added to the result


@dataclass(frozen=True, eq=False)
class Exercise:
    q: np.ndarray  # (batch, heads, n, d); or, before the projections, (batch, n, d_model)
    k: np.ndarray
    v: np.ndarray
    weights: Weights | None  # a module has its own
    mask: np.ndarray | None  # (batch, 1, n_q, n_k), True for a visible key
    mask_kind: MaskKind
    sizes: ExerciseSizes
    gain: float  # what q and k were multiplied by

    @property
    def large(self) -> bool:
        return self.gain > 1

    @property
    def hides_nothing(self) -> bool:
        return self.mask_kind in ("none", "all")

    @cached_property
    def real_queries(self) -> np.ndarray:
        """(batch, n_q), or (1, 1): False for a padded query, which may give anything."""
        square = self.sizes.n_q == self.sizes.n_k
        if self.mask is not None and self.mask_kind == "padding" and square:
            return self.mask[:, 0, 0]
        return np.ones((1, 1), bool)


class Task(NamedTuple):
    """What a function is given."""

    inputs: int = 3  # 1 for x alone, 2 for x and a context, 3 for q, k and v
    merged: bool = False  # whether they are (batch, n, d_model)
    matrices: str = ""  # those that it takes, of "qkvo"

    def make(
        self,
        sizes: ExerciseSizes,
        mask_kind: MaskKind = "none",
        gain: float = 1.0,
        integers: bool = False,
        seed: int = 0,
    ) -> Exercise:
        rng = np.random.default_rng(seed)
        batch, heads, n_q, n_k, d_k, d_v = sizes
        width = heads * d_k

        def draw(*shape: int, spread: float = 1.0) -> np.ndarray:
            if integers:
                return rng.integers(0, 3, shape).astype(np.float64)
            return rng.normal(0, spread, shape).astype(np.float32).astype(np.float64)

        def tokens(n: int, d: int) -> np.ndarray:
            return draw(batch, n, heads * d) if self.merged else draw(batch, heads, n, d)

        q = tokens(n_q, d_k) * gain
        k = tokens(n_k, d_v if self.merged else d_k) * gain if self.inputs > 1 else q
        v = tokens(n_k, d_v) if self.inputs > 2 else k
        weights = None
        if self.matrices:
            w_q, w_k, w_v, w_o = (draw(width, width, spread=width**-0.5) for _ in range(4))
            weights = Weights(w_q, w_k, w_v, w_o if "o" in self.matrices else None, heads)
        return Exercise(q, k, v, weights, _mask(mask_kind, sizes, rng), mask_kind, sizes, gain)

    def smaller(self, failed: Exercise) -> Iterator[Exercise]:
        """Exercises like a failed one, in small integers, from the smallest up."""
        every = map(ExerciseSizes._make, product(*(range(1, min(n, 3) + 1) for n in failed.sizes)))
        square = failed.k is failed.q or failed.mask_kind == "causal"
        alike = [s for s in every if s.n_q == s.n_k or not square]
        alike = [s for s in alike if s.d_k == s.d_v or not self.merged]
        alike.sort(key=lambda s: s.batch * s.heads * (s.n_q * s.d_k + s.n_k * (s.d_k + s.d_v)))
        for sizes, seed in product(alike, range(3)):
            yield self.make(sizes, failed.mask_kind, failed.gain, integers=True, seed=seed)


def _mask(kind: MaskKind, sizes: ExerciseSizes, rng: np.random.Generator) -> np.ndarray | None:
    """Random and padding masks keep a key and lose one in each row, even if they are inverted.

    No convention for an empty row is then asked of the learner.
    """
    batch, _, n_q, n_k, *_ = sizes
    if kind == "none":
        return None
    mask: np.ndarray
    if kind == "all":
        mask = np.ones(n_k, bool)
    elif kind == "causal":
        mask = np.tri(n_q, n_k, dtype=bool)
    elif kind == "padding":
        mask = np.arange(n_k) < np.maximum(n_k - 1 - np.arange(batch), 1).reshape(-1, 1, 1, 1)
    else:
        diagonal = (np.arange(n_k) - np.arange(n_q)[:, None]) % max(min(n_q, n_k), min(n_k, 2))
        coins = rng.random((1 if kind == "shared" else batch, 1, n_q, n_k)) < 0.5
        mask = (diagonal == 0) | ((diagonal != 1) & coins)
    return np.broadcast_to(mask, (batch, 1, n_q, n_k))


def agree(got: np.ndarray | None, wanted: np.ndarray, tolerance: float = TOLERANCE) -> bool:
    """Equal to rounding, and not finite in the same places."""
    if got is None or got.shape != wanted.shape:
        return False
    finite = np.isfinite(wanted)
    if (np.isfinite(got) != finite).any():
        return False
    got, wanted = got[finite], wanted[finite]
    return bool((abs(got - wanted) <= tolerance * abs(wanted).max(initial=1e-3)).all())
