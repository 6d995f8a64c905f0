"""All that is known about each kind of mask, in one class. `KINDS` finds it by a rule's name."""

from typing import NamedTuple

from headwise.core.arrays import Array, Space, cast, dtype_name, is_integer, is_tensor, library
from headwise.core.errors import ShapeError, Unsupported
from headwise.core.expression import binding
from headwise.core.sizes import MAX_TOKENS
from headwise.core.spans import (
    UNBOUNDED,
    Frame,
    Rule,
    Rules,
    Term,
    boundaries,
    check_broadcast,
    fit_rank,
    in_sequences,
    intersect,
)


class Indices(NamedTuple):
    """What a mask is written out against, where sizes may be symbols that nothing can read."""

    queries: Array  # (n_q, 1)
    positions: Array  # ([batch, 1,] n_q, 1)
    keys: Array  # (n_k,)
    has_batch: bool

    def per_entry(self, x: Array) -> Array:
        """One number for each batch entry, against the scores."""
        return x.reshape((-1, 1, 1, 1) if self.has_batch else (1, 1))

    def per_key(self, x: Array) -> Array:
        """(n_k,) or (batch, n_k), against the scores."""
        if x.ndim == 1:
            return x
        return x[:, None, None] if self.has_batch else x[0]


class Kind:
    uses_positions = False  # whether the offset moves it
    reads_callers_memory = False  # at each call. The other kinds copy their arrays
    batched_rank: int | None = None  # the rank at which its array's first axis is the batch

    def lower(self, rule: Rule, frame: Frame) -> Term:
        """Check the rule against the call. A start or a stop of None sets no bound."""
        raise NotImplementedError

    def written_out(self, rule: Rule, at: Indices) -> Array:
        """As booleans, for an exporter: in torch operations that read no size and no value."""
        raise Unsupported(f"masks.{rule.kind} cannot be exported to ONNX; pass a boolean array")

    def leading_axes(self, rule: Rule) -> tuple[int, ...]:
        """The axes that the rule puts before (n_q, n_k)."""
        is_batched = rule.arrays and rule.arrays[0].ndim == self.batched_rank
        return (len(rule.arrays[0]), 1) if is_batched else ()

    def describe(self, rule: Rule) -> str:
        return _as_call(rule, *map(str, rule.numbers))


class _Window(Kind):
    uses_positions = True

    def lower(self, rule: Rule, frame: Frame) -> Term:
        left, right = rule.numbers
        positions = frame.positions()
        return Term(
            None if left == UNBOUNDED else positions - left,
            None if right == UNBOUNDED else positions + (right + 1),
        )

    def written_out(self, rule: Rule, at: Indices) -> Array:
        return _in_window(at.keys - at.positions, *rule.numbers)

    def describe(self, rule: Rule) -> str:
        left, right = (None if reach == UNBOUNDED else reach for reach in rule.numbers)
        return "causal()" if (left, right) == (None, 0) else f"window({left}, {right})"


class _Prefix(Kind):
    batched_rank = 1

    def lower(self, rule: Rule, frame: Frame) -> Term:
        (n,) = rule.numbers or rule.arrays
        return Term(None, frame.numbers("masks.prefix", n, 0, MAX_TOKENS, "it is a number of keys"))

    def written_out(self, rule: Rule, at: Indices) -> Array:
        return at.keys < (rule.numbers[0] if rule.numbers else at.per_entry(rule.arrays[0]))


class _Lengths(_Prefix):
    def lower(self, rule: Rule, frame: Frame) -> Term:
        fix = f"k has {frame.n_k} tokens"
        return Term(None, frame.numbers("masks.lengths", rule.arrays[0], 0, frame.n_k, fix))


