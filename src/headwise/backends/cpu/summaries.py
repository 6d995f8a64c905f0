"""`weights` and `summarize`: allocate the results, plan the jobs and run the kernel."""

import math
from typing import Any

import numpy as np

from headwise.backends.cpu import abi, isa, packing, schedule, threads
from headwise.backends.cpu.abi import Summarize, operand
from headwise.backends.cpu.jit import disk_cache
from headwise.core import arrays
from headwise.core.arrays import Array
from headwise.core.problem import Problem
from headwise.core.summary import Request, Summary


def weights(problem: Problem, rows: Array) -> Array:
    sizes = problem.sizes
    dense = np.zeros((*sizes.lead, sizes.heads, len(rows), sizes.n_k), _real(problem))
    if dense.size:
        request = Request(rows)
        _run(problem, request, _plan(problem, request), {"dense": dense})
    return arrays.like(dense, problem.q)


def summarize(problem: Problem, request: Request) -> Summary:
    sizes, real, plan = problem.sizes, _real(problem), _plan(problem, request)
    heads = (*sizes.lead, sizes.heads)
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
        _run(problem, request, plan, results)

    for name in "entropy", "distance":
        results[name] = results[name][..., 0]
    results["received"] = results["received"].sum(-2)
    if request.grid:
        by_part = (*heads, plan.parts, *request.grid)
        results["grid_sum"] = results["grid_sum"].reshape(by_part).sum(-3).astype(real)
        results["grid_max"] = results["grid_max"].reshape(by_part).max(-3)
    given = {name: arrays.like(x, problem.q) for name, x in results.items()}
    return Summary(**dict.fromkeys(Summary.__annotations__) | given)


def _real(problem: Problem) -> Any:
    return np.float64 if problem.q.itemsize == 8 else np.float32


def _threads(problem: Problem, request: Request) -> int:
    return threads.worth(schedule.work(problem.sizes._replace(n_q=len(request.rows))))


def _plan(problem: Problem, request: Request) -> schedule.PartsPlan:
    rows, itemsize = max(len(request.rows), 1), max(problem.q.itemsize, 4)
    n_threads = _threads(problem, request)
    return schedule.plan_summary(problem.sizes, rows, isa.current(), itemsize, n_threads)


def _run(
    problem: Problem, request: Request, plan: schedule.PartsPlan, results: dict[str, np.ndarray]
) -> None:
    sizes, alive, chosen = problem.sizes, list[Any](), np.ascontiguousarray(request.rows)
    given = {**results, "targets": request.targets}
    names = [name for name, kind in Summarize.__annotations__.items() if kind is abi.Operand]
    args = Summarize.pack(
        abi.queue(math.prod(sizes.lead) * sizes.heads * plan.parts),
        plan.parts,
        min(request.top_k, sizes.n_k),
        0 if request.targets is None else request.targets.shape[-1],
        *(request.grid or (0, 0)),
        *(operand(given.get(name)) for name in names),
        packing.describe(problem, alive, plan.block_rows, isa.current().key_block, chosen),
    )
    kernel = disk_cache.kernel("summarize", problem.q.itemsize == 8)
    threads.run(kernel, args, _threads(problem, request))
