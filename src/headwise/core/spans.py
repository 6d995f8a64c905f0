"""The one definition of masking: rules in, key spans out.

A mask is a union of terms, and a term is an intersection of rules. Lowering, in mask_kinds.py,
settles offsets and inclusive bounds, so that a kernel knows only this:

    key j is visible to a query  <=>  in some term,
        start <= j < stop,  every array and function is True there,  and every pair of ids is equal

Every array of a lowered term broadcasts against the scores, (..., heads, n_q, n_k).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from headwise.core.arrays import Array, Space, cast, like, to_numpy
from headwise.core.errors import ShapeError
from headwise.core.expression import binding
from headwise.core.expression.graph import Traced
from headwise.core.sizes import MAX_TOKENS

UNBOUNDED = 2**40  # farther than any key can be from any position


class Rule(NamedTuple):
    """One condition as the user gave it. Plain data, so that it can cross into a torch op."""

    kind: str
    numbers: tuple[int, ...] = ()
    arrays: tuple[Array, ...] = ()
    function: Any = None  # of masks.custom: the user's, or a Traced once its values must stay

    def traced(self) -> "Rule":
        if not callable(self.function):
            return self
        return Rule(self.kind, self.numbers, self.arrays, binding.mask(self.function))


Rules = tuple[tuple[Rule, ...], ...]


class Term(NamedTuple):
    start: Array  # int32 in [0, n_k]; ([batch, 1,] n_q or 1, 1)
    stop: Array  # likewise; stop <= start is an empty row
    arrays: tuple[Array, ...] = ()  # bool, never expanded
    ids: tuple[tuple[Array, Array], ...] = ()  # int32 ([batch, 1,] n_q, 1), ([batch, 1,] 1, n_k)
    functions: tuple[Traced, ...] = ()

    def map(self, change: Callable[[Array], Array]) -> "Term":
        ids = tuple((change(queries), change(keys)) for queries, keys in self.ids)
        arrays, functions = map(change, self.arrays), (f.map(change) for f in self.functions)
        return Term(change(self.start), change(self.stop), tuple(arrays), ids, tuple(functions))


class Frame(NamedTuple):
    """What a mask is lowered against."""

    scores: tuple[int, ...]  # (..., heads, n_q, n_k)
    offset: int | Array  # query i is at position i + offset; an array is (batch, 1, 1, 1)
    space: Space

    @property
    def n_q(self) -> int:
        return self.scores[-2]

    @property
    def n_k(self) -> int:
        return self.scores[-1]

    @property
    def batch(self) -> int:
        return self.scores[-4] if len(self.scores) > 3 else 1

    def positions(self) -> Array:
        return self.space.arange(self.n_q)[:, None] + self.offset  # ([batch, 1,] n_q, 1)

    def per_entry(self, name: str, x: Array, rows: int = 1, columns: int = 1) -> Array:
        """Shape `x`, whose first axis is the batch, to broadcast against the scores."""
        if len(x) not in (1, self.batch):
            raise ShapeError(
                f"{name} has {len(x)} entries on its batch axis, but the batch (the axis before "
                f"the heads) has size {self.batch}"
            )
        return x.reshape((rows, columns) if len(x) == 1 else (len(x), 1, rows, columns))

    def numbers(self, name: str, values: Any, least: int, most: int, fix: str) -> Array:
        """One integer, or one for each batch entry, within bounds."""
        x = self.space.integers(name, values)
        if x.ndim > 1:
            raise ShapeError(
                f"{name} must be an integer, or one per batch entry; got shape {tuple(x.shape)}"
            )
        x = self.per_entry(name, x.reshape(-1))
        if not self.space.readable:
            return x.clip(least, most)
        outside = x[(x < least) | (x > most)]
        if len(outside):
            raise ShapeError(f"{name} holds {int(outside[0])}, outside {least} to {most}; {fix}")
        return x


def place(scores: tuple[int, ...], offset: Any, space: Space) -> Frame:
    """Resolve the offset. The default is bottom-right causal alignment."""
    if offset is None:
        return Frame(scores, scores[-1] - scores[-2], space)
    if type(offset) is int:
        if abs(offset) > MAX_TOKENS:
            raise ShapeError(f"offset {offset} exceeds the limit of {MAX_TOKENS} tokens")
        return Frame(scores, offset, space)
    frame, fix = Frame(scores, 0, space), "that exceeds the limit on tokens"
    return frame._replace(offset=frame.numbers("offset", offset, -MAX_TOKENS, MAX_TOKENS, fix))


def visible(terms: Sequence[Term], keys: Array) -> Array:
    """The definition at the top of this file, as a dense array for `keys` = arange(n_k)."""
    union = keys < 0 if terms else keys >= 0
    for term in terms:
        shown = (term.start <= keys) & (keys < term.stop)
        for array in term.arrays:
            shown = shown & like(array, keys)
        for query_ids, key_ids in term.ids:
            shown = shown & (query_ids == key_ids)
        for function in term.functions:
            from headwise.core.expression import evaluator

            shown = shown & evaluator.shown(function, keys)
        union = union | shown
    return union


def check_broadcast(name: str, shape: Sequence[int], scores: Sequence[int]) -> None:
    axes = ("n_k", "n_q", "heads", "batch")
    fix = f"It must broadcast to (..., heads, n_q, n_k) = {tuple(scores)}"
    if any(size != 1 for size in shape[: -len(scores)]):
        raise ShapeError(f"{name} {tuple(shape)} has more axes than the scores. {fix}")
    for back, (size, wanted) in enumerate(zip(shape[::-1], scores[::-1], strict=False)):
        if size not in (1, wanted):
            axis = axes[back] if back < len(axes) else "leading"
            raise ShapeError(
                f"{name} {tuple(shape)} has size {size} on the {axis} axis, where the scores "
                f"have {wanted}. {fix}"
            )


def fit_rank(x: Array, scores: Sequence[int]) -> Array:
    """Drop the axes of size 1 that `x` has in front of the scores' first."""
    return x[(0,) * (x.ndim - len(scores))] if x.ndim > len(scores) else x


