"""The loop that every thread of every kernel runs."""

from typing import Any

from ..abi import CANCELLED
from ..jit.pointers import free
from ..jit.routines import inlined
from ..jit.structs import draw_jobs, load_atomically


@inlined
def is_cancelled(work: Any) -> bool:
    return load_atomically(work.job_counter) >= CANCELLED


def worker(allocate: Any, run_job: Any) -> Any:
    """A thread that gets no memory draws no job. If none does, the caller finds jobs left."""

    def run_jobs(args: Any) -> None:
        work = allocate(args)
        if work.address:
            work.job_counter = args.address
            job = end = 0
            while job < args.n_jobs:
                if job == end:
                    count = args.batch if job < args.batched_until else 1
                    job = draw_jobs(args, count)
                    end = min(job + count, args.n_jobs)
                if job < end:
                    work.following_job = job + 1 if job + 1 < end else args.n_jobs
                    run_job(args, work, job)
                    job += 1
            free(work.memory)

    return run_jobs
