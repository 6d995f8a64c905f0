"""Forward mode: allocate the tangents, plan the jobs and run the kernel."""

import math
from typing import Any

from headwise.backends.cpu import isa, packing, schedule, threads
from headwise.backends.cpu.abi import JvpArgs
from headwise.backends.cpu.jit import disk_cache
from headwise.backends.cpu.operands import operand
from headwise.backends.cpu.user_functions import closures
from headwise.core import arrays
from headwise.core.arrays import Array
from headwise.core.problem import Problem


def jvp(
    problem: Problem, stats: Array, tangents: list[Array | None], captured: dict[int, Array]
) -> tuple[Array, Array]:
    """(sums, mean) as kernels/jvp.py defines them, in the accumulation dtype.

    `tangents` are those of q, k, v and the bias, and `captured` has those of a score_mod's slots.
    Each has the shape of what it belongs to.
    """
    sizes, q, real = problem.sizes, problem.q, arrays.accumulation_dtype(problem.q)
    sums, d_lse = arrays.empty_heads(q, sizes.out, real), arrays.empty(q, (*sizes.rows, 1), real)
    if 0 in sizes.rows:
        return sums, d_lse[..., 0]
    given = dict(zip(("dq", "dk", "dv", "d_bias"), tangents, strict=True))
    operands = given | {"stats": stats, "sums": sums, "d_lse": d_lse}
    args, alive = JvpArgs(**{name: operand(x) for name, x in operands.items()}), list[Any]()
    packing.pack(args.params, problem, alive)
    if problem.options.score_mod is not None:
        closures.pack_tangents(args.params, problem, captured, alive)
    n_threads, width = threads.worth(4 * schedule.work(sizes)), isa.current()
    block_rows = schedule.plan_jvp(sizes, width, sums.itemsize, n_threads)
    args.params.block_rows, args.params.key_block = block_rows, width.key_block
    blocks = math.ceil(args.params.n_rows / block_rows)
    args.n_jobs = math.prod(sizes.lead) * sizes.kv_heads * blocks
    slow = schedule.is_slow(4, sizes, problem.terms, sums.itemsize, n_threads)
    threads.run(disk_cache.load("jvp", q), args, n_threads, slow)
    return sums, d_lse[..., 0]
