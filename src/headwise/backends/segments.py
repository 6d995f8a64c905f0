"""Each query's total weight on segments of the keys, from the kernels that every backend has."""

import math
from typing import Any

import numpy as np

from headwise.core import arrays
from headwise.core.arrays import HOST, Array
from headwise.core.errors import ShapeError, check_dense
from headwise.core.problem import Problem

_MAX_ONE_HOT = 128  # with more segments, adding the weights up is cheaper than multiplying them
_BLOCK_ELEMENTS = 2**22  # how many weights are held at a time


class Segments:
    """Each key's segment, checked. -1 is none, and so is a key past the end."""

    def __init__(self, given: Any) -> None:
        ids = HOST.integers("segments", given.cpu() if arrays.is_tensor(given) else given)
        if ids.ndim not in (1, 2):
            raise ShapeError(
                f"segments has shape {ids.shape}, but needs one integer for each key: (n_k,) or "
                "(batch, n_k)"
            )
        if (ids < -1).any():
            raise ValueError(f"segments holds {ids.min()}; number them from 0, with -1 for none")
        self.ids = np.atleast_2d(ids).copy()  # (batch or 1, keys)
        self.count = int(ids.max(initial=-1)) + 1
        self._last_values: tuple[Any, Array] = None, None

    def check_batch(self, batch: int) -> None:
        if len(self.ids) not in (1, batch):
            raise ShapeError(
                f"segments has {len(self.ids)} rows, but attention has a batch of {batch}; give "
                "one row for each entry, or one for all"
            )

    def check_fit(self, problem: Problem, n_rows: int, max_bytes: int) -> None:
        """For a call that has all the keys."""
        sizes = problem.sizes
        self.check_batch(sizes.lead[-1] if sizes.lead else 1)
        if self.ids.shape[1] > sizes.n_k:
            raise ShapeError(
                f"segments has {self.ids.shape[1]} entries on its last axis, but k has only "
                f"{sizes.n_k} tokens; give one for each key"
            )
        shape = *sizes.lead, sizes.heads, n_rows, self.count
        fix = "Use fewer segments, choose queries with rows=, or raise max_bytes."
        check_dense("by_segment", shape, arrays.accumulation_bytes(problem.q), max_bytes, fix)

    def of_keys(self, first_key: int, n_k: int) -> np.ndarray:
        """(1, n_k) or (batch, 1, n_k), for the keys from this one on."""
        given = self.ids[:, first_key : first_key + n_k]
        ids = np.full((len(given), 1, n_k), -1)
        ids[:, 0, : given.shape[1]] = given
        return ids[0] if len(ids) == 1 else ids

    @property
    def are_few(self) -> bool:
        return 0 < self.count <= _MAX_ONE_HOT

    def as_attention(self, q: Array, k: Array, first_key: int) -> tuple[Array, Array, Array]:
        """q, k, and values that mark each key's segment. 16 bits would round the weights."""
        wide = arrays.accumulation_dtype(q)
        q, k = arrays.cast(q, wide), arrays.cast(k, wide)
        wanted = first_key, k.shape[-3:-1], wide, getattr(k, "device", None)
        known, v = self._last_values  # a model's layers all ask for the same ones
        if known != wanted:
            marks = self.of_keys(first_key, k.shape[-2])[..., None] == np.arange(self.count)
            v = arrays.like(marks.astype(f"f{k.dtype.itemsize}"), k)
            v = arrays.library(k).broadcast_to(v, (*v.shape[:-3], *k.shape[-3:-1], self.count))
            self._last_values = wanted, v
        return q, k, v


def weigh(
    backend: Any, problem: Problem, segments: Segments, rows: Array, first_key: int = 0
) -> Array:
    """(..., heads, len(rows), segments.count), in the accumulation dtype.

    `first_key` is the place of the problem's first key among the segments' keys.
    """
    n_q, n_k = problem.sizes.n_q, problem.sizes.n_k
    if not (segments.are_few and n_k and _are_the_last(rows, n_q)):
        return _add_up_weights(backend, problem, segments, rows, first_key)
    if len(rows) < n_q:
        problem = problem.block(slice(n_q - len(rows), n_q), slice(0, n_k))
    q, k, v = segments.as_attention(problem.q, problem.k, first_key)
    sizes = problem.sizes._replace(d_v=segments.count)
    return backend.forward(problem._replace(sizes=sizes, q=q, k=k, v=v), with_stats=False)[0]


def _are_the_last(rows: Array, n_q: int) -> bool:
    return 0 < len(rows) <= n_q and rows.tolist() == list(range(n_q - len(rows), n_q))


def _add_up_weights(
    backend: Any, problem: Problem, segments: Segments, rows: Array, first_key: int
) -> Array:
    q, (*heads, _, n_k), xp = problem.q, problem.sizes.scores, arrays.library(problem.q)
    totals = arrays.empty(q, (*heads, len(rows), segments.count), arrays.accumulation_dtype(q))
    n_bins = segments.count + 1  # the first is for the keys of no segment
    bins = arrays.like(segments.of_keys(first_key, n_k)[..., None, :] + 1, q)
    step = max(_BLOCK_ELEMENTS // max(math.prod(heads) * max(n_k, n_bins), 1), 1)
    for start in range(0, len(rows), step):
        weights = arrays.cast(backend.weights(problem, rows[start : start + step]), xp.float64)
        n_rows = math.prod(weights.shape[:-1])
        first_bins = arrays.like(np.arange(n_rows).reshape(*weights.shape[:-1], 1) * n_bins, q)
        sums = xp.bincount((first_bins + bins).ravel(), weights.ravel(), n_rows * n_bins)
        totals[..., start : start + step, :] = sums.reshape(*weights.shape[:-1], n_bins)[..., 1:]
    return totals
