"""Running a kernel on several threads: OpenMP's, which torch shares, or else Python's."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof
from functools import cache, partial

from ..abi import KernelArgs
from ..jit.disk_cache import Kernel
from . import forks, openmp, python_threads

# Waking a thread costs about as much as this many multiply-adds, so each should get more.
_WORK_PER_THREAD = 2**18


def available() -> int:
    """torch's thread count if torch is in use, or else Numba's."""
    return min(_wanted(), _limit())


def worth(work: int) -> int:
    """How many threads to give a job of this many multiply-adds."""
    return 1 if work < 2 * _WORK_PER_THREAD else min(available(), work // _WORK_PER_THREAD)


def run(kernel: Kernel, args: KernelArgs, threads: int, slow: bool = False) -> None:
    """Run the jobs from `args.next_job` on. A `slow` launch can be interrupted.

    At most `threads` threads enter the kernel, and perhaps only one.
    """
    if slow and threading.current_thread() is threading.main_thread():
        # Python runs signal handlers only on the main thread, and only outside foreign code.
        with ThreadPoolExecutor(1, "headwise") as executor:
            python_threads.share(
                executor, partial(run, kernel, args, threads), 1, args, and_here=False
            )
    elif threads == 1 or (threads := min(threads, args.n_jobs)) <= 1:
        kernel.run(addressof(args))
    elif launch := openmp.launcher("torch._C" in sys.modules):
        launch(kernel.address, addressof(args), threads, max(threads, _wanted()))
    else:
        draw_jobs = partial(kernel.run, addressof(args))
        python_threads.share(_executor(), draw_jobs, threads - 1, args, and_here=True)
    if args.next_job < args.n_jobs:
        raise MemoryError("out of memory for the attention kernel's workspace")


def _wanted() -> int:
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    # Asking Numba would start its pool, which then terminates any forked child that uses it.
    pool = sys.modules.get("numba.np.ufunc.parallel")
    if pool and getattr(pool, "_is_initialized", False):
        return pool.get_num_threads()
    return _default()


@cache
def _default() -> int:
    """As in Numba."""
    if "NUMBA_NUM_THREADS" in os.environ:
        return _limit()
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@cache
def _limit() -> int:
    given = os.environ.get("NUMBA_NUM_THREADS", str(sys.maxsize))
    if not given.strip().isdecimal() or int(given) < 1:
        raise ValueError(f"NUMBA_NUM_THREADS must be a positive integer, not {given!r}")
    return int(given)


@cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(available(), os.cpu_count() or 1), "headwise")


def _start_child() -> None:
    """A child has none of its parent's threads, and may be given other CPUs."""
    forks.finish()
    for setting in _default, _limit, _executor:
        setting.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=forks.prepare, after_in_parent=forks.finish, after_in_child=_start_child
    )
