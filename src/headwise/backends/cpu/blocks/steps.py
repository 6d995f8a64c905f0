"""The steps of the linear and rowwise kernels. Kernels check no bounds, so these check shapes."""

import math
from typing import Any, NamedTuple

import numpy as np

from headwise.backends.cpu import isa, schedule, threads
from headwise.backends.cpu.blocks import abi
from headwise.backends.cpu.blocks.abi import LinearArgs, RowwiseArgs
from headwise.backends.cpu.operands import Buffer, address
from headwise.backends.cpu.plan import Step
from headwise.core.blocks import Activation, Linear, Norm
from headwise.core.errors import Unsupported

_ACTIVATIONS = {
    None: abi.IDENTITY,
    "relu": abi.RELU,
    "gelu": abi.GELU,
    "gelu_tanh": abi.GELU_TANH,
    "silu": abi.SILU,
    "quick_gelu": abi.QUICK_GELU,
}
_NORMS = {"none": abi.NO_NORM, "layer": abi.LAYER_NORM, "rms": abi.RMS_NORM}
_READ_WORK = 8  # reading a weight from memory takes as long as this many tokens' multiply-adds
_ROWWISE_WORK = 16  # multiply-adds for each element
_JOB_ELEMENTS = 2**13
_L3_BYTES = 2**25


class Product(NamedTuple):
    """out = activation(linear(x)), and then plus `residual` or times `gate`."""

    linear: Linear
    out: Buffer
    activation: Activation | None = None
    residual: Buffer | None = None
    gate: Buffer | None = None


def require(condition: bool) -> None:
    if not condition:
        raise Unsupported("weights whose shapes do not fit the input, or each other")


def matrix(linear: Linear) -> Buffer:
    """Its own rows of the weight, as (out, in)."""
    w = linear.weight
    require(w.ndim == 2)
    if linear.transposed:
        w = w._replace(shape=w.shape[::-1], strides=w.strides[::-1])
    stop = w.shape[0] if linear.stop is None else linear.stop
    require(0 <= linear.first < stop <= w.shape[0] and w.shape[1] > 0)
    require(linear.bias is None or linear.bias.shape == w.shape[:1])
    return w.narrow(0, linear.first, stop)


