"""Calls with few queries, where checking and planning would take much of the time.

A call with the shapes, strides and options of an earlier one is valid if that one was, and differs
only in its addresses. So the earlier one's launch is kept, and run again.
"""

from operator import attrgetter
from typing import Any, NamedTuple

from headwise.backends.cpu import backward_pass, forward_pass, isa, threads
from headwise.core import arrays, problem
from headwise.core.arrays import Array
from headwise.core.problem import Options
from headwise.masks import Mask

_MOST_KEPT = 64
_MOST_QUERIES = 256
_PLAIN_NUMBERS = int, float, type(None)


class _Kept(NamedTuple):
    launch: forward_pass.Launch
    shape: tuple[int, ...]
    out_is_like_q: bool
    mask: Mask | None  # its id may be in the key


_kept: dict[Any, _Kept] = {}


def attention(q: Array, k: Array, v: Array, options: Options) -> Array:
    """The output alone, for inputs on the CPU that have passed `problem.take_inputs`."""
    key = _key(q, k, v, options)
    kept = _kept.get(key)
    if kept is None or kept.launch.threads != threads.worth(kept.launch.work):
        call = problem.build(q, k, v, options)
        if key is None or call.sizes.n_q > _MOST_QUERIES or 0 in call.sizes.rows:
            return backward_pass.forward(call, with_stats=False)[0]
        out = arrays.empty_heads(q, call.sizes.out, arrays.accumulation_type(q))
        like_q = all(of(out) == of(q) for of in (attrgetter("dtype", "shape"), arrays.strides))
        launch = forward_pass.plan(call, out, None, training=False)
        if len(_kept) >= _MOST_KEPT:
            _kept.clear()
        kept = _kept[key] = _Kept(launch, call.sizes.out, like_q, options.mask)
    elif kept.out_is_like_q:
        out = arrays.library(q).empty_like(q)
    else:
        out = arrays.empty_heads(q, kept.shape, arrays.accumulation_type(q))
    kept.launch.run(q, k, v, out)
    return out if kept.out_is_like_q else arrays.cast(out, q.dtype)


def _key(q: Array, k: Array, v: Array, options: Options) -> Any:
    """All that the record depends on, or None if that includes the values of an array."""
    mask, offset, bias, scale, softcap, alibi, sinks, dropout, _ = options
    if not (
        bias is alibi is sinks is softcap is None
        and type(dropout) is float
        and not dropout
        and type(scale) in _PLAIN_NUMBERS
        and (offset is None or type(offset) is int)
    ):
        return None
    if mask is not None:
        mask = mask._identity() if isinstance(mask, Mask) else None
        if mask is None:
            return None
    steps = arrays.strides
    layout = q.shape, k.shape, v.shape, steps(q), steps(k), steps(v)
    return type(q), q.dtype, layout, mask, offset, scale, isa.current().name
