"""One validated call, as plain data. Kernels check no bounds, so everything is checked first."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from headwise.core import spans
from headwise.core.arrays import HOST, Array, Space, as_floats, dtype_name, is_tensor
from headwise.core.expression import binding
from headwise.core.mask import as_mask
from headwise.core.options import Options, validate
from headwise.core.pages import Sequences
from headwise.core.sizes import Sizes, measure
from headwise.core.spans import Frame, Term

_measure_cached = lru_cache(maxsize=256)(measure)


class Problem(NamedTuple):
    """The arrays of `terms` and `options` broadcast against the scores, (..., heads, n_q, n_k)."""

    sizes: Sizes
    q: Array  # (..., heads, n_q, d_k); leading axes may be missing or of size 1
    k: Array  # (..., kv_heads, n_k, d_k)
    v: Array  # (..., kv_heads, n_k, d_v)
    terms: tuple[Term, ...]  # the lowered mask; with none, every key is visible
    options: Options  # validated. `offset` is an int, or int64 of shape (batch, 1, 1, 1)
    origin: tuple[int, int] = (0, 0)  # a slice's first query and key, for dropout's pattern
    is_block: bool = False  # whether its rows' softmax also covers other keys
    # In a varlen call, q is (heads, all queries, d_k), and n_k is that of the longest sequence.
    # k and v are (pages, kv_heads, page size, head size). Or they lack the first axis, and each
    # sequence has one page, numbered by its first key.
    sequences: Sequences | None = None

    def with_options(self, **changes: Any) -> "Problem":
        return self._replace(options=self.options._replace(**changes))

    def of_sequences(self, q: Array, sequences: Sequences) -> "Problem":
        """The varlen call of these queries. A sequence's keys are counted from its own first."""
        cu_q, pages, window = sequences
        n_k = int(pages.stops[np.diff(cu_q) > 0].max(initial=0))
        sizes = self.sizes._replace(n_q=q.shape[-2], n_k=n_k)
        frame, terms = Frame(sizes.scores, 0, HOST), []
        if cu_q[-1]:
            span = spans.in_sequences(cu_q, pages.starts, pages.stops, window, frame)
            terms.append(spans.intersect([span], frame))
        options = self.options._replace(offset=(pages.stops - cu_q[1:]).reshape(-1, 1, 1, 1))
        return Problem(sizes, q, self.k, self.v, tuple(terms), options, sequences=sequences)

    def entry(self, index: int) -> "Problem":
        """One batch entry."""
        cut = partial(_narrow, -4, slice(index, index + 1))
        sizes = self.sizes._replace(lead=(*self.sizes.lead[:-1], 1))
        return self._map(cut)._replace(sizes=sizes, q=cut(self.q), k=cut(self.k), v=cut(self.v))

    def head(self, index: int) -> "Problem":
        """One query head, with its KV head."""
        cut, kv_head = partial(_narrow, -3, slice(index, index + 1)), index // self.sizes.group
        k, v = (x[..., kv_head : kv_head + 1, :, :] for x in (self.k, self.v))
        sizes = self.sizes._replace(heads=1, kv_heads=1)
        return self._map(cut)._replace(sizes=sizes, q=cut(self.q), k=k, v=v)

    def block(self, queries: slice, keys: slice) -> "Problem":
        """These queries against these keys, with the same mask, positions and dropout pattern."""
        part = self._map(lambda x: _narrow(-1, keys, _narrow(-2, queries, x)))
        q, k, v = self.q[..., queries, :], self.k[..., keys, :], self.v[..., keys, :]
        n_k = k.shape[-2]
        terms = tuple(
            term._replace(
                start=(term.start - keys.start).clip(0, n_k),
                stop=(term.stop - keys.start).clip(0, n_k),
            )
            for term in part.terms
        )
        options = part.options._replace(offset=part.options.offset + queries.start - keys.start)
        origin = self.origin[0] + queries.start, self.origin[1] + keys.start
        return Problem(
            self.sizes._replace(n_q=q.shape[-2], n_k=n_k), q, k, v, terms, options, origin, True
        )

    def _map(self, change: Callable[[Array], Array]) -> "Problem":
        options = Options._make(change(x) if hasattr(x, "shape") else x for x in self.options)
        if options.score_mod is not None:
            options = options._replace(score_mod=options.score_mod.map(change))
        return self._replace(terms=tuple(term.map(change) for term in self.terms), options=options)


def _narrow(axis: int, part: slice, x: Array) -> Array:
    """Slice one axis, unless `x` broadcasts along it."""
    if x.ndim < -axis or x.shape[axis] == 1:
        return x
    return x[(..., part, *[slice(None)] * (-axis - 1))]


def check_inputs(**given: Any) -> list[Array]:
    """q, k and perhaps v, as float arrays of one library, dtype and device."""
    inputs = [as_floats(name, x) for name, x in given.items()]
    q = inputs[0]
    for name, x in zip(given, inputs, strict=True):
        if is_tensor(x) != is_tensor(q):
            raise TypeError(f"q and {name} must both be torch tensors or both be NumPy arrays")
        if x.dtype != q.dtype:
            raise TypeError(
                f"q and {name} must have the same dtype, got {dtype_name(q)} and {dtype_name(x)}"
            )
        if is_tensor(x) and x.device != q.device:
            raise ValueError(
                f"q and {name} must be on the same device, got {q.device} and {x.device}"
            )
    return inputs


def build(q: Array, k: Array, v: Array, options: Options, space: Space = HOST) -> Problem:
    """Validate a call on inputs that `check_inputs` has passed, and lower its mask."""
    sizes = _measure_cached(q.shape, k.shape, v.shape)
    frame, terms = spans.place(sizes.scores, options.offset, space), tuple[Term, ...]()
    if options.mask is not None:
        terms = as_mask(options.mask)._lower(frame, options.offset is not None)
    if min(q.ndim, k.ndim, v.ndim) == 2:
        q, k, v = (x if x.ndim > 2 else x[None] for x in (q, k, v))
    checked = validate(options, frame, q)
    if options.score_mod is not None:
        traced = binding.score_mod(options.score_mod, q.dtype.itemsize)
        bound = binding.bind("score_mod", traced, frame.scores, frame.positions(), space)
        checked = checked._replace(score_mod=bound)
    return Problem(sizes, q, k, v, terms, checked)


def build_varlen(q: Array, k: Array, v: Array, options: Options, sequences: Sequences) -> Problem:
    """The options have no mask. Those that take a batch axis have an entry for each sequence."""
    sizes = _measure_cached(q.shape, k.shape[-3:], v.shape[-3:])
    frame = Frame((len(sequences.cu_q) - 1, sizes.heads, 1, 1), 0, HOST)
    return Problem(sizes, q, k, v, (), validate(options, frame, q)).of_sequences(q, sequences)
