"""One call of attention, kept as queries and keys so that any of its weights can be had later."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headwise import autograd, backends, masks
from headwise.core import problem, spans, summary
from headwise.core.arrays import Array, library, like, to_numpy, whole_number
from headwise.core.errors import DENSE_LIMIT, ShapeError, check_dense
from headwise.core.problem import Options, Problem
from headwise.core.summary import Summary

# Models mark padding with -1e4, -1e9 or finfo.min as often as with -inf.
_PADDING_BIAS = -9_000


@dataclass(frozen=True, eq=False)
class Call:
    """The scores of one call, which are (batch, heads, n_q, n_k)."""

    problem: Problem

    @classmethod
    def of(cls, q: Array, k: Array, options: dict[str, Any], queries: Any = None) -> "Call":
        """`queries`, a boolean (batch, n_q), leaves the other rows empty."""
        given = Options(**{name: options[name] for name in Options._fields[:7] if name in options})
        q, k, _, _ = autograd.prepare(q, k, k, Options())
        if q.ndim != 4:
            raise ShapeError(f"q has shape {tuple(q.shape)}, not (batch, heads, tokens, head size)")
        if queries is not None and not queries.all():
            rows = masks._as_mask(like(queries[:, None, :, None], q))
            given = given._replace(mask=rows if given.mask is None else rows & given.mask)
        return cls(problem.build(q, k, k, given, backends.choose("auto", q)[1]))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.problem.sizes.scores

    def copy(self) -> "Call":
        """A call that outlives its pass: a cache is written in place, and parameters train on."""
        p = self.problem
        q, k, alibi, sinks = (_copy(x) for x in (p.q, p.k, p.alibi, p.sinks))
        return Call(p._replace(q=q, k=k, v=k, alibi=alibi, sinks=sinks, offset=_copy(p.offset)))

    def head(self, head: int) -> "Call":
        sizes = self.problem.sizes
        if not 0 <= whole_number("head", head) < sizes.heads:
            raise ValueError(f"there is no head {head}; this layer has 0 to {sizes.heads - 1}")
        return self._narrow(-3, head, head // sizes.group, heads=1, kv_heads=1)

    def entry(self, entry: int) -> "Call":
        batch = self.shape[0]
        if not 0 <= whole_number("entry", entry) < batch:
            raise ValueError(f"there is no batch entry {entry}; this batch has 0 to {batch - 1}")
        return self._narrow(-4, entry, entry, lead=(1,))

    def weights(self, rows: Any = None, max_bytes: int = DENSE_LIMIT) -> Array:
        kernels, space = backends.choose("auto", self.problem.q)
        batch, heads, n_q, n_k = self.shape
        chosen = summary.choose_rows(rows, n_q, space)
        shape, itemsize = (batch, heads, len(chosen), n_k), max(self.problem.q.itemsize, 4)
        mend = "Choose queries with rows=, or raise max_bytes."
        check_dense("the weights", shape, itemsize, max_bytes, mend)
        return kernels.weights(self.problem, chosen)

    def summarize(
        self, rows: Any = None, top_k: int = 0, grid: Any = None, targets: Any = None
    ) -> Summary:
        kernels, space = backends.choose("auto", self.problem.q)
        wanted = summary.request(self.problem.sizes, space, rows, top_k, grid, targets, DENSE_LIMIT)
        return kernels.summarize(self.problem, wanted)

    def positions(self) -> np.ndarray:
        """Where each query stands among the keys: (batch, n_q)."""
        batch, _, n_q, _ = self.shape
        offset = to_numpy(self.problem.offset).reshape(-1, 1)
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

        terms = [_changed(term, at_pairs) for term in self.problem.terms]
        seen = spans.visible(terms, keys[:, None]) if terms else np.True_
        if self.problem.bias is not None:
            seen = seen & ~(at_pairs(self.problem.bias) < _PADDING_BIAS)
        return np.broadcast_to(seen, (batch, heads, keys.shape[1]))

    def _narrow(self, axis: int, index: int, key_index: int, **sizes: Any) -> "Call":
        def one(x: Any, at: int = index) -> Any:
            if np.ndim(x) < -axis or x.shape[axis] == 1:
                return x
            return x[(..., slice(at, at + 1), *[slice(None)] * (-axis - 1))]

        p = self.problem
        k = one(p.k, key_index)
        return Call(
            p._replace(
                sizes=p.sizes._replace(**sizes),
                k=k,
                v=k,
                terms=tuple(_changed(term, one) for term in p.terms),
                **{
                    name: one(getattr(p, name))
                    for name in ("q", "offset", "bias", "alibi", "sinks")
                },
            )
        )


def _changed(term: spans.Term, change: Any) -> spans.Term:
    return spans.Term(
        change(term.start),
        change(term.stop),
        tuple(map(change, term.arrays)),
        tuple((change(queries), change(keys)) for queries, keys in term.ids),
    )


def _copy(x: Any) -> Any:
    if x is None or isinstance(x, int):
        return x
    return x.copy() if isinstance(x, np.ndarray) else x.detach().clone()
