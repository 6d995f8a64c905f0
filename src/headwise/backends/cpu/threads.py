"""Running a kernel on Numba's thread pool, which shares torch's OpenMP threads."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from headwise.backends.cpu import python_threads
from headwise.backends.cpu.abi import KernelArgs
from headwise.backends.cpu.jit.disk_cache import Kernel

# Waking the pool costs about as much as this many multiply-adds, so each thread should get more.
_WORK_PER_THREAD = 2**18


class _Pool(NamedTuple):
    parallel_for: Callable[..., None]
    size: int
    executor: Executor | None  # used instead, if given


_pool: _Pool | None = None
_starting = threading.Lock()
_forked = False


def available() -> int:
    """torch's thread count if torch is in use, or else Numba's."""
    if _forked:
        _keep_torch_serial()
        return 1
    if sys.modules.get("torch"):
        wanted = sys.modules["torch"].get_num_threads()
        return 1 if wanted == 1 else min(wanted, _started().size)
    _started()
    return sys.modules["numba"].get_num_threads()


def worth(work: int) -> int:
    """How many threads to give a job of this many multiply-adds."""
    return 1 if work < 2 * _WORK_PER_THREAD else min(available(), work // _WORK_PER_THREAD)


def run(kernel: Kernel, args: KernelArgs, threads: int, slow: bool = False) -> None:
    """Run the jobs from `args.next_job` on. A `slow` launch can be interrupted."""
    address = ctypes.addressof(args)
    if slow and threading.current_thread() is threading.main_thread():
        # Python runs signal handlers only on the main thread, and only outside foreign code.
        with ThreadPoolExecutor(1, "headwise") as executor:
            python_threads.share(
                executor, partial(run, kernel, args, threads), 1, args, and_here=False
            )
    elif threads == 1 or (threads := min(threads, args.n_jobs)) <= 1:
        kernel.run(None, None, None, address)
    elif (pool := _started()).executor:
        draw_jobs = partial(run, kernel, args, 1)
        python_threads.share(pool.executor, draw_jobs, threads - 1, args, and_here=True)
    else:
        calls = ctypes.byref(ctypes.c_size_t(threads))
        pool.parallel_for(kernel.address, None, calls, None, address, 0, 0, threads)
    if args.next_job < args.n_jobs:
        raise MemoryError("out of memory for the attention kernel's workspace")


def _started() -> _Pool:
    global _pool
    if _pool is None:
        with _starting:
            _pool = _pool or _start()
    return _pool


def _start() -> _Pool:
    import multiprocessing

    import numba
    from llvmlite import binding

    # Starting the pool overwrites OpenMP's thread count and fixes the start method. Undo both.
    torch, method = sys.modules.get("torch"), multiprocessing.get_start_method(allow_none=True)
    torch_threads = torch.get_num_threads() if torch else 0
    numba.get_num_threads()
    if torch and torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)
    multiprocessing.set_start_method(method, force=True)

    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    signature = ctypes.CFUNCTYPE(None, *[pointer] * 5, size, size, ctypes.c_int)
    entry, count = (
        signature(binding.address_of_symbol("numba_parallel_for")),
        numba.config.NUMBA_NUM_THREADS,
    )
    # The workqueue layer aborts the process if two threads enter it at once, and the other one may
    # be running the user's own parallel code.
    shareable = numba.threading_layer() != "workqueue"
    return _Pool(entry, count, None if shareable else ThreadPoolExecutor(count, "headwise"))


def _after_fork() -> None:
    """GNU OpenMP does not survive a fork, so if the parent may have used it, run serially."""
    global _forked
    _forked = _forked or "numba" in sys.modules or "torch" in sys.modules
    if _pool is not None:
        _keep_torch_serial()


def _keep_torch_serial() -> None:
    """torch shares those OpenMP threads, and in the child it would wait for them for ever."""
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() > 1:
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
