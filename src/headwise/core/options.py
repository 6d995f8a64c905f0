"""The options of a call, each declared once.

A score option names its check in its annotation. Validation, slicing, the launch cache, the custom
op's schema and both backends' kernel arguments are all derived from `SCORE_OPTIONS`.
"""

import math
import secrets
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_type_hints

from headwise.core import spans
from headwise.core.arrays import Array, accumulation_bytes, as_floats, as_int
from headwise.core.errors import ShapeError
from headwise.core.spans import Frame

_FLOAT32_TINY, _FLOAT32_MAX = 2.0**-126, (2 - 2.0**-23) * 2.0**127


class ScoreOption(NamedTuple):
    check: Callable[[str, Any, Frame], Any]  # returns the value as the kernels take it
    is_array: bool = False  # of any float dtype, broadcast against the scores; or else one float
    has_gradient: bool = False


def finite_number(name: str, value: Any, _frame: Frame | None = None) -> float:
    is_number = hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0
    if not is_number or value is True:
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{name} must be finite, not {number}")
    return number


def _positive(name: str, value: Any, _frame: Frame) -> float:
    number = finite_number(name, value)
    if not 1e-30 < number < 1e30:
        raise ValueError(
            f"{name} must be positive (1e-30 to 1e30), not {number}; None turns it off"
        )
    return number


def _per_score(name: str, values: Any, frame: Frame) -> Array:
    x = frame.space.share(name, as_floats(name, values))
    spans.check_broadcast(name, x.shape, frame.scores)
    return spans.fit_rank(x, frame.scores)


def _per_head(name: str, values: Any, frame: Frame) -> Array:
    x, heads = as_floats(name, values), frame.scores[-3]
    if x.ndim > 2 or (1, *x.shape)[-1] != heads:
        raise ShapeError(
            f"{name} has shape {tuple(x.shape)} but q has {heads} heads; it needs one number per "
            f"head: ({heads},) or (batch, {heads})"
        )
    return _per_score(name, x[..., None, None], frame)


class Options(NamedTuple):
    """The options of `attention`. None turns one off. Saved files hold them by position."""

    mask: Any = None
    offset: Any = None
    bias: Annotated[Any, ScoreOption(_per_score, is_array=True, has_gradient=True)] = None
    scale: Annotated[Any, ScoreOption(finite_number)] = None
    softcap: Annotated[Any, ScoreOption(_positive)] = None
    alibi: Annotated[Any, ScoreOption(_per_head, is_array=True)] = None
    sinks: Annotated[Any, ScoreOption(_per_head, is_array=True, has_gradient=True)] = None
    dropout: Any = 0.0
    seed: Any = None
    score_mod: Any = None  # the user's function, or a Traced

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> "Options":
        """Those of a function's arguments that are options."""
        return cls(**{name: arguments[name] for name in cls._fields if name in arguments})


SCORE_OPTIONS: dict[str, ScoreOption] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
    if hint is not Any
}


def validate(given: Options, frame: Frame, q: Array) -> Options:
    """The options as the kernels take them, with defaults filled in. The mask is lowered apart."""
    checked = {"scale": 1 / math.sqrt(q.shape[-1] or 1)}
    for name, option in SCORE_OPTIONS.items():
        if (value := getattr(given, name)) is not None:
            checked[name] = option.check(name, value, frame)
    scale = checked["scale"]
    if scale and not _FLOAT32_TINY <= abs(scale) <= _FLOAT32_MAX and accumulation_bytes(q) == 4:
        raise ValueError(f"scale is {scale}, which float32 cannot hold; use float64 inputs")
    dropout, seed = dropout_rate(given.dropout), 0
    if dropout:
        seed = secrets.randbits(64) if given.seed is None else as_int("seed", given.seed)
    return Options(offset=frame.offset, dropout=dropout, seed=seed % 2**64, **checked)


def dropout_rate(dropout: Any) -> float:
    rate = dropout if type(dropout) is float else finite_number("dropout", dropout)
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout must be a probability, from 0 to 1, not {rate}")
    return rate
