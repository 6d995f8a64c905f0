"""`weights` and `summarize`: allocate the results, plan the jobs and run the kernel."""

import math
from typing import Any

import numpy as np

from headwise.backends.cpu import isa, packing, schedule, threads
from headwise.backends.cpu.abi import SummarizeArgs
from headwise.backends.cpu.jit import disk_cache
from headwise.backends.cpu.operands import operand
from headwise.backends.cpu.user_functions import closures
from headwise.core import arrays
from headwise.core.arrays import Array
from headwise.core.problem import Problem
from headwise.core.summary import Request, Summary


def weights(problem: Problem, rows: Array) -> Array:
    sizes, real = problem.sizes, f"f{arrays.accumulation_bytes(problem.q)}"
    dense = np.zeros((*sizes.lead, sizes.heads, len(rows), sizes.n_k), real)
    if dense.size:
        _run(problem, Request(rows), {"dense": dense})
    return arrays.like(dense, problem.q)


def summarize(problem: Problem, request: Request) -> Summary:
    sizes, real = problem.sizes, f"f{arrays.accumulation_bytes(problem.q)}"
    heads, (plan, _) = (*sizes.lead, sizes.heads), _plan(problem, request)
    rows = (*heads, len(request.rows))
    results = {name: np.zeros((*rows, 1), real) for name in ("entropy", "distance")}
    results["received"] = np.zeros((*heads, plan.parts, sizes.n_k), real)
    if request.top_k:
        results["top_keys"] = np.full((*rows, request.top_k), -1, np.int64)
        results["top_weights"] = np.zeros((*rows, request.top_k), real)
    if request.targets is not None:
        results["at_targets"] = np.zeros((*rows, request.targets.shape[-1]), real)
    if request.grid:
        bands = (*heads, plan.parts * request.grid[0], request.grid[1])
        results["grid_sum"], results["grid_max"] = np.zeros(bands), np.zeros(bands, real)
    if 0 not in rows and sizes.n_k:
        _run(problem, request, results)

    for name in "entropy", "distance":
        results[name] = results[name][..., 0]
    results["received"] = results["received"].sum(-2)
    if request.grid:
        by_part = (*heads, plan.parts, *request.grid)
        results["grid_sum"] = results["grid_sum"].reshape(by_part).sum(-3).astype(real)
        results["grid_max"] = results["grid_max"].reshape(by_part).max(-3)
    given = {name: arrays.like(x, problem.q) for name, x in results.items()}
    return Summary(**dict.fromkeys(Summary.__annotations__) | given)


def _plan(problem: Problem, request: Request) -> tuple[schedule.PartsPlan, int]:
    """With the number of threads."""
    sizes = problem.sizes._replace(n_q=max(len(request.rows), 1))
    n_threads, itemsize = threads.worth(schedule.work(sizes)), arrays.accumulation_bytes(problem.q)
    return schedule.plan_summary(sizes, isa.current(), itemsize, n_threads), n_threads


def _run(problem: Problem, request: Request, results: dict[str, np.ndarray]) -> None:
    plan, n_threads = _plan(problem, request)
    sizes, alive, chosen = problem.sizes, list[Any](), np.ascontiguousarray(request.rows)
    args = SummarizeArgs(**{name: operand(x) for name, x in results.items()})
    packing.pack(args.params, problem, alive, chosen)
    args.params.block_rows, args.params.key_block = plan.block_rows, isa.current().key_block
    args.n_jobs, args.parts = math.prod(sizes.lead) * sizes.heads * plan.parts, plan.parts
    args.top_k = min(request.top_k, sizes.n_k)
    args.grid_rows, args.grid_columns = request.grid or (0, 0)
    if request.targets is not None:
        args.targets, args.n_targets = operand(request.targets), request.targets.shape[-1]
    # Two passes, and each score may pass through the whole list of top keys.
    like = sizes._replace(kv_heads=sizes.heads, n_q=len(chosen), d_v=sizes.d_k + 8 * args.top_k)
    slow = schedule.is_slow(2, like, (), arrays.accumulation_bytes(problem.q), n_threads)
    threads.run(disk_cache.load("summarize", problem.q), args, n_threads, slow)
    closures.check_score_mod(args.params, problem)
