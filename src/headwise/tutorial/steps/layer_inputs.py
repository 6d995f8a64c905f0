"""What a trace is computed from: the tokens, the layer's weights and its options."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from headwise.core.arrays import Array, to_numpy
from headwise.core.errors import DENSE_LIMIT, check_dense
from headwise.core.rope import Rope
from headwise.layer import Projections


class Tokens(NamedTuple):
    """A sequence's vectors, with its words and ids where they are known."""

    vectors: np.ndarray  # (..., n, width), float64
    words: Sequence[str] | None = None
    ids: Sequence[int] | None = None
    padding: int = 0  # how many of the last are padding

    @property
    def n(self) -> int:
        return self.vectors.shape[-2]

    @property
    def labels(self) -> list[str]:
        if self.words is not None:
            return [word.strip() or repr(word) for word in self.words]
        real = range(self.n) if self.ids is None else self.ids
        return [*map(str, real[: self.n - self.padding]), *["<pad>"] * self.padding]

    def broadcast(self, lead: Sequence[int]) -> "Tokens":
        shape = *lead, *self.vectors.shape[-2:]
        return self._replace(vectors=np.broadcast_to(self.vectors, shape))


class Adjustment(NamedTuple):
    """QK-norm or RoPE: what a model applies to the split queries and keys before the scores."""

    name: str  # "normed" or "rotated"
    q: Callable[[np.ndarray], np.ndarray]
    k: Callable[[np.ndarray], np.ndarray]


class Embeddings(NamedTuple):
    """What a model adds up to make the input of its first layer."""

    parts: dict[str, np.ndarray]  # each (n, d_model), by a name such as "position_embedding"
    normed: bool  # whether the sum then goes through a norm


class Origin(NamedTuple):
    """The pretrained layer that a setting was read from."""

    model: str
    layer: int
    module: str
    table: tuple[int, ...]  # the shape of the embedding table
    output: np.ndarray  # what the model's own layer gave


@dataclass(frozen=True)
class Setting:
    x: Tokens
    p: Projections  # float64 NumPy arrays
    context: Tokens | None = None
    options: dict[str, Any] = field(default_factory=dict)  # those of `attention`
    adjustments: tuple[Adjustment, ...] = ()
    origin: Origin | None = None
    notes: tuple[str, ...] = ()  # what a reader should know first
    embeddings: Embeddings | None = None  # if they alone make x

    @property
    def source(self) -> Tokens:
        """What the keys and values are made from."""
        return self.x if self.context is None else self.context

    @property
    def rope(self) -> Rope | None:
        return next((change.q for change in self.adjustments if isinstance(change.q, Rope)), None)

    @property
    def lead(self) -> tuple[int, ...]:
        return self.x.vectors.shape[:-2]


def refuse_too_large(
    lead: Sequence[int], heads: int, n_q: int, n_k: int, width: int, limit: int = DENSE_LIMIT
) -> None:
    """Called before anything is allocated. `width` is that of the widest step."""
    fix = "Use fewer tokens or smaller sizes; for long inputs, use `headwise survey` or summarize."
    copies = 12  # the steps of each kind, and the reference's temporaries
    check_dense("a trace that keeps scores", (*lead, heads, n_q, n_k), 8 * copies, limit, fix)
    rows = math.prod(lead) * max(n_q, n_k)
    check_dense("a trace that keeps activations", (rows, width), 8 * copies, limit, fix)


def to_float64(x: Array) -> np.ndarray:
    """A copy, so that a trace does not change when its inputs are trained further."""
    return np.array(to_numpy(x), np.float64)
