"""`Mask`: a lazy union of intersections of rules. mask_kinds.py lowers it for the kernels."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from headwise.core import arrays, errors, spans, tracing
from headwise.core.arrays import HOST, Array
from headwise.core.expression.graph import Traced
from headwise.core.mask_kinds import KINDS, lower
from headwise.core.spans import Rule

_MAX_TERMS = 64  # `&` of unions multiplies their terms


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
        terms = ([KINDS[rule.kind].describe(rule) for rule in term] for term in self._rules)
        return " | ".join(map(" & ".join, terms))

    def __reduce__(self) -> tuple[Any, ...]:
        return Mask, ((),), [list(map(_as_tuple, term)) for term in self._rules]

    def __setstate__(self, terms: list[list[Any]]) -> None:
        self._rules = tuple(tuple(map(_from_tuple, term)) for term in terms)

    def to_array(
        self,
        n_q: int,
        n_k: int,
        offset: Any = None,
        *,
        batch: int | None = None,
        heads: int | None = None,
        max_bytes: int = errors.DENSE_LIMIT,
    ) -> np.ndarray:
        """The dense mask: (n_q, n_k), or (batch, 1, n_q, n_k) if it has a batch axis.

        With `batch` or `heads`, which a custom mask of `b` or `h` needs: (batch, heads, n_q, n_k).
        """
        sizes = arrays.as_int("n_q", n_q, 0), arrays.as_int("n_k", n_k, 0)
        traced, given = self._with_rules(Rule.traced), {"batch": batch, "heads": heads}
        offset = offset if offset is None else arrays.to_numpy(offset)
        leading = [KINDS[rule.kind].leading_axes(rule) for rule in traced._each_rule()]
        leading.append((len(offset), 1) if np.ndim(offset) else ())
        if batch is not None or heads is not None:
            asked = (1 if n is None else arrays.as_int(name, n, 0) for name, n in given.items())
            leading.append(tuple(asked))
        try:
            shape = (*np.broadcast_shapes(*leading), *sizes)
        except ValueError:
            raise errors.ShapeError(
                f"the parts of this mask disagree on the batch or the heads: {leading}"
            ) from None
        _refuse_missing_axes(traced._each_rule(), shape, given)
        errors.check_dense("the mask", shape, 1, max_bytes, "Pass the mask itself to attention.")
        rules, frame = traced._with_arrays(arrays.to_numpy)._rules, spans.place(shape, offset, HOST)
        terms = lower(rules, frame, offset is not None)
        return np.broadcast_to(spans.visible(terms, np.arange(n_k)), shape).copy()

    def _each_rule(self) -> list[Rule]:
        return [rule for term in self._rules for rule in term]

    def _outline(self) -> tuple[Any, ...]:
        def outline(r: Rule) -> tuple[Any, ...]:
            return r.kind, r.numbers, len(r.arrays), getattr(r.function, "text", r.function)

        return tuple(tuple(map(outline, term)) for term in self._rules)

    def _arrays(self, only_callers: bool = False) -> list[Array]:
        """With the values that its traced functions capture. The caller's are held uncopied."""
        rules = self._each_rule()
        rules = [r for r in rules if KINDS[r.kind].reads_callers_memory] if only_callers else rules
        return [x for r in rules for x in (*r.arrays, *getattr(r.function, "captured", ()))]

    def _identity(self) -> Any:
        """A cache key that holds no array. None if the mask has a caller's, which may change."""
        identity: Any = self._rules
        for term in self._rules:
            for rule in term:
                if KINDS[rule.kind].reads_callers_memory:
                    return None
                if rule.arrays:
                    identity = vars(self).setdefault("_token", object())
        return identity

    def _snapshot(self) -> "Mask":
        """With copies of the caller's NumPy arrays, and with the values that functions capture."""
        if self._identity() is not None:
            return self
        return self._with_arrays(arrays.snapshot)._with_rules(Rule.traced)

    def _with_rules(self, change: Callable[[Rule], Rule]) -> "Mask":
        return Mask(tuple(tuple(map(change, term)) for term in self._rules))

    def _with_arrays(self, change: Callable[[Array], Array]) -> "Mask":
        return self._with_rules(lambda rule: rule._replace(arrays=tuple(map(change, rule.arrays))))

    def _lower(self, frame: spans.Frame, offset_given: bool) -> tuple[spans.Term, ...]:
        """Lower once for all the layers of a model, which pass the same mask at the same sizes."""
        identity = self._identity()
        if identity is None or type(frame.offset) is not int:
            return lower(self._rules, frame, offset_given)
        if identity is self._rules and frame.space is HOST and frame.n_q <= 2**14:
            return _lower_numbers(self._rules, frame, offset_given)
        device, stream = frame.space.device, None
        if device is not None and device.type == "cuda":
            # A graph would read cached spans after they are freed, and fills its own only when it
            # is replayed. Another stream would not wait for them to be written.
            if tracing.is_capturing(device):
                return lower(self._rules, frame, offset_given)
            stream = frame.space.xp.cuda.current_stream(device)
        key, last = (frame, offset_given, stream), self._last_lowering
        if last is None or last[0] != key:
            last = self._last_lowering = key, lower(self._rules, frame, offset_given)
        return last[1]


# A mask of numbers alone, such as causal(), is often constructed again for each call. Long
# spans are not kept, since they would outlive the mask.
_lower_numbers = lru_cache(maxsize=8)(lower)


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


def _as_tuple(rule: Rule) -> tuple[Any, ...]:
    """A lambda or a local function cannot be saved by name, so its graph is."""
    if "<" in getattr(rule.function, "__qualname__", ""):
        rule = rule.traced()
    function = tuple(rule.function) if isinstance(rule.function, Traced) else rule.function
    return rule.kind, rule.numbers, rule.arrays, function


def _from_tuple(saved: tuple[Any, ...]) -> Rule:
    kind, numbers, given, function = saved
    return Rule(kind, numbers, given, Traced(*function) if type(function) is tuple else function)


def _refuse_missing_axes(rules: list[Rule], shape: tuple[int, ...], given: dict[str, Any]) -> None:
    """A function of `b` or `h` has a result for each, and nothing says how many there are."""
    graphs = [rule.function.graph for rule in rules if rule.function is not None]
    read = {graph[i].op for graph in graphs for node in graph for i in node.args}
    sizes = dict(zip(("batch", "heads"), (1, 1, *shape)[-4:-2], strict=True))
    for index, axis in ("b", "batch"), ("h", "heads"):
        if index in read and given[axis] is None and sizes[axis] == 1:
            raise ValueError(f"this custom mask depends on {index}, so to_array needs {axis}=")