class _Padding(Kind):
    batched_rank = 2

    def lower(self, rule: Rule, frame: Frame) -> Term:
        space, n_k = frame.space, frame.n_k
        given = space.take("masks.padding", rule.arrays[0])
        if tuple(given.shape) != (frame.batch, n_k):
            raise ShapeError(
                f"masks.padding has shape {tuple(given.shape)}, but (batch, n_k) is "
                f"{(frame.batch, n_k)}; it needs one entry for each key, cached keys included"
            )
        real = given != 0
        if space.readable and bool((real & (given != 1)).any()):
            raise ValueError(
                "masks.padding takes 1 for a real token and 0 for padding; pass an additive mask "
                "as bias=, and document numbers to masks.documents"
            )
        if n_k == 0:
            return Term(None, None)
        keys = space.arange(n_k)
        start = space.xp.amin(space.xp.where(real, keys, n_k), 1)  # (batch,)
        stop = space.xp.amax(space.xp.where(real, keys + 1, 0), 1)  # (batch,)
        solid = space.readable and bool((real.sum(1) >= stop - start).all())
        holes = () if solid else (frame.per_entry("masks.padding", real, columns=n_k),)
        start, stop = (frame.per_entry("masks.padding", x) for x in (start, stop))
        return Term(start, stop, holes)

    def written_out(self, rule: Rule, at: Indices) -> Array:
        return at.per_key(rule.arrays[0] != 0)


class _Documents(Kind):
    uses_positions = True
    batched_rank = 2

    def lower(self, rule: Rule, frame: Frame) -> Term:
        space, xp, n_k = frame.space, frame.space.xp, frame.n_k
        ids = space.integers("masks.documents", rule.arrays[0])
        if ids.ndim not in (1, 2) or ids.shape[-1] != n_k:
            raise ShapeError(
                f"masks.documents has shape {tuple(ids.shape)}, but needs one id for each key: "
                f"({n_k},) or (batch, {n_k})"
            )
        ids = xp.atleast_2d(ids)
        entry = frame.per_entry("masks.documents", space.arange(len(ids)))
        if 0 in ids.shape:
            return Term(None, None)
        extents = [_document_extents(row, space) for row in ids]
        first, stop, count = (
            xp.stack(parts) for parts in zip(*extents, strict=True)
        )  # (batch, n_k)
        positions = frame.positions()
        own = positions.clip(0, n_k - 1)  # a position outside the keys is in no document
        span = Term(first[entry, own], xp.where(own == positions, stop[entry, own], 0))
        if space.readable and bool((stop - first == count).all()):
            return span
        key_ids = frame.per_entry("masks.documents", cast(first, xp.int32), columns=n_k)
        return span._replace(ids=((cast(span.start, xp.int32), key_ids),))

    def written_out(self, rule: Rule, at: Indices) -> Array:
        ids, is_own = at.per_key(rule.arrays[0]), at.positions == at.keys
        own_ids = (ids * is_own).sum(-1, keepdim=True)
        return (ids == own_ids) & (is_own.sum(-1, keepdim=True) > 0)


class _PackedWindow(Kind):
    """flash-attn's varlen calls. Its arrays are cu_q and perhaps cu_k."""

    def reach(self, rule: Rule) -> tuple[int, ...]:
        """How far a query sees to each side within its sequence."""
        return rule.numbers

    def lower(self, rule: Rule, frame: Frame) -> Term:
        if len(rule.arrays) == 1 and frame.n_q != frame.n_k:
            raise ShapeError(
                f"masks.packed needs cu_k when n_q ({frame.n_q}) and n_k ({frame.n_k}) differ"
            )
        cu_q, cu_k = boundaries(rule.arrays[0], rule.arrays[-1], frame)
        if len(cu_q) == 1:
            return Term(None, frame.space.number(0))
        return in_sequences(cu_q, cu_k[:-1], cu_k[1:], self.reach(rule), frame)

    def written_out(self, rule: Rule, at: Indices) -> Array:
        cu_q, cu_k = rule.arrays[0].long(), rule.arrays[-1].long()
        end = (at.queries >= cu_q).sum(-1, keepdim=True)  # of each query's sequence, in cu_q
        same = (end == (at.keys[:, None] >= cu_k).sum(-1)) & (at.keys < cu_k[-1])
        shift = library(cu_q).cat([cu_k - cu_q, cu_q[:1]])
        return same & _in_window(at.keys - (at.queries + shift[end]), *self.reach(rule))


class _Packed(_PackedWindow):
    """Its one number says whether it is causal."""

    def reach(self, rule: Rule) -> tuple[int, ...]:
        return UNBOUNDED, 0 if rule.numbers[0] else UNBOUNDED

    def describe(self, rule: Rule) -> str:
        return _as_call(rule, "causal=True") if rule.numbers[0] else _as_call(rule)


