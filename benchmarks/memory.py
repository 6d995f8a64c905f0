"""Peak memory of a forward and backward pass, relative to its inputs, output and gradients."""

from functools import partial

import torch

from benchmarks import processes, timing
from benchmarks.jobs import Job, Plan, Record
from benchmarks.rows import Row, Workload

HEADS, SIZE = 2, 64
ESSENTIAL_ARRAYS = 8  # q, k, v, the output, and a gradient for each


def memory(plan: Plan) -> list[Job]:
    return [Job("memory", partial(_peak, plan.tokens(n)), str(n)) for n in (4_000, 40_000)]


def measure(tokens: int, threads: int) -> int:
    def step(n: int) -> object:
        return Workload(Row("memory", 1, HEADS, n, n, SIZE, "causal", backward=True)).ours()()

    timing.use_threads(threads)
    step(512)  # loading the kernels and starting the threads are not counted
    return processes.peak_growth(partial(step, tokens))


def _peak(tokens: int) -> Record:
    process = processes.start(measure, tokens, torch.get_num_threads(), **processes.EXACT_MEMORY)
    peak, essential = processes.result(process), ESSENTIAL_ARRAYS * HEADS * tokens * SIZE * 4
    return {
        "inputs": f"Peak memory, causal forward and backward, {tokens:,} tokens, {HEADS} heads",
        "value": peak / essential,
        "unit": "times the inputs, output and gradients",
        "peak_bytes": peak,
    }
