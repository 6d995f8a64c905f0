"""A launch on OpenMP's threads, through the interface of GCC's runtime, on Linux.

With torch loaded it is torch's runtime, so the two share one set of threads.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from .. import isa
from ..jit import disk_cache, linker

_SYSTEM_RUNTIME = "libgomp.so.1"
_PAUSE_SOFT = 1

# GCC's runtime ends the threads that a region does not ask for, and starts new ones for the next
# larger region. So every region has the whole team, as torch's have, and the first to arrive work.
_LAUNCH = f"""
%Launch = type {{ i32, ptr, ptr }}  ; how many more threads may enter; the kernel; its arguments

define internal void @member(ptr %launch) nounwind {{
  %vacant = atomicrmw sub ptr %launch, i32 1 monotonic
  %admitted = icmp sgt i32 %vacant, 0
  br i1 %admitted, label %work, label %done
work:
  %fields = load %Launch, ptr %launch
  %kernel = extractvalue %Launch %fields, 1
  %args = extractvalue %Launch %fields, 2
  call void %kernel(ptr %args)
  br label %done
done:
  ret void
}}

define void @{linker.ENTRY}(ptr %parallel, ptr %kernel, ptr %args, i32 %threads, i32 %team) {{
  %launch = alloca %Launch
  %first = insertvalue %Launch undef, i32 %threads, 0
  %second = insertvalue %Launch %first, ptr %kernel, 1
  %fields = insertvalue %Launch %second, ptr %args, 2
  store %Launch %fields, ptr %launch
  call void %parallel(ptr @member, ptr %launch, i32 %team, i32 0)
  ret void
}}
"""
_LAUNCH_TYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int, ctypes.c_int)


@cache
def launcher(with_torch: bool) -> Callable[[int, int, int, int], None] | None:
    """launch(kernel, args, threads, team), or None if there is no runtime that survives a fork."""
    if sys.platform != "linux":
        return None
    runtime = _torchs_runtime() if with_torch else _open(_SYSTEM_RUNTIME)
    if runtime is None:
        return None
    return partial(_LAUNCH_TYPE(_link()), ctypes.cast(runtime.GOMP_parallel, ctypes.c_void_p).value)


def release_threads() -> None:
    """End this thread's team before a fork. Parent and child then each start a new one.

    Otherwise the child's first region, ours or torch's, would wait for ever for its parent's team.
    """
    if sys.platform == "linux":
        for runtime in filter(None, (_torchs_runtime(), _open(_SYSTEM_RUNTIME, os.RTLD_NOLOAD))):
            runtime.omp_pause_resource_all(_PAUSE_SOFT)


def _torchs_runtime() -> ctypes.CDLL | None:
    """Found as the loader found it for torch: in the global scope, or else among its libraries."""
    extension = sys.modules.get("torch._C")
    return (_open(None) or _open(extension.__file__)) if extension else None


def _open(library: str | None, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL | None:
    with suppress(OSError):
        runtime = ctypes.CDLL(library, mode)
        if hasattr(runtime, "GOMP_parallel") and hasattr(runtime, "omp_pause_resource_all"):
            return runtime
    return None


@cache
def _link() -> int:
    with disk_cache.lock:
        from llvmlite import binding

        module = binding.parse_assembly(_LAUNCH, binding.create_context())
        code = linker.target_machine(isa.target()).emit_object(module)
        return linker.link(code, isa.target())
