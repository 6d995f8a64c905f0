"""One validated call, as plain data. Kernels check no bounds, so everything is checked here."""

import math
import secrets
from functools import lru_cache
from typing import Any, NamedTuple

from headwise import masks
from headwise.core import spans
from headwise.core.arrays import HOST, Array, Space, as_floats, is_tensor, type_name, whole_number
from headwise.core.errors import ShapeError
from headwise.core.spans import MAX_TOKENS, Term

MAX_HEAD_SIZE = 1024
MAX_LEADING_AXES = 8
MAX_ELEMENTS = 2**40


class Sizes(NamedTuple):
    lead: tuple[int, ...]  # the broadcast axes before the heads; the last is the batch
    heads: int
    kv_heads: int
    n_q: int
    n_k: int
    d_k: int
    d_v: int

    @property
    def group(self) -> int:
        """How many query heads read each key head."""
        return self.heads // self.kv_heads if self.kv_heads else 1

    @property
    def rows(self) -> tuple[int, ...]:
        return *self.lead, self.heads, self.n_q

    @property
    def scores(self) -> tuple[int, ...]:
        return *self.lead, self.heads, self.n_q, self.n_k

    @property
    def out(self) -> tuple[int, ...]:
        return *self.lead, self.heads, self.n_q, self.d_v


class Options(NamedTuple):
    """The options of `attention`, as the user gave them."""

    mask: Any = None
    offset: Any = None
    bias: Any = None
    scale: Any = None
    softcap: Any = None
    alibi: Any = None
    sinks: Any = None
    dropout: Any = 0.0
    seed: Any = None


class Problem(NamedTuple):
    """Every array after `v` broadcasts against the scores, (..., heads, n_q, n_k)."""

    sizes: Sizes
    q: Array  # (..., heads, n_q, d_k); leading axes may be missing or of size 1
    k: Array  # (..., kv_heads, n_k, d_k)
    v: Array  # (..., kv_heads, n_k, d_v)
    terms: tuple[Term, ...]  # the mask; none means that every key is visible
    offset: int | Array  # an array is int64, (1, 1) or (batch, 1, 1, 1)
    scale: float
    softcap: float  # 0 means none
    bias: Array | None  # of any float type, as are the next two
    alibi: Array | None  # ([batch,] heads, 1, 1)
    sinks: Array | None  # ([batch,] heads, 1, 1)
    dropout: float
    seed: int  # in [0, 2**64)
    origin: tuple[int, int] = (0, 0)  # the first query and key of a slice, for dropout's pattern


def take_inputs(**given: Any) -> list[Array]:
    """q, k and perhaps v, as float arrays of one library, type and device."""
    inputs = [as_floats(name, x) for name, x in given.items()]
    q = inputs[0]
    for name, x in zip(given, inputs, strict=True):
        if is_tensor(x) != is_tensor(q):
            raise TypeError(f"q and {name} mix a torch tensor and a NumPy array; give one kind")
        if x.dtype != q.dtype:
            raise TypeError(f"q is {type_name(q)} but {name} is {type_name(x)}; give one type")
        if is_tensor(x) and x.device != q.device:
            raise ValueError(f"q is on {q.device} but {name} is on {x.device}; give one device")
    return inputs


def build(q: Array, k: Array, v: Array, options: Options, space: Space = HOST) -> Problem:
    """Validate and lower a call on arrays that `take_inputs` has passed."""
    sizes = _measure_cached(q.shape, k.shape, v.shape)
    mask, offset, bias, scale, softcap, alibi, sinks, dropout, seed = options
    frame = spans.place(sizes.scores, offset, space)
    if bias is not None:
        bias = _floats_in(space, "bias", bias)
        spans.check_broadcast("bias", bias.shape, frame.scores)
        bias = spans.fit_rank(bias, frame.scores)
    dropout = dropout_rate(dropout)
    return Problem(
        sizes,
        q if q.ndim > 2 else q[None],
        k if k.ndim > 2 else k[None],
        v if v.ndim > 2 else v[None],
        () if mask is None else masks._as_mask(mask)._lower(frame, offset is not None),
        frame.offset,
        1 / math.sqrt(sizes.d_k or 1) if scale is None else _finite("scale", scale),
        0.0 if softcap is None else _positive_cap(softcap),
        bias,
        None if alibi is None else _per_head("alibi", alibi, frame),
        None if sinks is None else _per_head("sinks", sinks, frame),
        dropout,
        _settle_seed(seed) if dropout else 0,
    )


