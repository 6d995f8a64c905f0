"""The loop that every thread of every kernel runs."""

from typing import Any

from ..jit.pointers import free
from ..jit.structs import draw_job


def worker(allocate: Any, run_job: Any) -> Any:
    """A thread that gets no memory draws no job. If none does, the caller finds jobs left."""

    def run_jobs(args: Any) -> None:
        work = allocate(args)
        if work.address:
            job = draw_job(args)
            while job < args.n_jobs:
                run_job(args, work, job)
                job = draw_job(args)
            free(work.memory)

    return run_jobs
