"""Backward: allocate the gradients, plan the rounds and run the kernel."""

import math
from typing import Any

import numpy as np

from headwise.backends.cpu import isa, packing, schedule, threads
from headwise.backends.cpu.abi import BackwardArgs
from headwise.backends.cpu.jit import disk_cache
from headwise.backends.cpu.operands import address, operand
from headwise.backends.cpu.user_functions import closures
from headwise.core import arrays
from headwise.core.arrays import Array
from headwise.core.problem import Problem


def backward(
    problem: Problem,
    out: Array,
    stats: Array,
    d_out: Array,
    d_lse: Array | None,
    *,
    with_bias: bool = False,
) -> tuple[Any, ...]:
    sizes, q, real = problem.sizes, problem.q, arrays.accumulation_dtype(problem.q)
    keys = (*sizes.lead, sizes.kv_heads, sizes.n_k)
    dq = arrays.empty_heads(q, (*sizes.rows, sizes.d_k), real)
    dk = arrays.empty_heads(problem.k, (*keys, sizes.d_k), real)
    dv = arrays.empty_heads(problem.v, (*keys, sizes.d_v), real)
    d_bias = _zero_bias_gradient(problem) if with_bias else None
    delta = arrays.empty(q, (*sizes.rows, 1), real)
    if 0 in sizes.rows:
        dk[...], dv[...] = 0, 0
        return dq, dk, dv, d_bias, *closures.Gradients(problem, 0).totals(), delta[..., 0]
    groups, alive = _job_groups(problem, d_bias), list[Any]()
    n_threads, width = threads.worth(2 * schedule.work(sizes)), isa.current()
    groups, n_threads = closures.with_few_jobs(problem, groups, n_threads)
    plan = schedule.plan_backward(sizes, len(groups), width, dq.itemsize, n_threads)
    d_lse = None if d_lse is None else d_lse[..., None]
    given = {"out": out, "stats": stats, "d_out": d_out, "d_lse": d_lse}
    results = {"dq": dq, "dk": dk, "dv": dv, "d_bias": d_bias, "delta": delta}
    args = BackwardArgs(**{name: operand(x) for name, x in (given | results).items()})
    packing.pack(args.params, problem, alive)
    args.params.block_rows, args.params.key_block = plan.block_rows, width.key_block
    args.groups, args.group_size = address(groups), groups.shape[1]
    args.n_jobs, args.parts = len(groups) * plan.parts, plan.parts
    d_captured = closures.Gradients(problem, args.n_jobs)
    d_captured.pack(args.params, alive)
    args.has_all_keys = not problem.is_block
    slow = schedule.is_slow(3, sizes, problem.terms, dq.itemsize, n_threads)
    for index in range(plan.parts):
        args.next_job, args.round = 0, index
        threads.run(disk_cache.load("backward", q), args, n_threads, slow)
    return dq, dk, dv, d_bias, *d_captured.totals(), delta[..., 0]


def _zero_bias_gradient(problem: Problem) -> Array:
    sizes, bias, xp = problem.sizes, problem.options.bias, arrays.library(problem.q)
    *outer, n_q, n_k = (1,) * (len(sizes.scores) - bias.ndim) + tuple(bias.shape)
    # Jobs of a round share no key and no row, so either the keys or all of a row's axes are kept.
    shape = (*outer[:-1], sizes.heads, sizes.n_q, 1) if n_k == 1 else (*outer, n_q, n_k)
    long_sums = 1 in (n_q, n_k)  # then it is small, and float64 costs nothing
    d_bias = arrays.empty(
        problem.q, shape, xp.float64 if long_sums else arrays.accumulation_dtype(problem.q)
    )
    d_bias[...] = 0
    return d_bias


def _job_groups(problem: Problem, d_bias: Array | None) -> np.ndarray:
    """Every entry's KV heads, in rows. Those that add to the same bias share a row and a job."""
    shape = (*problem.sizes.lead, problem.sizes.kv_heads)
    shared = [] if d_bias is None else [i for i in range(len(shape)) if d_bias.shape[i] == 1]
    apart = [axis for axis in range(len(shape)) if axis not in shared]
    indices = np.arange(math.prod(shape), dtype=np.int64).reshape(shape).transpose(*apart, *shared)
    return np.ascontiguousarray(indices.reshape(-1, math.prod(shape[axis] for axis in shared)))
