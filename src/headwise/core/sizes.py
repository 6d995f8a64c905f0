"""The sizes of a call, from the shapes of q, k and v."""

import math
from typing import NamedTuple

from headwise.core.errors import ShapeError, TooLarge

MAX_TOKENS = 2**31 - 1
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
        """Query heads per KV head, as in GQA."""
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


def measure(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> Sizes:
    try:
        return _measure(q, k, v)
    except ShapeError as error:
        values = "" if v == k else f", v {tuple(v)}"
        raise type(error)(f"{error}. Got q {tuple(q)}, k {tuple(k)}{values}") from None


def _measure(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> Sizes:
    layout = "The layout is (..., heads, tokens, head size), as split_heads returns it"
    for name, shape in ("q", q), ("k", k), ("v", v):
        if len(shape) < 2:
            raise ShapeError(f"{name} needs at least two axes. {layout}")
    heads, n_q, d_k = (1, *q)[-3:]
    kv_heads, n_k, key_size = (1, *k)[-3:]
    v_heads, n_v, d_v = (1, *v)[-3:]
    if key_size != d_k:
        raise ShapeError(
            f"q has head size {d_k} on its last axis but k has {key_size}; they must be equal. "
            "Do not transpose k"
        )
    if n_v != n_k:
        raise ShapeError(f"k has {n_k} tokens on axis -2 but v has {n_v}; they must be equal")
    if v_heads != kv_heads:
        raise ShapeError(f"k has {kv_heads} heads on axis -3 but v has {v_heads}. {layout}")
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads != 0):
        raise ShapeError(
            f"q has {heads} heads on axis -3, which is not a multiple of k's {kv_heads}. {layout}"
        )
    if d_k > MAX_HEAD_SIZE or d_v > MAX_HEAD_SIZE:
        raise TooLarge(f"head size {max(d_k, d_v)} exceeds the limit of {MAX_HEAD_SIZE}. {layout}")
    if n_q > MAX_TOKENS or n_k > MAX_TOKENS:
        raise TooLarge(f"{max(n_q, n_k)} tokens exceed the limit of {MAX_TOKENS}")
    sizes = Sizes(_broadcast_lead(q[:-3], k[:-3], v[:-3]), heads, kv_heads, n_q, n_k, d_k, d_v)
    if math.prod(sizes.rows) * (d_v + 2) > MAX_ELEMENTS:
        raise TooLarge(f"an output of shape {sizes.out} exceeds the limit of 2**40 elements")
    return sizes


def _broadcast_lead(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    if rank > MAX_LEADING_AXES:
        raise TooLarge(f"{rank} axes before the heads exceed the limit of {MAX_LEADING_AXES}")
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
