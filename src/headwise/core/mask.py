"""`Mask`: a lazy union of intersections of rules. spans.py lowers it for the kernels."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from headwise.core import arrays, errors, spans, tracing
from headwise.core.arrays import Array
from headwise.core.spans import UNBOUNDED, Rule

_MAX_TERMS = 64  # `&` of unions multiplies their terms
# The rank at which a rule's array has a batch axis; 0 if it never has one.
_BATCHED_RANKS = {
    "window": 0,
    "packed": 0,
    "packed_window": 0,
    "lengths": 1,
    "prefix": 1,
    "padding": 2,
    "documents": 2,
}


class Mask:
    """An immutable rule for which keys each query sees. `headwise.masks` makes them."""

    __module__ = "headwise.masks"
    __array_ufunc__ = None  # so that `array & mask` comes to __rand__

    def __init__(self, rules: spans.Rules) -> None:
        self._rules = rules
        self._last_lowering: tuple[Any, tuple[spans.Term, ...]] | None = None

    def __and__(self, other: "Mask | Array") -> "Mask":
        theirs = as_mask(other)._rules
        return _combined(tuple([mine + term for mine in self._rules for term in theirs]))

    def __or__(self, other: "Mask | Array") -> "Mask":
        return _combined(self._rules + as_mask(other)._rules)

    __rand__ = __and__
    __ror__ = __or__

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """torch.compile sends `&` and `|` with a tensor this way."""
        if function.__name__ in ("__and__", "__rand__", "bitwise_and", "and_"):
            return as_mask(args[0]).__and__(args[1])
        if function.__name__ in ("__or__", "__ror__", "bitwise_or", "or_"):
            return as_mask(args[0]).__or__(args[1])
        return NotImplemented

    def __bool__(self) -> NoReturn:
        raise TypeError("a mask has no truth value; combine masks with & and |, not `and` and `or`")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mask):
            return NotImplemented
        return self._outline() == other._outline() and all(
            np.array_equal(arrays.to_numpy(mine), arrays.to_numpy(theirs))
            for mine, theirs in zip(self._arrays(), other._arrays(), strict=True)
        )

    def __hash__(self) -> int:
        return hash(self._outline())

    def __repr__(self) -> str:
        return " | ".join(" & ".join(map(_describe, term)) for term in self._rules)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mask, (tuple(tuple(map(_picklable, term)) for term in self._rules),)

    def to_array(
        self, n_q: int, n_k: int, offset: Any = None, *, max_bytes: int = errors.DENSE_LIMIT
    ) -> np.ndarray:
        """The dense mask: (n_q, n_k), or (batch, 1, n_q, n_k) if it has a batch axis."""
        sizes = arrays.as_int("n_q", n_q, 0), arrays.as_int("n_k", n_k, 0)
        rules = self._with_arrays(arrays.to_numpy)._rules
        offset = offset if offset is None else arrays.to_numpy(offset)
        leading = [_leading_axes(rule) for term in rules for rule in term]
        leading.append((len(offset), 1) if np.ndim(offset) else ())
        try:
            shape = (*np.broadcast_shapes(*leading), *sizes)
        except ValueError:
            raise errors.ShapeError(
                f"the parts of this mask disagree on the batch or the heads: {leading}"
            ) from None
        errors.check_dense("the mask", shape, 1, max_bytes, "Pass the mask itself to attention.")
        terms = spans.lower(rules, spans.place(shape, offset, arrays.HOST), offset is not None)
        return np.broadcast_to(spans.visible(terms, np.arange(n_k)), shape).copy()

    def _outline(self) -> tuple[Any, ...]:
        def outline(r: Rule) -> tuple[Any, ...]:
            return r.kind, r.numbers, len(r.arrays), getattr(r.function, "text", r.function)

        return tuple(tuple(map(outline, term)) for term in self._rules)

    def _arrays(self) -> list[Array]:
        rules = [rule for term in self._rules for rule in term]
        return [x for r in rules for x in (*r.arrays, *getattr(r.function, "captured", ()))]

    def _identity(self) -> Any:
        """A cache key that holds no array. None if the mask has a caller's, which may change."""
        identity: Any = self._rules
        for term in self._rules:
            for rule in term:
                if rule.kind in ("array", "custom"):
                    return None
                if rule.arrays:
                    identity = vars(self).setdefault("_token", object())
        return identity

    def _snapshot(self) -> "Mask":
        """With copies of the caller's NumPy arrays, and with the values that functions capture."""
        if self._identity() is not None:
            return self
        rules = self._with_arrays(arrays.snapshot)._rules
        return Mask(tuple(tuple(rule.traced() for rule in term) for term in rules))

    def _with_arrays(self, change: Callable[[Array], Array]) -> "Mask":
        return Mask(
            tuple(
                tuple(rule._replace(arrays=tuple(map(change, rule.arrays))) for rule in term)
                for term in self._rules
            )
        )

    def _has_entries(self) -> bool:
        """Whether `_entries` knows all of its rules."""
        return all(rule.kind in _BATCHED_RANKS for term in self._rules for rule in term)

    def _entries(self, part: slice) -> "Mask":
        """The mask of these batch entries."""

        def cut(rule: Rule) -> Rule:
            batched = _leading_axes(rule)[:1] > (1,)
            return rule._replace(arrays=(rule.arrays[0][part],)) if batched else rule

        return Mask(tuple(tuple(map(cut, term)) for term in self._rules))

    def _lower(self, frame: spans.Frame, offset_given: bool) -> tuple[spans.Term, ...]:
        """Lower once for all the layers of a model, which pass the same mask at the same sizes."""
        identity = self._identity()
        if identity is None or type(frame.offset) is not int:
            return spans.lower(self._rules, frame, offset_given)
        if identity is self._rules and frame.space is arrays.HOST and frame.n_q <= 2**14:
            return _lower_numbers(self._rules, frame, offset_given)
        device, stream = frame.space.device, None
        if device is not None and device.type == "cuda":
            # A graph would read cached spans after they are freed, and fills its own only when it
            # is replayed. Another stream would not wait for them to be written.
            if tracing.is_capturing(device):
                return spans.lower(self._rules, frame, offset_given)
            stream = frame.space.xp.cuda.current_stream(device)
        key, last = (frame, offset_given, stream), self._last_lowering
        if last is None or last[0] != key:
            last = self._last_lowering = key, spans.lower(self._rules, frame, offset_given)
        return last[1]


