"""The loop that every thread of every kernel runs."""

from typing import Any

from headwise.backends.cpu.jit.pointers import free
from headwise.backends.cpu.jit.structs import draw_job


def worker(open_scratch: Any, run_job: Any) -> Any:
    """A thread that gets no memory draws no job. If none does, the caller finds jobs undrawn."""

    def drain(args: Any) -> None:
        work = open_scratch(args)
        if work.address:
            job = draw_job(args.queue)
            while job < args.queue.n_jobs:
                run_job(args, work, job)
                job = draw_job(args.queue)
            free(work.memory)

    return drain
