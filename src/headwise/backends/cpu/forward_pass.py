"""Forward: allocate the results, plan the launch, and run it."""

import math
import struct
from typing import Any, NamedTuple

import numpy as np

from headwise.backends.cpu import isa, packing, schedule, threads
from headwise.backends.cpu.abi import ForwardArgs, Params
from headwise.backends.cpu.jit import disk_cache
from headwise.backends.cpu.operands import address, layout, operand
from headwise.backends.cpu.user_functions import closures
from headwise.core import arrays
from headwise.core.arrays import Array
from headwise.core.problem import Problem
from headwise.core.sizes import Sizes
from headwise.core.spans import Term

# Setting a nested ctypes field takes three times as long, which a tiny call notices.
_set_word = struct.Struct("Q").pack_into
_Q, _K, _V = (ForwardArgs.params.offset + getattr(Params, name).offset for name in "qkv")
_OUT = ForwardArgs.out.offset


class Launch(NamedTuple):
    """A planned call. `run` repeats it on other arrays."""

    kernel: disk_cache.Kernel
    args: ForwardArgs
    sizes: Sizes
    extents: tuple[int, int, int]  # of q, k and v
    work: int
    threads: int
    slow: bool
    alive: list[Any]  # what `args` points to

    def run(self, q: Array, k: Array, v: Array, out: Array) -> None:
        """The arrays have the shapes, strides and dtypes that it was planned for."""
        args, (q_extent, k_extent, v_extent) = ForwardArgs.from_buffer_copy(self.args), self.extents
        in_numpy = type(out) is np.ndarray
        find: Any = address if in_numpy else arrays.checked_address
        _set_word(args, _Q, find(q, q_extent))
        _set_word(args, _K, find(k, k_extent))
        _set_word(args, _V, find(v, v_extent))
        _set_word(args, _OUT, address(out) if in_numpy else out.data_ptr())
        self.start(args, q)

    def start(self, args: ForwardArgs, q: Array) -> None:
        if args.splits == 1:
            threads.run(self.kernel, args, self.threads, self.slow)
            return
        partials = np.empty(args.splits * args.split_step, np.uint8)
        args.partials.address = address(partials)
        threads.run(self.kernel, args, self.threads, self.slow)
        args.next_job, args.n_jobs = 0, math.prod(self.sizes.rows)
        threads.run(disk_cache.load("combine", q), args, threads.worth(partials.size))


def forward(
    problem: Problem, *, wide: bool = False, with_stats: bool = True
) -> tuple[Array, Array]:
    sizes, q = problem.sizes, problem.q
    dtype = arrays.accumulation_dtype(q)
    out = arrays.empty_heads(q, sizes.out, dtype)
    stats = arrays.empty(q, (*sizes.rows, 2), dtype) if with_stats else None
    if 0 not in sizes.rows:
        launch = plan(problem, out, stats, training=wide)
        launch.start(launch.args, q)
        closures.check_score_mod(launch.args.params, problem)
    return out if wide else arrays.cast(out, q.dtype), stats


def plan(problem: Problem, out: Array, stats: Array | None, training: bool = False) -> Launch:
    alive: list[Any] = []
    args = ForwardArgs(out=operand(out), stats=operand(stats))
    packing.pack(args.params, problem, alive)
    return plan_jobs(args, problem.sizes, problem.terms, problem.q, alive, training)


def plan_jobs(
    args: ForwardArgs,
    sizes: Sizes,
    terms: tuple[Term, ...],
    q: Array,
    alive: list[Any],
    training: bool = False,
    row_bounds: np.ndarray | None = None,
) -> Launch:
    """Fill in the part of `args` that says how the work is divided.

    In a varlen call, `row_bounds` says where each sequence's rows begin and end.
    """
    batch = sizes if row_bounds is None else schedule.as_padded(sizes, row_bounds)
    work, itemsize = schedule.work(batch), arrays.accumulation_bytes(q)
    n_threads = threads.worth(work)
    params = args.params
    interleaved = 0 < params.k.head_step < params.k.row_step
    jobs = schedule.plan_forward(batch, isa.current(), itemsize, n_threads, training, interleaved)
    args.splits, params.job_heads, args.n_blocks = jobs.splits, jobs.job_heads, jobs.n_blocks
    if row_bounds is not None:
        alive.append(blocks := schedule.varlen_blocks(row_bounds, jobs.block_rows))
        args.blocks, args.n_blocks = address(blocks), len(blocks)
    args.n_jobs = args.n_blocks * (sizes.kv_heads // jobs.job_heads) * jobs.splits
    args.batch, args.batched_until = schedule.batch_jobs(args.n_jobs, n_threads)
    params.block_rows, params.key_block = jobs.block_rows, jobs.key_block
    if jobs.splits > 1 and not args.split_step:
        one_split = np.empty((*sizes.rows, sizes.d_v + 2), f"f{itemsize}")
        args.partials = layout(one_split.shape, one_split.strides, one_split.dtype)
        args.split_step = one_split.nbytes
    slow = schedule.is_slow(1, sizes, terms, itemsize, n_threads)
    extents = params.q.extent, params.k.extent, params.v.extent
    return Launch(
        disk_cache.load(jobs.kernel, q), args, sizes, extents, work, n_threads, slow, alive
    )
