"""A launch on Python's threads, while the calling thread waits where a signal can reach it."""

import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress

from headwise.backends.cpu.abi import CANCELLED, KernelArgs

_POLL_SECONDS = 0.1  # on Windows, no signal interrupts a wait


class _Tasks:
    """Counts the threads that are inside the kernel, and once closed admits no more."""

    def __init__(self, draw_jobs: Callable[[], None]) -> None:
        self.draw_jobs, self.running, self.closed = draw_jobs, 0, False
        self.changed = threading.Condition()

    def run(self) -> None:
        with self.changed:
            if self.closed:
                return
            self.running += 1
        try:
            self.draw_jobs()
        finally:
            with self.changed:
                self.running -= 1
                self.changed.notify()

    def close(self) -> None:
        with self.changed:
            self.closed = True
            while self.running:
                self.changed.wait(_POLL_SECONDS)


def share(
    executor: futures.Executor,
    draw_jobs: Callable[[], None],
    count: int,
    args: KernelArgs,
    and_here: bool,
) -> None:
    """Call `draw_jobs` on `count` other threads. If a signal handler raises, cancel the jobs."""
    tasks, started = _Tasks(draw_jobs), []
    try:
        with suppress(RuntimeError):  # no thread starts while the interpreter exits
            started = [executor.submit(tasks.run) for _ in range(count)]
        if and_here or not started:
            draw_jobs()
        else:
            while futures.wait(started, _POLL_SECONDS).not_done:
                pass
            started[0].result()
        tasks.close()
    except BaseException:
        args.next_job = CANCELLED
        while not tasks.closed or tasks.running:  # the caller is about to free their arrays
            with suppress(BaseException):
                tasks.close()
        raise