def intersect(parts: list[Term], frame: Frame) -> Term:
    xp = frame.space.xp
    start, stop = frame.space.number(0), frame.space.number(frame.n_k)
    for part in parts:
        start = start if part.start is None else xp.maximum(start, part.start)
        stop = stop if part.stop is None else xp.minimum(stop, part.stop)
    return Term(
        cast(start.clip(0, frame.n_k), xp.int32),
        cast(stop.clip(0, frame.n_k), xp.int32),
        tuple(array for part in parts for array in part.arrays),
        tuple(pair for part in parts for pair in part.ids),
        tuple(function for part in parts for function in part.functions),
    )


def in_sequences(
    cu_q: Array, starts: Array, stops: Array, window: Sequence[int], frame: Frame
) -> Term:
    """Each sequence's queries see its keys, within a window that is aligned bottom-right."""
    xp, (left, right) = frame.space.xp, window
    queries = frame.space.arange(frame.n_q)[:, None]
    found = xp.searchsorted(cu_q, queries, side="right") - 1
    own = found.clip(0, len(stops) - 1)  # queries past the last sequence see nothing
    start, stop = starts[own], stops[own]
    positions = stop - (cu_q[own + 1] - queries)
    start = start if left == UNBOUNDED else xp.maximum(start, positions - left)
    stop = stop if right == UNBOUNDED else xp.minimum(stop, positions + (right + 1))
    return Term(start, xp.where(own == found, stop, 0))


def boundaries(cu_q: Any, cu_k: Any, frame: Frame) -> tuple[Array, Array]:
    """The cumulative lengths of packed sequences, checked."""
    cu_q = _boundaries("cu_q", cu_q, frame.n_q, frame.space)
    cu_k = _boundaries("cu_k", cu_k, frame.n_k, frame.space)
    if len(cu_q) != len(cu_k):
        raise ShapeError(
            f"masks.packed has {len(cu_q) - 1} sequences in cu_q but {len(cu_k) - 1} in cu_k"
        )
    return cu_q, cu_k


def _boundaries(name: str, values: Array, tokens: int, space: Space) -> Array:
    cu = space.integers(f"masks.packed's {name}", values)
    if cu.ndim != 1 or len(cu) == 0:
        raise ShapeError(f"masks.packed's {name} must be 1-D, got shape {tuple(cu.shape)}")
    if space.readable:
        host = to_numpy(cu)
        if host[0] != 0 or (host[1:] < host[:-1]).any():
            raise ValueError(
                f"masks.packed's {name} must start at 0 and never decrease: "
                "for lengths 3 and 5, pass [0, 3, 8]"
            )
        if host[-1] > tokens:
            raise ShapeError(
                f"masks.packed's {name} ends at {host[-1]}, but there are only {tokens} tokens"
            )
    return cu
