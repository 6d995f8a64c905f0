"""The layer's linear projections: plan the launch, and run it."""

import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from headwise.backends.cpu import isa, schedule, threads
from headwise.backends.cpu.abi import LinearArgs, Projection
from headwise.backends.cpu.jit import disk_cache
from headwise.backends.cpu.operands import address, layout
from headwise.core.arrays import Array, name_of, strides

_set_word = struct.Struct("Q").pack_into
_SLOTS = [getattr(LinearArgs, name).offset for name in ("first", "second", "third")]
_X, _NEEDED = LinearArgs.x.offset, vars(Projection)["needed"].offset
_WEIGHT, _BIAS, _OUT = Projection.weight.offset, Projection.bias.offset, Projection.out.offset


class Linear(NamedTuple):
    """x @ weight.T + bias, or only `features` of its outputs, from `first` on."""

    weight: Array  # (out, in)
    bias: Array | None
    features: int
    first: int = 0


class _Plan(NamedTuple):
    args: LinearArgs
    kernel: disk_cache.Kernel
    slow: bool
    places: list[tuple[int, int, int, int]]  # extent and first byte, of each weight and bias


@cache
def beats_library(dtype: Any) -> bool:
    """Only on x86. Apple's matrix unit, AMX and the native 16-bit products are far faster."""
    features, name = isa.host_features(), name_of(dtype)
    faster = {
        "float32": (),
        "bfloat16": ("avx512bf16", "amx-bf16"),
        "float16": ("amx-fp16", "avx512fp16"),
    }
    return name in faster and {"avx2", "fma"} <= features and features.isdisjoint(faster[name])


def project(
    x: Array,
    tokens: int,
    linears: Sequence[Linear],
    outs: Sequence[Array],
    needed: Sequence[np.ndarray | None] = (),
) -> None:
    """Up to three projections of x in one launch. The weights are read in place, at each call.

    The caller has checked the shapes and dtypes. x holds `tokens` contiguous rows, and so does
    each float32 array of `outs`. A token whose flag in `needed` is False may get any finite values.
    """
    layouts, features = [], 0
    for weight, bias, n, first in linears:
        steps = None if bias is None else strides(bias)
        layouts.append((weight.shape, strides(weight), steps, n, first))
        features += n
    depth = layouts[0][0][1]
    work = (tokens + 8) * depth * features  # reading a weight counts as eight tokens
    n_threads = threads.worth(work)
    plan = _plan(x.dtype, tokens, tuple(layouts), work, n_threads, isa.current().name)
    args = LinearArgs.from_buffer_copy(plan.args)
    _set_word(args, _X, address(x, tokens * depth))
    for slot, (weight, bias, _, _), out, place in zip(_SLOTS, linears, outs, plan.places):  # noqa: B905
        _set_word(args, slot + _WEIGHT, address(weight, place[0]) + place[1])
        _set_word(args, slot + _OUT, address(out, 0))
        if bias is not None:
            _set_word(args, slot + _BIAS, address(bias, place[2]) + place[3])
    for slot, flags in zip(_SLOTS, needed):  # noqa: B905
        _set_word(args, slot + _NEEDED, 0 if flags is None else address(flags))
    threads.run(plan.kernel, args, n_threads, plan.slow)


@lru_cache(maxsize=256)
def _plan(dtype: Any, tokens: int, layouts: Any, work: int, n_threads: int, _isa: str) -> _Plan:
    depth, unit = layouts[0][0][1], dtype.itemsize if isinstance(dtype, np.dtype) else 1
    args = LinearArgs(x=layout((tokens, depth), (depth * unit, unit), dtype), tokens=tokens)
    places, contiguous = [], True
    for slot, (shape, steps, bias_steps, n, first) in zip(_SLOTS, layouts, strict=False):
        projection = Projection.from_buffer(args, slot)
        projection.weight, projection.features = layout(shape, steps, dtype), n
        projection.out = layout((tokens, n), (4 * n, 4), np.dtype(np.float32))
        if bias_steps:
            projection.bias = layout(shape[:1], bias_steps, dtype)
        weight, bias = projection.weight, projection.bias
        places.append(
            (weight.extent, first * weight.row_step, bias.extent, first * bias.column_step)
        )
        contiguous &= weight.column_step == dtype.itemsize
    jobs = schedule.plan_linear(tokens, depth, [x[3] for x in layouts], isa.current(), n_threads)
    args.depth, args.block_tokens, args.job_features = depth, jobs.block_tokens, jobs.job_features
    args.n_jobs, args.block_jobs = jobs.n_jobs, jobs.block_jobs
    args.streaming = contiguous and depth % 16 == 0 and tokens <= isa.current().few_tokens
    kernel = disk_cache.load("linear", np.empty(0, np.float32))
    return _Plan(args, kernel, work > n_threads * schedule.SLOW_WORK, places)
