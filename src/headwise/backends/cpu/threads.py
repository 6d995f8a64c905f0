"""Running a kernel on Numba's thread pool, which shares torch's OpenMP threads."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from headwise.backends.cpu.abi import KernelArgs
from headwise.backends.cpu.jit.disk_cache import Kernel

# Waking the pool costs about as much as this many multiply-adds, so each thread should get more.
_WORK_PER_THREAD = 2**18


class _Pool(NamedTuple):
    parallel_for: Callable[..., None]
    size: int
    guard: Any


_pool: _Pool | None = None
_starting = threading.Lock()
_forked = False


def available() -> int:
    """torch's thread count if torch is in use, or else Numba's."""
    if _forked:
        return 1
    if sys.modules.get("torch"):
        wanted = sys.modules["torch"].get_num_threads()
        return 1 if wanted == 1 else min(wanted, _started().size)
    _started()
    return sys.modules["numba"].get_num_threads()


def worth(work: int) -> int:
    """How many threads to give a job of this many multiply-adds."""
    return 1 if work < 2 * _WORK_PER_THREAD else min(available(), work // _WORK_PER_THREAD)


def run(kernel: Kernel, args: KernelArgs, threads: int) -> None:
    """Run the jobs from `args.next_job` on."""
    address = ctypes.addressof(args)
    if threads == 1 or (threads := min(threads, args.n_jobs)) <= 1:
        kernel.run(None, None, None, address)
    else:
        pool, calls = _started(), ctypes.byref(ctypes.c_size_t(threads))
        with pool.guard:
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
    # The workqueue layer ends the process if two threads enter it at once.
    guard = threading.Lock() if numba.threading_layer() == "workqueue" else contextlib.nullcontext()
    entry = signature(binding.address_of_symbol("numba_parallel_for"))
    return _Pool(entry, numba.config.NUMBA_NUM_THREADS, guard)


def _after_fork() -> None:
    """GNU OpenMP does not survive a fork, so if the parent may have used it, run serially."""
    global _forked
    _forked = _forked or "numba" in sys.modules or "torch" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
