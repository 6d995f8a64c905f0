"""The layer's linear projections: plan the launch, and run it."""

import struct
import sys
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


class Launch(NamedTuple):
    """Planned projections of one input, with every address left open."""

    kernel: disk_cache.Kernel
    args: LinearArgs
    threads: int
    slow: bool
    places: list[
        tuple[int, int, int, int, int]
    ]  # the slot; extent and first byte of weight and bias

    def copy(self) -> "Launch":
        return self._replace(args=LinearArgs.from_buffer_copy(self.args))

    def bind(
        self, args: LinearArgs, x: int, linears: Sequence[Linear], outs: Sequence[Array] = ()
    ) -> None:
        """Set the addresses. The weights' are read at each call, so they are never stale."""
        _set_word(args, _X, x)
        for index, (slot, weight_extent, weight_start, bias_extent, bias_start) in enumerate(
            self.places
        ):
            weight, bias, _, first = linears[index]
            if not (first and index):  # or else they are those of the packed weight before
                weights, biases = (
                    address(weight, weight_extent),
                    bias is not None and address(bias, bias_extent),
                )
            _set_word(args, slot + _WEIGHT, weights + weight_start)
            _set_word(args, slot + _BIAS, biases + bias_start)
            if outs:
                _set_word(args, slot + _OUT, address(outs[index], 0))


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
    launch = plan(x.dtype, tokens, layouts_of(linears))
    args = LinearArgs.from_buffer_copy(launch.args)
    launch.bind(args, address(x, args.x.extent), linears, outs)
    for slot, flags in zip(_SLOTS, needed, strict=False):
        _set_word(args, slot + _NEEDED, 0 if flags is None else address(flags))
    threads.run(launch.kernel, args, launch.threads, launch.slow)


def layouts_of(linears: Sequence[Linear]) -> tuple[Any, ...]:
    """All that a plan takes from them."""
    steps = (
        strides if isinstance(linears[0].weight, np.ndarray) else sys.modules["torch"].Tensor.stride
    )
    return tuple([(w.shape, steps(w), b is not None and steps(b), n, i) for w, b, n, i in linears])


def plan(dtype: Any, tokens: int, layouts: Any) -> Launch:
    return _plan(dtype, tokens, layouts, threads.available(), isa.current().name)


@lru_cache(maxsize=256)
def _plan(dtype: Any, tokens: int, layouts: Any, _threads: int, _isa: str) -> Launch:
    work = (tokens + 8) * layouts[0][0][1] * sum(x[3] for x in layouts)  # a read counts as 8 tokens
    n_threads = threads.worth(work)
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
            (slot, weight.extent, first * weight.row_step, bias.extent, first * bias.column_step)
        )
        contiguous &= weight.column_step == dtype.itemsize
    jobs = schedule.plan_linear(tokens, depth, [x[3] for x in layouts], isa.current(), n_threads)
    args.depth, args.block_tokens, args.job_features = depth, jobs.block_tokens, jobs.job_features
    args.n_jobs, args.block_jobs, args.whole_blocks = (
        jobs.n_jobs,
        jobs.block_jobs,
        jobs.whole_blocks,
    )
    args.streaming = contiguous and depth % 16 == 0 and tokens <= isa.current().few_tokens
    kernel = disk_cache.load("linear", np.empty(0, np.float32))
    return Launch(kernel, args, n_threads, work > n_threads * schedule.SLOW_WORK, places)