def linear_step(
    x: Buffer, products: list[Product], listed: np.ndarray | None, in_model: bool = False
) -> Step:
    """x and the outputs are (batch, tokens, width), with evenly spaced rows.

    With `listed`, only those rows of the whole batch are read and written. `in_model` says that
    other blocks' weights are read before these are again.
    """
    args, matrices = LinearArgs(), [matrix(product.linear) for product in products]
    tokens, depth = math.prod(x.shape[:2]) if listed is None else len(listed), x.shape[2]
    features = [w.shape[0] for w in matrices]
    work = (tokens + _READ_WORK) * depth * sum(features)
    n_threads, width = threads.worth(work), isa.current()
    step = Step("linear", "float32", args, work, work > n_threads * schedule.SLOW_WORK)
    _list_tokens(step, listed)
    step.bind(args.x, _as_rows(x))
    for field, product, w in zip((args.first, args.second, args.third), products, matrices):  # noqa: B905
        linear, other = product.linear, product.residual or product.gate
        require(w.shape[1] == depth and product.out.shape == (*x.shape[:2], w.shape[0]))
        field.features, field.activation = w.shape[0], _ACTIVATIONS[product.activation]
        step.bind(field.weight, w)
        step.bind(field.out, _as_rows(product.out))
        if linear.bias is not None:
            step.bind(field.bias, linear.bias.narrow(0, linear.first, linear.first + w.shape[0]))
        if other is not None:
            require(other.shape == product.out.shape)
            require(product.gate is None or len(set(features)) == 1)
            step.bind(field.other, _as_rows(other))
            field.combine = abi.ADD if product.residual else abi.MULTIPLY

    can_stream = depth % 16 == 0 and all(map(_streams, matrices))
    by_rows = all(w.strides[1] == w.dtype.itemsize for w in matrices)
    widened = matrices[0].dtype.itemsize < 4
    args.streaming = can_stream and schedule.streams_faster(tokens, width, by_rows, widened)
    jobs = schedule.plan_linear(tokens, sum(features), width, n_threads, bool(args.streaming))
    args.tapered, args.unit = True, 16 if args.streaming else math.lcm(6, width.register_bytes // 4)
    if args.streaming and matrices[0].strides[0] < matrices[0].strides[1]:
        # Stored as (in, out), a share is a short run in each row. The fewest give the longest runs.
        jobs, args.tapered = jobs._replace(parts=n_threads), False
    # On Intel's CPUs a non-temporal prefetch fills only the L1 cache, and so gets less bandwidth.
    is_large = depth * sum(features) * matrices[0].dtype.itemsize > _L3_BYTES
    args.read_once = (in_model or is_large) and isa.host().vendor == "amd"
    args.tokens, args.depth, args.n_projections = tokens, depth, len(products)
    args.block_tokens, args.whole_blocks = jobs.block_tokens, jobs.whole_blocks
    args.parts, args.n_jobs = jobs.parts, jobs.n_jobs
    return step


def rowwise_step(
    x: Buffer,
    out: Buffer,
    listed: np.ndarray | None,
    norm: Norm | None = None,
    *,
    rope: tuple[Buffer, Buffer] | None = None,
    residual: Buffer | None = None,
    limit: float = 0.0,
) -> Step:
    """The arrays are (batch, tokens, width), or all (batch, heads, tokens, size)."""
    batch, heads, n, size = _with_heads(x).shape
    require(out.shape == x.shape and (size == 1 or out.strides[-1] == out.dtype.itemsize))
    require(residual is None or residual.shape == x.shape)
    tokens = batch * n if listed is None else len(listed)
    args = RowwiseArgs(tokens=tokens, entry_tokens=n, heads=heads, size=size, limit=limit)
    args.job_tokens = max(1, _JOB_ELEMENTS // (heads * size))
    args.n_jobs = -(-tokens // args.job_tokens)
    step = Step("rowwise", "float32", args, _ROWWISE_WORK * tokens * heads * size)
    _list_tokens(step, listed)
    for field, array in (args.x, x), (args.out, out), (args.residual, residual):
        step.bind(field, array and _with_heads(array))
    if norm is not None:
        require(all(x is None or x.shape == (size,) for x in (norm.weight, norm.bias)))
        args.norm, args.eps, args.weight_offset = _NORMS[norm.kind], norm.eps, norm.weight_offset
        step.bind(args.weight, norm.weight)
        step.bind(args.bias, norm.bias)
    if rope is not None:
        cos, sin = rope
        args.rotary_size = rotary_size = cos.shape[-1]
        fits = cos.shape in ((batch, n, rotary_size), (1, n, rotary_size))
        require(fits and sin.shape == cos.shape and rotary_size % 2 == 0 and rotary_size <= size)
        step.bind(args.cos, _with_heads(cos))
        step.bind(args.sin, _with_heads(sin))
    return step


def has_even_rows(x: Buffer) -> bool:
    """Whether the tokens of a whole batch are evenly spaced, as the linear kernel takes them."""
    batch, n, _ = x.shape
    return batch == 1 or n == 1 or x.strides[0] == n * x.strides[1]


def _as_rows(x: Buffer) -> Buffer:
    batch, n, width = x.shape
    require(has_even_rows(x))
    return x._replace(
        shape=(batch * n, width), strides=(x.strides[0 if n == 1 else 1], x.strides[2])
    )


def _with_heads(x: Buffer) -> Buffer:
    if x.ndim == 4:
        return x
    (batch, n, width), (entry, token, feature) = x.shape, x.strides
    return x._replace(shape=(batch, 1, n, width), strides=(entry, 0, token, feature))


def _streams(w: Buffer) -> bool:
    """Whether one of the micro-kernels for few tokens can read it."""
    size = w.dtype.itemsize
    return w.strides[1] == size or (w.strides[0] == size and w.shape[0] % 16 == 0)


def _list_tokens(step: Step, listed: np.ndarray | None) -> None:
    if listed is not None:
        args: Any = step.args
        args.token_list = address(listed)
        step.referenced.append(listed)
