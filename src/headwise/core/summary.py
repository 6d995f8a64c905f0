"""What `weights` and `summarize` are asked for, and what they give back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headwise.core import spans
from headwise.core.arrays import Array, Space, as_int, dtype_name, to_numpy
from headwise.core.errors import DENSE_LIMIT, ShapeError, check_dense
from headwise.core.sizes import Sizes


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """Exact statistics of the attention weights. What was not asked for is None.

    With `rows`, n_q below is the number of rows chosen.
    """

    entropy: Array  # (..., heads, n_q), in nats
    distance: Array  # (..., heads, n_q): the expected abs(position - key)
    received: Array  # (..., heads, n_k): the weight that each key gets from the queries
    top_keys: Array | None  # (..., heads, n_q, top_k), int64, largest weight first; -1 is unused
    top_weights: Array | None  # (..., heads, n_q, top_k)
    at_targets: Array | None  # (..., heads, n_q, t)
    grid_sum: Array | None  # (..., heads, grid rows, grid columns)
    grid_max: Array | None
    by_segment: Array | None = None  # (..., heads, n_q, n_segments): the weight on each segment

    def __repr__(self) -> str:
        shapes = {name: tuple(x.shape) for name, x in vars(self).items() if x is not None}
        lines = [f"  {name:<12} {shape}" for name, shape in shapes.items()]
        return "\n".join([f"Summary in {dtype_name(self.entropy)}", *lines])

    def _map(self, change: Callable[[Array], Array]) -> "Summary":
        return Summary(*(x if x is None else change(x) for x in vars(self).values()))


class Request(NamedTuple):
    """A validated choice of statistics."""

    rows: Array  # int64 (n_rows,), each in [0, n_q)
    top_k: int = 0
    grid: tuple[int, int] | None = None
    targets: Array | None = None  # int64 in [-1, n_k); broadcasts to (..., heads, n_rows, t)


def choose_rows(rows: Any, n_q: int, space: Space) -> Array:
    if rows is None:
        return space.arange(n_q)
    chosen = np.arange(*rows.indices(n_q)) if isinstance(rows, slice) else to_numpy(rows)
    chosen = np.atleast_1d(Space().integers("rows", chosen))
    if chosen.ndim != 1:
        raise ShapeError(f"rows must be a list of query indices, got shape {chosen.shape}")
    outside = chosen[(chosen < -n_q) | (chosen >= n_q)]
    if len(outside):
        raise ShapeError(f"rows holds {outside[0]}, but q has {n_q} tokens: 0 to {n_q - 1}")
    return space.take("rows", np.where(chosen < 0, chosen + n_q, chosen))


def request(
    sizes: Sizes,
    space: Space,
    rows: Any = None,
    top_k: Any = 0,
    grid: Any = None,
    targets: Any = None,
    max_bytes: int = DENSE_LIMIT,
) -> Request:
    chosen = choose_rows(rows, sizes.n_q, space)
    heads = (*sizes.lead, sizes.heads)
    top_k = as_int("top_k", top_k, 0)
    fix = "Ask for less, or raise max_bytes."
    check_dense("top_keys", (*heads, len(chosen), top_k), 8, max_bytes, fix)
    if grid is not None:
        if np.shape(grid) != (2,):
            raise ShapeError(f"grid must be a pair, (rows, columns), not {grid!r}")
        grid = as_int("grid's rows", grid[0], 1), as_int("grid's columns", grid[1], 1)
        check_dense("grid_sum and grid_max", (*heads, *grid), 8, max_bytes, fix)
    if targets is not None:
        targets = _take_targets(space.integers("targets", targets), sizes, chosen, space)
        check_dense("at_targets", (*heads, len(chosen), targets.shape[-1]), 4, max_bytes, fix)
    return Request(chosen, top_k, grid, targets)


def _take_targets(targets: Array, sizes: Sizes, rows: Array, space: Space) -> Array:
    if targets.ndim < 2:
        raise ShapeError(
            f"targets must be (..., n_q, t), with t keys per query; got {tuple(targets.shape)}"
        )
    if targets.shape[-2] == sizes.n_q:
        targets = targets[..., rows, :]
    wanted = (*sizes.lead, sizes.heads, len(rows), targets.shape[-1])
    spans.check_broadcast("targets", targets.shape, wanted)
    if space.readable:
        outside = targets[(targets < -1) | (targets >= sizes.n_k)]
        if len(outside):
            raise ShapeError(
                f"targets holds {int(outside[0])}, but k has {sizes.n_k} tokens: "
                f"use 0 to {sizes.n_k - 1}, or -1 for none"
            )
    return spans.fit_rank(targets.clip(-1, sizes.n_k - 1), wanted)
