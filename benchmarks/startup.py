"""Compiling, importing, and the fixed overhead of a call."""

import statistics
import tempfile
from functools import partial

from torch.nn.functional import scaled_dot_product_attention

import headwise
from benchmarks import first_calls, processes, timing
from benchmarks.jobs import Job, Plan, Record
from benchmarks.rows import Row, Workload

KERNELS = "forward", "decode", "backward", "summarize"


def startup(plan: Plan) -> list[Job]:
    return [
        *(Job("compile", partial(_first_call_ever, kernel), kernel) for kernel in KERNELS),
        Job("import", partial(_new_process, plan)),
        Job("recompile", _new_calls),
        Job("tiny", partial(_tiny_call, plan)),
        Job("left-to-torch", partial(_left_to_torch, plan)),
    ]


def _first_call_ever(kernel: str) -> Record:
    with tempfile.TemporaryDirectory() as empty:
        process = processes.start(first_calls.first_call, kernel, NUMBA_CACHE_DIR=empty)
        seconds = processes.result(process)
    inputs = f"First {kernel} call, compilation included"
    return {"inputs": inputs, "value": seconds, "unit": "s"}


def _new_process(plan: Plan) -> Record:
    _filling_the_cache, *samples = (
        processes.result(processes.start(first_calls.import_to_result))
        for _ in range(1 + plan.pairs)
    )
    inputs = "A new process, from import to first result, NumPy only"
    return {"inputs": inputs, "value": statistics.median(samples), "unit": "s"}


def _new_calls() -> Record:
    count = processes.result(processes.start(first_calls.compilations_for_new_calls))
    inputs = "Compiling for a new shape, stride, mask or option"
    return {"inputs": inputs, "value": count, "unit": "kernels"}


def _tiny_call(plan: Plan) -> Record:
    work = Workload(Row("tiny", 1, 4, 2, 2, 8))
    ours, theirs = work.call(headwise.attention), work.call(scaled_dot_product_attention)
    times = timing.compare(ours, theirs, plan.pairs)
    inputs = "A tiny call, (1, 4, 2, 8), without gradients"
    cost = {"value": 1 / times["ratio"], "unit": "times SDPA's time"}
    return {"inputs": inputs, **cost, **times}


def _left_to_torch(plan: Plan) -> Record:
    call = Workload(Row("tiny", 1, 2, 1, 16, 8)).call(scaled_dot_product_attention)
    times = timing.under_install(call, plan.pairs)
    inputs = "SDPA under `install`, which leaves it to torch: one query, two heads and 16 keys"
    unit = f"µs, against {1e6 * times['their_seconds']:.3g} without"
    return {"inputs": inputs, "value": 1e6 * times["our_seconds"], "unit": unit, **times}