class _Array(Kind):
    reads_callers_memory = True

    def lower(self, rule: Rule, frame: Frame) -> Term:
        array = rule.arrays[0]
        if dtype_name(array) != "bool":
            fix = (
                "For a tokenizer's attention_mask, use masks.padding(attention_mask)"
                if is_integer(array)
                else "To add it to the scores, pass it as bias="
            )
            raise TypeError(f"mask must be bool (True = visible), not {dtype_name(array)}. {fix}")
        if array.ndim == 3 and len(frame.scores) > 3:
            raise ShapeError(
                f"mask {tuple(array.shape)} is 3-D against scores {frame.scores}, so its first "
                "axis could be the batch or the heads. Pass mask[:, None] for the batch, or "
                "mask[None] for the heads"
            )
        if tuple(array.shape) == (frame.batch, frame.n_k) and frame.batch not in (1, frame.n_q):
            raise ShapeError(
                f"mask {tuple(array.shape)} does not broadcast to the scores {frame.scores}. "
                "For a (batch, n_k) array, use masks.padding(attention_mask)"
            )
        check_broadcast("mask", array.shape, frame.scores)
        return Term(None, None, arrays=(fit_rank(frame.space.share("mask", array), frame.scores),))

    def written_out(self, rule: Rule, at: Indices) -> Array:
        return rule.arrays[0]

    def leading_axes(self, rule: Rule) -> tuple[int, ...]:
        return tuple(rule.arrays[0].shape[:-2])


class _Custom(Kind):
    uses_positions = True
    reads_callers_memory = True

    def lower(self, rule: Rule, frame: Frame) -> Term:
        traced = rule.traced().function
        function = binding.bind(
            "masks.custom", traced, frame.scores, frame.positions(), frame.space
        )
        return Term(None, None, functions=(function,))

    def describe(self, rule: Rule) -> str:
        return f"custom({getattr(rule.function, '__name__', '<function>')})"


# Saved masks and exported programs hold these names.
KINDS: dict[str, Kind] = {
    "window": _Window(),
    "prefix": _Prefix(),
    "lengths": _Lengths(),
    "padding": _Padding(),
    "documents": _Documents(),
    "packed": _Packed(),
    "packed_window": _PackedWindow(),
    "array": _Array(),
    "custom": _Custom(),
}


def lower(rules: Rules, frame: Frame, offset_given: bool) -> tuple[Term, ...]:
    kinds = {rule.kind for term in rules for rule in term}
    unplaced = frame.n_q != frame.n_k and not offset_given
    if unplaced and "lengths" in kinds and any(KINDS[kind].uses_positions for kind in kinds):
        raise ValueError(
            f"masks.lengths combined with a positional mask needs offset= when n_q ({frame.n_q}) "
            f"and n_k ({frame.n_k}) differ. The default aligns the last query with the last key, "
            "so in a partly filled cache a token would see its future. If the queries are the "
            f"newest tokens, pass offset=lengths - {frame.n_q}"
        )
    if kinds == {"window"} and any(all(_hides_nothing(r, frame) for r in t) for t in rules):
        return ()
    return tuple(
        intersect([KINDS[rule.kind].lower(rule, frame) for rule in term], frame) for term in rules
    )


def _hides_nothing(window: Rule, frame: Frame) -> bool:
    """As a causal mask does while decoding."""
    left, right = window.numbers
    last = frame.offset + frame.n_q - 1
    return type(last) is int and last - left <= 0 and frame.offset + right >= frame.n_k - 1


def _in_window(ahead: Array, left: int, right: int) -> Array:
    return ahead <= right if left == UNBOUNDED else (ahead <= right) & (ahead >= -left)


def _document_extents(ids: Array, space: Space) -> tuple[Array, Array, Array]:
    """For each key: its document's first key, one past its last, and how many keys it has."""
    order = ids.argsort(stable=True) if is_tensor(ids) else ids.argsort(kind="stable")
    low, high = (space.xp.searchsorted(ids[order], ids, side=side) for side in ("left", "right"))
    return order[low], order[high - 1] + 1, high - low


def _as_call(rule: Rule, *others: str) -> str:
    shown = [
        str(x.tolist()) if x.ndim < 2 and sum(x.shape) <= 8 else f"<{tuple(x.shape)}>"
        for x in rule.arrays
    ]
    return f"{rule.kind}({', '.join([*shown, *others])})"
