"""One attention call, kept as its queries and keys so that its weights can be computed later."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headwise import autograd, backends
from headwise.core import spans
from headwise.core.arrays import Array, as_int, is_tensor, library, like, to_numpy
from headwise.core.errors import DENSE_LIMIT, ShapeError
from headwise.core.mask import as_mask
from headwise.core.options import Options
from headwise.core.problem import Problem
from headwise.heads.models.positions import HIDING_BIAS
from headwise.heads.recording.copies import Copies


@dataclass(frozen=True, eq=False)
class Capture:
    """The scores of one call, which are (batch, heads, n_q, n_k)."""

    problem: Problem

    @classmethod
    def of(cls, q: Array, k: Array, options: dict[str, Any], queries: Any = None) -> "Capture":
        """`queries`, a boolean (batch, n_q), leaves the other rows empty."""
        given = Options.among(options)._replace(dropout=0.0)
        q, k, _, _ = autograd.prepare(q, k, k, Options())
        if q.ndim != 4:
            raise ShapeError(f"q must be (batch, heads, tokens, head size), got {tuple(q.shape)}")
        if queries is not None and not queries.all():
            rows = as_mask(like(queries[:, None, :, None], q))
            given = given._replace(mask=rows if given.mask is None else rows & given.mask)
        return cls(backends.prepare("auto", q, k, k, given)[1])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.problem.sizes.scores

    def copy(self, copies: Copies) -> "Capture":
        """One that outlives its pass: a cache is written in place, and parameters train on."""
        q, k = self.problem.q.detach().clone(), self.problem.k.detach().clone()
        options = Options._make(map(copies, self.problem.options))
        terms = tuple(
            term._replace(
                arrays=tuple(map(copies, term.arrays)), functions=tuple(map(copies, term.functions))
            )
            for term in self.problem.terms
        )
        return Capture(self.problem._replace(q=q, k=k, v=k, terms=terms, options=options))

    def check_head(self, head: int) -> None:
        if not 0 <= as_int("head", head) < (heads := self.shape[1]):
            raise ValueError(f"there is no head {head}; this layer has 0 to {heads - 1}")

    def head(self, head: int) -> "Capture":
        self.check_head(head)
        return Capture(self.problem.head(head))

    def entry(self, entry: int) -> "Capture":
        if not 0 <= as_int("entry", entry) < (batch := self.shape[0]):
            raise ValueError(f"there is no batch entry {entry}; this batch has 0 to {batch - 1}")
        return Capture(self.problem.entry(entry))

    def weights(self, rows: Any = None, max_bytes: int = DENSE_LIMIT) -> Array:
        return backends.weights(self.problem, rows, max_bytes)

    def positions(self) -> np.ndarray:
        """Each query's position among the keys: (batch, n_q)."""
        batch, _, n_q, _ = self.shape
        offset = to_numpy(self.problem.options.offset).reshape(-1, 1)
        return np.broadcast_to(np.arange(n_q) + offset, (batch, n_q))

    def sees(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Whether each query can see the key paired with it.

        Both broadcast to (batch, m), and the answer is (batch, heads, m).
        """
        batch, heads, n_q, n_k = self.shape
        entries, queries, keys = np.stack(
            np.broadcast_arrays(np.arange(batch)[:, None], queries, keys)
        )

        def at_pairs(x: Array) -> np.ndarray:
            own_heads = x.shape[-3] if x.ndim > 2 else 1
            whole = library(x).broadcast_to(x, (batch, own_heads, n_q, n_k))
            picked = whole[like(entries, x), :, like(queries, x), like(keys, x)]
            return to_numpy(picked).swapaxes(1, 2)

        terms = [term.map(at_pairs) for term in self.problem.terms]
        seen = spans.visible(terms, keys[:, None])
        if (bias := self.problem.options.bias) is not None:
            seen = seen & ~(at_pairs(bias) < HIDING_BIAS)
        return np.broadcast_to(seen, (batch, heads, keys.shape[1]))

    def visible(self, queries: slice) -> np.ndarray:
        """Whether these queries can see each key, in any head: (batch, queries, n_k)."""
        n_k = self.shape[-1]
        block = self.problem.block(queries, slice(0, n_k))
        seen = spans.visible([term.map(to_numpy) for term in block.terms], np.arange(n_k))
        if (bias := block.options.bias) is not None:
            seen = seen & ~(to_numpy(bias) < HIDING_BIAS)
        return np.asarray(np.broadcast_to(seen, block.sizes.scores).any(1))


def four_axes(x: Array) -> Array:
    """(..., heads, n, d) as (batch, heads, n, d)."""
    return x.flatten(0, -4) if x.ndim > 3 else x[(None,) * (4 - x.ndim)]


def batched_call(
    q: Array, k: Array, v: Array, options: dict[str, Any], lead: tuple[int, ...]
) -> tuple[Array, Array, Array, dict[str, Any]]:
    """The same call, with its leading axes as one batch axis."""

    def fold(x: Any) -> Any:
        return four_axes(x.expand(*lead, *x.shape[-3:])) if is_tensor(x) and x.ndim > 3 else x

    if len(lead) > 1:
        options = {name: fold(x) for name, x in options.items()}
    return four_axes(fold(q)), four_axes(fold(k)), four_axes(fold(v)), options