# A mask of numbers alone, such as causal(), is often constructed again for each call. Long
# spans are not kept, since they would outlive the mask.
_lower_numbers = lru_cache(maxsize=8)(spans.lower)


def as_mask(mask: Mask | Array) -> Mask:
    if isinstance(mask, Mask):
        return mask
    if callable(mask):
        raise TypeError(
            "mask must be a boolean array or a Mask such as masks.causal(), not a function; "
            "for one of (b, h, q_idx, kv_idx), pass masks.custom(function)"
        )
    if mask is None or isinstance(mask, str):
        raise TypeError(
            f"mask must be a boolean array or a Mask such as masks.causal(), not {mask!r}"
        )
    array = mask if arrays.is_tensor(mask) else np.asarray(mask)
    return Mask(((Rule("array", (), (array,)),),))


def _combined(rules: spans.Rules) -> Mask:
    if len(rules) > _MAX_TERMS:
        raise ValueError(
            f"this mask is a union of {len(rules)} terms, which exceeds the limit of {_MAX_TERMS}; "
            "combine some of them into one boolean array"
        )
    return Mask(rules)


def _picklable(rule: Rule) -> Rule:
    """A lambda or a local function cannot be saved by name, so its graph is."""
    return rule.traced() if "<" in getattr(rule.function, "__qualname__", "") else rule


def _leading_axes(rule: Rule) -> tuple[int, ...]:
    """The axes that a rule puts before (n_q, n_k)."""
    if rule.kind == "array":
        return tuple(rule.arrays[0].shape[:-2])
    batched_rank = _BATCHED_RANKS.get(rule.kind)
    if batched_rank and rule.arrays and rule.arrays[0].ndim == batched_rank:
        return len(rule.arrays[0]), 1
    return ()


def _describe(rule: Rule) -> str:
    if rule.kind == "window":
        left, right = (None if reach == UNBOUNDED else reach for reach in rule.numbers)
        return "causal()" if (left, right) == (None, 0) else f"window({left}, {right})"
    if rule.kind == "custom":
        return f"custom({getattr(rule.function, '__name__', '<function>')})"
    if not rule.arrays:
        return f"{rule.kind}({rule.numbers[0]})"
    shown = [
        str(x.tolist()) if x.ndim < 2 and sum(x.shape) <= 8 else f"<{tuple(x.shape)}>"
        for x in rule.arrays
    ]
    numbers = (
        ["causal=True"] * sum(rule.numbers) if rule.kind == "packed" else map(str, rule.numbers)
    )
    return f"{rule.kind}({', '.join([*shown, *numbers])})"
