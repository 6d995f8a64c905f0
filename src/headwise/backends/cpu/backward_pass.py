"""Forward and backward: allocate the results, plan the jobs and run the kernels."""

import math
from typing import Any

import numpy as np

from headwise.backends.cpu import abi, forward_pass, isa, packing, schedule, threads
from headwise.backends.cpu.abi import Backward, operand
from headwise.backends.cpu.jit import disk_cache
from headwise.core import arrays
from headwise.core.arrays import Array
from headwise.core.problem import Problem


def forward(
    problem: Problem, *, wide: bool = False, with_stats: bool = True
) -> tuple[Array, Array | None]:
    sizes, q = problem.sizes, problem.q
    real, rows = arrays.accumulation_type(q), sizes.rows
    out = arrays.empty_heads(q, sizes.out, real)
    stats = arrays.empty(q, (*rows, 2), real) if with_stats else None
    if 0 not in rows:
        forward_pass.plan(problem, out, stats, training=wide).run(q, problem.k, problem.v, out)
    return out if wide else arrays.cast(out, q.dtype), stats


def backward(
    problem: Problem,
    out: Array,
    stats: Array,
    d_out: Array,
    d_lse: Array | None,
    *,
    with_bias: bool = False,
) -> tuple[Array, Array, Array, Array | None, Array]:
    sizes, q, real = problem.sizes, problem.q, arrays.accumulation_type(problem.q)
    keys = (*sizes.lead, sizes.kv_heads, sizes.n_k)
    dq = arrays.empty_heads(q, (*sizes.rows, sizes.d_k), real)
    dk = arrays.empty_heads(problem.k, (*keys, sizes.d_k), real)
    dv = arrays.empty_heads(problem.v, (*keys, sizes.d_v), real)
    d_bias = _zero_bias_gradient(problem) if with_bias else None
    delta = arrays.empty(q, (*sizes.rows, 1), real)
    if 0 in sizes.rows:
        dk[...], dv[...] = 0, 0
        return dq, dk, dv, d_bias, delta[..., 0]
    teams, alive = _teams(problem, d_bias), list[Any]()
    n_threads, width = threads.worth(2 * schedule.work(sizes)), isa.current()
    plan = schedule.plan_backward(sizes, len(teams), width, dq.itemsize, n_threads)
    given = out, stats, d_out, None if d_lse is None else d_lse[..., None]
    operands = [operand(x) for x in (*given, dq, dk, dv, d_bias, delta)]
    call = packing.describe(problem, alive, plan.block_rows, width.key_block)
    kernel = disk_cache.kernel("backward", dq.itemsize == 8)
    queue, team_list = abi.queue(len(teams) * plan.parts), abi.address(teams)
    for turn in range(plan.parts):
        args = Backward.pack(queue, plan.parts, turn, teams.shape[1], team_list, *operands, call)
        threads.run(kernel, args, n_threads)
    return dq, dk, dv, d_bias, delta[..., 0]


def _zero_bias_gradient(problem: Problem) -> Array:
    assert problem.bias is not None
    sizes, xp = problem.sizes, arrays.library(problem.q)
    *outer, n_q, n_k = (1,) * (len(sizes.scores) - problem.bias.ndim) + tuple(problem.bias.shape)
    # Jobs of a round share no key and no row, so either the keys or all of a row's axes are kept.
    shape = (*outer[:-1], sizes.heads, sizes.n_q, 1) if n_k == 1 else (*outer, n_q, n_k)
    long_sums = 1 in (n_q, n_k)  # then it is small, and float64 costs nothing
    d_bias = arrays.empty(
        problem.q, shape, xp.float64 if long_sums else arrays.accumulation_type(problem.q)
    )
    d_bias[...] = 0
    return d_bias


def _teams(problem: Problem, d_bias: Array | None) -> np.ndarray:
    """Every entry's key heads, in rows. Those that add to the same bias share a row and a job."""
    shape = (*problem.sizes.lead, problem.sizes.kv_heads)
    shared = [] if d_bias is None else [i for i in range(len(shape)) if d_bias.shape[i] == 1]
    apart = [axis for axis in range(len(shape)) if axis not in shared]
    streams = np.arange(math.prod(shape), dtype=np.int64).reshape(shape).transpose(*apart, *shared)
    return np.ascontiguousarray(streams.reshape(-1, math.prod(shape[axis] for axis in shared)))
