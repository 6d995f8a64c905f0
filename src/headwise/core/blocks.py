"""A multi-head layer or a whole transformer block, and one call of it, as plain data.

A block is attention with the norms, residuals and feed-forward around it. The records name the
model's own arrays, which the kernels read in place at each call.
"""

from typing import Any, Literal, NamedTuple

from headwise.core.arrays import Array
from headwise.core.options import Options

Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "quick_gelu"]


class Linear(NamedTuple):
    """x @ weight.T + bias. One that is part of a packed weight has some of its outputs."""

    weight: Array  # (out, in)
    bias: Array | None = None
    first: int = 0
    stop: int | None = None
    transposed: bool = False  # the weight is stored as (in, out)

    def split(self, *sizes: int) -> list["Linear"]:
        """The projections that a packed one holds, with these numbers of outputs."""
        parts, first = [], self.first
        for size in sizes:
            parts.append(Linear(self.weight, self.bias, first, first + size, self.transposed))
            first += size
        return parts


class Norm(NamedTuple):
    """norm(x) * (weight_offset + weight) + bias, along the last axis."""

    kind: Literal["layer", "rms", "none"]  # "none" only scales, as LayerScale does
    weight: Array | None
    bias: Array | None = None
    eps: float = 0.0
    weight_offset: float = 0.0


class Attention(NamedTuple):
    """The multi-head layer. Outside a block, a projection may be any function of its input."""

    q: Any
    k: Any
    v: Any
    out: Any
    heads: int
    kv_heads: int
    q_norm: Norm | None = None  # of each head, before RoPE
    k_norm: Norm | None = None


class FeedForward(NamedTuple):
    """down(activation(up(x))), or with a gate, down(activation(gate(x)) * up(x))."""

    up: Linear
    down: Linear
    activation: Activation
    gate: Linear | None = None


class Sublayer(NamedTuple):
    """post_norm(x + branch_norm(branch(pre_norm(x))))."""

    branch: Attention | FeedForward
    pre_norm: Norm | None = None
    branch_norm: Norm | None = None
    post_norm: Norm | None = None


class Block(NamedTuple):
    sublayers: tuple[Sublayer, ...]
    limit: float = 0.0  # the output is clamped to plus or minus this, unless it is 0


class CachedKeys(NamedTuple):
    """The tokens [start, stop) of a KV cache, which has room for them."""

    keys: Array  # (batch, kv_heads, capacity, head size), as are the values
    values: Array
    start: int
    stop: int
    write_at: int | None  # where the call's own keys go. With None, it computes none


class AttentionCall(NamedTuple):
    """What one attention of a block gets at one call, besides the block's input."""

    options: Options
    rope: tuple[Array, Array] | None = None  # cos and sin, (batch or 1, tokens, rotary size)
    cache: CachedKeys | None = None
    context: tuple[Array, ...] = ()  # the input of k and v if it is not q's, or one for each
    seen_keys: Array | None = None  # NumPy (batch, n_k), and False only where no query sees one
