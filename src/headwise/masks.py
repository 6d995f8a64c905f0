"""Which keys each query sees. True means visible.

Masks combine with `&` and `|`, also with boolean arrays. None of them is expanded to n x n.

>>> (causal() | prefix(2)).to_array(4, 4).astype(int)
array([[1, 1, 0, 0],
       [1, 1, 0, 0],
       [1, 1, 1, 0],
       [1, 1, 1, 1]])
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from headwise.core import arrays, errors, tracing
from headwise.core.mask import Mask
from headwise.core.spans import UNBOUNDED, Rule

__all__ = [
    "Mask",
    "causal",
    "custom",
    "documents",
    "lengths",
    "packed",
    "padding",
    "prefix",
    "window",
]


def causal() -> Mask:
    """key <= position."""
    return window(None, 0)


def window(left: int | None, right: int | None) -> Mask:
    """position - left <= key <= position + right. None is unbounded.

    >>> window(1, 0).to_array(3, 3).astype(int)
    array([[1, 0, 0],
           [1, 1, 0],
           [0, 1, 1]])
    """
    return _single("window", numbers=(_reach("left", left), _reach("right", right)))


def lengths(lengths: Any) -> Mask:
    """key < its batch entry's length."""
    return _single("lengths", lengths)


def padding(attention_mask: Any) -> Mask:
    """A tokenizer's (batch, n_k) array of 0 and 1, padded left, right or with holes."""
    return _single("padding", attention_mask)


def documents(ids: Any) -> Mask:
    """ids[key] == ids[position], for ids of shape (n_k,) or (batch, n_k)."""
    return _single("documents", ids)


def packed(cu_q: Any, cu_k: Any = None, causal: bool = False) -> Mask:
    """Sequences laid end to end, given by cumulative lengths such as [0, 3, 8].

    `causal` is aligned bottom-right within each sequence.
    """
    boundaries = (cu_q,) if cu_k is None else (cu_q, cu_k)
    return _single("packed", *boundaries, numbers=(1 if causal else 0,))


def prefix(n: Any) -> Mask:
    """key < n, as in `causal() | prefix(4)`. A number, or one for each batch entry."""
    if isinstance(n, int):  # as a number, it stays symbolic under torch.compile
        return _single("prefix", numbers=(n,))
    return _single("prefix", n)


def custom(function: Callable[..., Any]) -> Mask:
    """function(b, h, q_idx, kv_idx), written with torch operations. `q_idx` is the position.

    The values that it captures are read at each call of `attention`.

    >>> custom(lambda b, h, q_idx, kv_idx: (q_idx - kv_idx) % 2 == 0).to_array(2, 4).astype(int)
    array([[1, 0, 1, 0],
           [0, 1, 0, 1]])
    """
    if not callable(function):
        raise TypeError(
            f"masks.custom takes a function of (b, h, q_idx, kv_idx), not {type(function).__name__}"
        )
    return Mask(((Rule("custom", (), (), function),),))


def _single(kind: str, *given: Any, numbers: tuple[int, ...] = ()) -> Mask:
    given = tuple([tracing.as_tensor(x) for x in given])
    try:
        copies = tuple([_copy(x) for x in given])
    except ValueError as error:
        raise errors.ShapeError(
            f"the rows given to masks.{kind} differ in length; pad them to the longest"
        ) from error
    return Mask(((Rule(kind, numbers, copies),),))


def _copy(x: Any) -> Any:
    return arrays.in_storage(x).detach().clone() if arrays.is_tensor(x) else np.array(x)


def _reach(side: str, bound: int | None) -> int:
    if bound is None:
        return UNBOUNDED
    name = f"masks.window's {side}"
    reach = arrays.as_int(name, tracing.constant(name, bound))
    if reach < 0:
        raise ValueError(f"{name} must not be negative, got {reach}; None means unbounded")
    return min(reach, UNBOUNDED)


def __dir__() -> list[str]:
    return __all__
