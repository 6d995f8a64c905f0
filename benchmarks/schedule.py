"""The forward kernels' balance on many cores. Simulated: jobs are counted, and nothing is timed."""

import heapq
import math

import numpy as np

from benchmarks.jobs import Record
from benchmarks.rows import ROWS, Workload
from headwise.backends.cpu import isa, schedule
from headwise.core import problem

CORES = 16, 64


def simulate() -> list[Record]:
    """`balance` is the mean core's work over the busiest core's."""
    records = []
    for row in ROWS.values():
        if row.backward:
            continue
        work = Workload(row)
        call = problem.build(work.q, work.k, work.v, problem.Options(work.mask()))
        for cores in CORES:
            costs, loads = _job_costs(call, cores), [0.0] * cores
            for cost in costs:  # the core that is free first draws the next job
                heapq.heapreplace(loads, loads[0] + cost)
            balance = sum(loads) / cores / max(loads)
            records.append(
                {"row": row.name, "cores": cores, "jobs": len(costs), "balance": balance}
            )
    return records


def _job_costs(call: problem.Problem, cores: int) -> list[float]:
    """In the order of the queue. A job costs the keys that each of its tiles reaches."""
    sizes, width = call.sizes, isa.current()
    plan = schedule.plan_forward(sizes, width, 4, cores)
    lanes = isa.DECODE_LANES if plan.kernel == "decode" else width.lanes(4)
    bounds = call.terms[0][:2] if call.terms else (0, sizes.n_k)
    starts, stops = (
        np.broadcast_to(x, (*sizes.lead, 1, sizes.n_q, 1)).reshape(-1, sizes.n_q) for x in bounds
    )
    queries = np.arange(sizes.group * sizes.n_q) // sizes.group
    costs = []
    for block in reversed(range(math.ceil(len(queries) / plan.block_rows))):
        rows = queries[block * plan.block_rows :][: plan.block_rows]
        tiles = np.arange(0, len(rows), lanes)
        for start, stop in zip(starts, stops, strict=True):
            first, last = (
                np.minimum.reduceat(start[rows], tiles),
                np.maximum.reduceat(stop[rows], tiles),
            )
            splits = [
                (key, key + plan.split_keys) for key in np.arange(plan.splits) * plan.split_keys
            ]
            costs += [
                float((last.clip(*s) - first.clip(*s)).sum()) for s in splits
            ] * sizes.kv_heads
    assert len(costs) == plan.jobs
    return costs
