"""The arguments of the kernels that run a layer's or a block's steps other than attention.

Both work on the rows of arrays that have a row for each token. With a `token_list`, the address of
an int64 for each of `tokens`, only those rows are read and written.
"""

from ..abi import KernelArgs, Operand, Struct, struct

IDENTITY, RELU, GELU, GELU_TANH, SILU, QUICK_GELU = range(6)
STORE, ADD, MULTIPLY = range(3)
NO_NORM, LAYER_NORM, RMS_NORM = range(3)


@struct
class Projection(Struct):
    """activation(x @ weight.T + bias), for the x of the LinearArgs that it is part of."""

    weight: Operand  # (features, depth)
    bias: Operand
    out: Operand  # (tokens, features), in the kernel's dtype and with contiguous rows
    other: Operand  # likewise: the residual to ADD, or the gate to MULTIPLY by. It may be `out`
    combine: int
    activation: int
    features: int


@struct
class LinearArgs(KernelArgs):
    """A job is a block of tokens, and the same share of each projection's features in turn."""

    x: Operand  # (tokens, depth)
    token_list: int
    tokens: int
    depth: int
    block_tokens: int
    whole_blocks: int  # the first blocks are one job each, so that only one thread packs them
    parts: int  # how many jobs each later block has
    tapered: int  # whether a block's later shares are smaller, so that the threads end together
    unit: int  # shares are multiples of this many features
    streaming: int  # whether there are too few tokens to fill a tile's lanes
    read_once: int  # whether streamed weights would leave the cache before their next use anyway
    n_projections: int
    first: Projection
    second: Projection
    third: Projection


@struct
class RowwiseArgs(KernelArgs):
    """out = RoPE(norm(x) * (weight_offset + weight) + bias) + residual. Each part is optional."""

    x: Operand  # (batch, heads, tokens, size), as are the next two
    residual: Operand
    out: Operand  # with contiguous rows
    weight: Operand  # (size,), as is the bias
    bias: Operand
    cos: Operand  # (batch, 1, tokens, rotary_size), as is sin
    sin: Operand
    token_list: int
    tokens: int  # of the whole batch
    entry_tokens: int
    job_tokens: int
    heads: int
    size: int
    rotary_size: int
    norm: int
    eps: float
    weight_offset: float
    limit: float  # the result is clamped to plus or minus this, unless it is 0
