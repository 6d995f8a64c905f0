"""Running projections, a layer or a block: find the plan, and give it this call's addresses."""

import math
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from headwise.backends.cpu import isa, plan
from headwise.backends.cpu.blocks.outline import AttentionBuffers, Outline, projection_plan
from headwise.backends.cpu.blocks.steps import matrix, require
from headwise.backends.cpu.blocks.weights import Weights
from headwise.backends.cpu.operands import Buffer, address
from headwise.backends.cpu.plan import Plan
from headwise.core import arrays
from headwise.core.arrays import Array, extent, name_of, strides
from headwise.core.blocks import Attention, AttentionCall

# What makes the library's products of a dtype far faster than ours, on x86.
_MATRIX_UNITS = {
    "float32": (),
    "bfloat16": ("avx512bf16", "amx-bf16"),
    "float16": ("amx-fp16", "avx512fp16"),
}
_FEW_TOKENS = 16  # these are bound by memory and by Python on any CPU


class _Planned(NamedTuple):
    """What is kept for calls whose arrays have one set of layouts."""

    steps: Any  # an Outline, or for projections a Plan
    extents: list[int]  # of the call's arrays
    out_shapes: list[tuple[int, ...]]
    referenced: Sequence[Any] = ()


def multiplies_faster(dtype: Any, tokens: int) -> bool:
    return tokens <= _FEW_TOKENS or _beats_library(dtype)


@cache
def _beats_library(dtype: Any) -> bool:
    """Only on x86. Apple's matrix unit, AMX and the native 16-bit products are far faster."""
    features, units = isa.host_features(), _MATRIX_UNITS.get(name_of(dtype))
    return units is not None and {"avx2", "fma"} <= features and features.isdisjoint(units)


def project(weights: Weights, x: Array) -> list[Array]:
    """x is contiguous."""
    planned = plan.cached(plan.key(weights.layout, x.shape, x.dtype), _plan_projections, weights, x)
    outs = [arrays.empty(x, shape, x.dtype) for shape in planned.out_shapes]
    addresses = [address(out, 0) for out in outs]
    planned.steps.run(*weights.addresses, address(x, planned.extents[0]), *addresses)
    return outs


def run_block(
    weights: Weights, x: Array, calls: Sequence[AttentionCall], real: np.ndarray | None = None
) -> Array:
    given, starts, forms, attentions = [x], [0], list[Hashable](), list[Hashable]()
    for options, rope, cached, context, seen_keys in calls:
        given += *(rope or ()), *context
        starts += [0] * (len(given) - len(starts))
        appends = n_keys = None
        if cached is not None:
            keys, values, start, stop, write_at = cached
            appends, n_keys, capacity = write_at is not None, stop - start, keys.shape[-2]
            require(0 <= start <= stop <= capacity == values.shape[-2])
            given += keys, values
            starts += start, start
            if write_at is not None:
                require(0 <= write_at <= capacity - x.shape[1])
                given += keys, values
                starts += write_at, write_at
        forms.append((rope is None, len(context), appends, _as_key(seen_keys)))
        attentions.append((plan.options_key(options), n_keys))

    layouts = tuple([(array.shape, strides(array), array.dtype) for array in given])
    key = plan.key(weights.layout, layouts, tuple(forms), _as_key(real))
    planned = plan.cached(key, _outline, weights, given, calls, real)
    is_plain = all([options is not None for options, _ in attentions])  # type: ignore[misc, has-type]  # noqa: C419
    filled: Plan = plan.cached(
        (planned.steps, *attentions) if is_plain else None, planned.steps.fill, calls
    )
    out = arrays.empty(x, planned.out_shapes[0], x.dtype)
    if real is not None:
        out[...] = 0
    addresses = list(map(address, given, planned.extents))
    for index, start in enumerate(starts):
        if start:
            addresses[index] += start * given[index].itemsize * layouts[index][1][2]
    filled.run(*weights.addresses, *addresses, address(out, 0))
    return out


def _as_key(flags: np.ndarray | None) -> bytes | None:
    return None if flags is None else np.packbits(flags).tobytes()


def _contiguous(slot: int, shape: tuple[int, int, int], dtype: Any) -> Buffer:
    _, n, width = shape
    size = dtype.itemsize
    return Buffer(slot, 0, shape, (n * width * size, width * size, size), dtype)


def _plan_projections(weights: Weights, x: Array) -> _Planned:
    linears, slot = weights.layout.record, len(weights.arrays) + 1
    tokens, widths = math.prod(x.shape[:-1]), [matrix(linear).shape[0] for linear in linears]
    outs = [_contiguous(slot + i, (1, tokens, n), x.dtype) for i, n in enumerate(widths, 1)]
    made = projection_plan(linears, _contiguous(slot, (1, tokens, x.shape[-1]), x.dtype), outs)
    return _Planned(made, [math.prod(x.shape)], [(*x.shape[:-1], n) for n in widths])


def _outline(
    weights: Weights, given: list[Array], calls: Sequence[AttentionCall], real: np.ndarray | None
) -> _Planned:
    record, first_slot = weights.layout.record, len(weights.arrays) + 1
    x, *others = (Buffer.like(array, slot) for slot, array in enumerate(given, first_slot))
    batch, n, width = x.shape
    require(real is None or real.shape == (batch, n))

    def take(count: int, rank: int) -> Any:
        taken = tuple([others.pop(0) for _ in range(count)])
        require(all(buffer.ndim == rank for buffer in taken))
        return taken

    buffers = []
    for call in calls:
        rope = call.rope and take(2, 3)
        context, cached = take(len(call.context), 3), call.cache and take(2, 4)
        appended = None if call.cache is None or call.cache.write_at is None else take(2, 4)
        appended = appended and tuple([part.narrow(2, 0, n) for part in appended])
        buffers.append(AttentionBuffers(rope, context, cached, appended, call.seen_keys))
    if isinstance(record, Attention):
        width = matrix(record.out).shape[0]
    out = _contiguous(first_slot + len(given), (batch, n, width), x.dtype)
    outline = Outline(record, x, out, buffers, real)
    extents = [extent(array.shape, strides(array)) for array in given]
    return _Planned(outline, extents, [out.shape], outline.referenced)
