"""The inputs that a learner's attention is tried on, and the right answers."""

from collections.abc import Iterator
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np

from headwise import functional, masks
from headwise.layer import Projections, multi_head_attention

TOLERANCE = 1e-4  # of the largest right value, which leaves room for float32
LARGE = 128  # inputs times this give scores whose exp overflows in float64 too

MaskKind = Literal["none", "all", "random", "causal"]


class ExerciseSizes(NamedTuple):
    """No two are equal by default, so that a confused axis cannot go unnoticed."""

    batch: int = 2
    heads: int = 3
    n_q: int = 5
    n_k: int = 7
    d_k: int = 4
    d_v: int = 6


# Some mistakes raise an error unless two sizes agree. These let them run, and so be recognised.
SIZES = ExerciseSizes(), ExerciseSizes(d_v=4), ExerciseSizes(n_k=5, d_v=4)


class Exercise(NamedTuple):
    inputs: dict[str, Any]  # such as q, k, v; or x, w_q, w_k, w_v, w_o, n_heads
    expected: np.ndarray
    mask: np.ndarray | None = None  # (n_q, n_k)
    mask_kind: MaskKind = "none"
    large: bool = False


def agree(got: np.ndarray, wanted: np.ndarray) -> bool:
    """Equal to rounding, and not finite in the same places."""
    if got.shape != wanted.shape or (np.isfinite(got) != (finite := np.isfinite(wanted))).any():
        return False
    got, wanted = got[finite], wanted[finite]
    return bool((abs(got - wanted) <= TOLERANCE * abs(wanted).max(initial=1e-3)).all())


def make(
    kind: str,
    rank: int,
    sizes: ExerciseSizes,
    mask_kind: MaskKind = "none",
    large: bool = False,
    integers: bool = False,
    seed: int = 0,
) -> Exercise:
    """`rank` is the number of axes of q, or of x."""
    rng = np.random.default_rng(seed)
    batch, heads, n_q, n_k, d_k, d_v = sizes

    def draw(*shape: int, spread: float = 1.0) -> np.ndarray:
        if integers:
            return rng.integers(0, 3, shape).astype(np.float64)
        return rng.normal(0, spread, shape).astype(np.float32).astype(np.float64)

    gain = LARGE if large else 1
    inputs: dict[str, Any]
    if kind == "attention":
        lead = (batch, heads)[: rank - 2]
        q, k, v = draw(*lead, n_q, d_k), draw(*lead, n_k, d_k), draw(*lead, n_k, d_v)
        inputs = {"q": q * gain, "k": k * gain, "v": v}
    else:
        n_k, d_model = n_q, heads * d_k
        inputs = {"x": draw(*(batch,)[: rank - 2], n_q, d_model) * gain}
        inputs |= {f"w_{part}": draw(d_model, d_model, spread=d_model**-0.5) for part in "qkvo"}
        inputs["n_heads"] = heads

    mask = np.ones((n_q, n_k), bool) if mask_kind == "all" else None
    if mask_kind == "causal":
        mask = masks.causal().to_array(n_q, n_k)
    elif mask_kind == "random":
        # Every row and column keeps a key and loses one, so that no convention for an empty row
        # is asked of the learner, even if their mask is inverted.
        diagonal = (np.arange(n_k) - np.arange(n_q)[:, None]) % max(min(n_q, n_k), min(n_k, 2))
        mask = (diagonal == 0) | ((diagonal != 1) & (rng.random((n_q, n_k)) < 0.5))

    if kind == "attention":
        expected = functional.attention(*inputs.values(), mask=mask, backend="reference")
    else:
        x, *weights = inputs.values()
        expected = multi_head_attention(x, Projections(*weights), mask=mask, backend="reference")
    return Exercise(inputs, expected, mask, mask_kind, large)


def suite(kind: str, rank: int, mask_kinds: tuple[MaskKind, ...]) -> list[Exercise]:
    """The ordinary exercises for each kind of mask, and last, one with large scores."""
    square = SIZES[-1]
    ordinary = [
        make(kind, rank, sizes, mask_kind)
        for mask_kind in mask_kinds
        for sizes in (SIZES if kind == "attention" and mask_kind != "causal" else [square])
    ]
    sizes = square if mask_kinds[0] == "causal" else SIZES[0]
    return [*ordinary, make(kind, rank, sizes, mask_kinds[0], large=True)]


def smaller(kind: str, rank: int, failed: Exercise) -> Iterator[Exercise]:
    """Exercises like a failed one, in small integers, from the smallest up."""
    batches = (1, 2) if rank > 2 else (1,)
    heads = (1, 2, 3) if rank == 4 or kind == "layer" else (1,)
    every = [ExerciseSizes(*sizes) for sizes in product(batches, heads, *[(1, 2, 3)] * 4)]
    if kind == "layer":
        every = [s for s in every if s.n_q == s.n_k and s.d_k == s.d_v]
    elif failed.mask_kind == "causal":
        every = [s for s in every if s.n_q == s.n_k]
    every.sort(key=lambda s: s.batch * s.heads * (s.n_q * s.d_k + s.n_k * (s.d_k + s.d_v)))
    for sizes, seed in product(every, range(3)):
        yield make(kind, rank, sizes, failed.mask_kind, failed.large, True, seed)
