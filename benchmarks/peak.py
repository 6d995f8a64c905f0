"""The CPU's float32 multiply-add peak, from a loop that touches only registers."""

import ctypes
from functools import cache
from types import SimpleNamespace

import numpy as np

from benchmarks import timing
from benchmarks.jobs import Plan, Record
from headwise.backends.cpu import isa, threads
from headwise.backends.cpu.abi import KernelArgs, struct
from headwise.backends.cpu.jit import compiler, linker
from headwise.backends.cpu.jit.disk_cache import Kernel
from headwise.backends.cpu.jit.pointers import full
from headwise.backends.cpu.jit.simd import fma
from headwise.backends.cpu.jit.structs import RowsField, draw_jobs

SUMS = 6  # rows, as in the GEMM's register tile: enough to hide the latency
STEPS = 2**14  # in a job; short, so that a thread that is held up leaves its share to the others
JOBS_PER_THREAD = 512


@struct
class PeakArgs(KernelArgs):
    start: RowsField  # SUMS rows, which the compiler cannot know to be alike
    results: RowsField  # a row for each job


def _multiply_add(args: PeakArgs) -> None:
    start, rate = args.start, full(args.rows, 2.0**-20)
    job = draw_jobs(args, 1)
    while job < args.n_jobs:
        a, b, c, d, e, f = start[0], start[1], start[2], start[3], start[4], start[5]
        for _ in range(STEPS):
            a, b, c = fma(a, rate, a), fma(b, rate, b), fma(c, rate, c)
            d, e, f = fma(d, rate, d), fma(e, rate, e), fma(f, rate, f)
        args.results[job] = a + b + c + d + e + f
        job = draw_jobs(args, 1)


@cache
def _kernel(width: isa.Isa) -> Kernel:
    source = SimpleNamespace(kernel=_multiply_add, ARGS=PeakArgs)
    code = compiler.compile_object(isa.KernelSpec("peak", "float32", width), isa.target(), source)
    address = linker.link(code, isa.target())
    return Kernel(address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address))


def loop(plan: Plan) -> tuple[timing.Call, float]:
    """A call that keeps every thread at the peak, and its FLOPs."""
    kernel, lanes, n_threads = _kernel(isa.current()), isa.current().lanes(4), threads.available()
    n_jobs = n_threads * plan.tokens(JOBS_PER_THREAD)
    start, results = np.ones((SUMS, lanes), np.float32), np.zeros((n_jobs, lanes), np.float32)

    def call() -> np.ndarray:
        args = PeakArgs(n_jobs=n_jobs, start=start.ctypes.data, results=results.ctypes.data)
        threads.run(kernel, args, n_threads)
        return results

    return call, 2.0 * n_jobs * STEPS * SUMS * lanes


def share(ours: timing.Call, operations: float, plan: Plan) -> Record:
    """Time a call of this many FLOPs in turn with the loop. `limit_rate` is the peak, in FLOP/s."""
    return {**timing.share_of_limit(ours, operations, *loop(plan), plan.pairs), "limit": "peak"}