def measure(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> Sizes:
    """The sizes of a call, from the shapes of its inputs."""
    try:
        return _measure(q, k, v)
    except ShapeError as error:
        values = "" if v == k else f", v {tuple(v)}"
        raise ShapeError(f"{error}. Got q {tuple(q)}, k {tuple(k)}{values}") from None


_measure_cached = lru_cache(maxsize=256)(measure)


def _measure(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> Sizes:
    for name, shape in ("q", q), ("k", k), ("v", v):
        if len(shape) < 2:
            raise ShapeError(f"{name} needs two axes or more: (..., heads, tokens, head size)")
    heads, n_q, d_k = (1, *q)[-3:]
    kv_heads, n_k, key_size = (1, *k)[-3:]
    v_heads, n_v, d_v = (1, *v)[-3:]
    layout = "The layout is (..., heads, tokens, head size); split_heads makes it"
    if key_size != d_k:
        raise ShapeError(
            f"q has head size {d_k} on its last axis but k has {key_size}; a query and a key "
            "must be equally long. Give k untransposed"
        )
    if n_v != n_k:
        raise ShapeError(
            f"k has {n_k} tokens on axis -2 but v has {n_v}; give one value for each key"
        )
    if v_heads != kv_heads:
        raise ShapeError(f"k has {kv_heads} heads on axis -3 but v has {v_heads}. {layout}")
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads != 0):
        raise ShapeError(
            f"q has {heads} heads on axis -3, which is not a multiple of k's {kv_heads}. {layout}"
        )
    if d_k > MAX_HEAD_SIZE or d_v > MAX_HEAD_SIZE:
        raise ShapeError(
            f"head size {max(d_k, d_v)} is past the limit of {MAX_HEAD_SIZE}. {layout}"
        )
    if n_q > MAX_TOKENS or n_k > MAX_TOKENS:
        raise ShapeError(f"{max(n_q, n_k)} tokens are past the limit of {MAX_TOKENS}")
    sizes = Sizes(_broadcast_lead(q[:-3], k[:-3], v[:-3]), heads, kv_heads, n_q, n_k, d_k, d_v)
    if math.prod(sizes.rows) * (d_v + 2) > MAX_ELEMENTS:
        raise ShapeError(f"an output of shape {sizes.out} is past the limit of 2**40 elements")
    return sizes


def _broadcast_lead(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    if rank > MAX_LEADING_AXES:
        raise ShapeError(f"{rank} axes before the heads are past the limit of {MAX_LEADING_AXES}")
    lead = [1] * rank
    for name, shape in zip("qkv", shapes, strict=True):
        for axis in range(-len(shape), 0):
            if lead[axis] == 1:
                lead[axis] = shape[axis]
            elif shape[axis] != 1 and shape[axis] != lead[axis]:
                raise ShapeError(
                    f"{name} has size {shape[axis]} on axis {axis - 3}, where another input has "
                    f"{lead[axis]}; batch axes must be equal, or 1"
                )
    return tuple(lead)


def dropout_rate(dropout: Any) -> float:
    rate = dropout if type(dropout) is float else _finite("dropout", dropout)
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout is a probability, from 0 to 1, not {rate}")
    return rate


def _settle_seed(seed: Any) -> int:
    return secrets.randbits(64) if seed is None else whole_number("seed", seed) % 2**64


def _finite(name: str, value: Any) -> float:
    is_number = hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0
    if not is_number or value is True:
        raise TypeError(f"{name} must be one number, not {value!r}")
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{name} must be finite, not {number}")
    return number


def _positive_cap(softcap: Any) -> float:
    cap = _finite("softcap", softcap)
    if not 1e-30 < cap < 1e30:
        raise ValueError(f"softcap must be positive (1e-30 to 1e30), not {cap}; None means no cap")
    return cap


def _floats_in(space: Space, name: str, x: Any) -> Array:
    x = as_floats(name, x)
    if is_tensor(x) and x.is_cpu and space.device is None:
        return x.to_dense().resolve_neg()  # the CPU kernels read it in place, bfloat16 too
    return space.take(name, x)


def _per_head(name: str, values: Any, frame: spans.Frame) -> Array:
    x, heads = _floats_in(frame.space, name, values), frame.scores[-3]
    if x.ndim > 2 or (1, *x.shape)[-1] != heads:
        raise ShapeError(
            f"{name} has shape {tuple(x.shape)} but q has {heads} heads; give one number for "
            f"each: ({heads},) or (batch, {heads})"
        )
    x = x.reshape(*x.shape, 1, 1)
    spans.check_broadcast(name, x.shape, frame.scores)
    return spans.fit_rank(x, frame.scores)
