"""Runs all the steps of a plan in one parallel region.

A step starts when the jobs of the one before are finished, not when every thread has arrived. So
one thread alone can finish a plan, and no thread waits for another that has no job.
"""

from ..abi import HEADER_BYTES, DriverArgs, KernelArgs, StepHeader
from ..jit.pointers import call_address
from ..jit.routines import inlined
from ..jit.structs import add_atomically, load_atomically, struct_at

ARGS = DriverArgs

_header_at, _jobs_at = struct_at(StepHeader), struct_at(KernelArgs)
_RUNNING = vars(StepHeader)["running"].offset
_SPINS = 2**14  # some microseconds; after that the thread with the last job may need this core


@inlined
def _has_jobs_left(jobs: KernelArgs) -> bool:
    return load_atomically(jobs.address) < jobs.n_jobs


def kernel(args: DriverArgs) -> None:
    step = _header_at(args.rows, args.address + HEADER_BYTES)
    for _ in range(args.n_steps):
        jobs, running = _jobs_at(args.rows, step.address + HEADER_BYTES), step.address + _RUNNING
        if _has_jobs_left(jobs):
            add_atomically(running, 1)
            call_address(step.kernel, (jobs.address,))
            add_atomically(running, -1)
            if _has_jobs_left(jobs):  # this thread got no memory; another may
                return
        spins = 0
        while load_atomically(running):
            spins += 1
            if spins > _SPINS:
                call_address(args.yield_thread, (0,))
        step = _header_at(args.rows, step.address + step.size)
    args.next_job = args.n_jobs
