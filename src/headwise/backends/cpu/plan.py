"""A plan: the kernel launches of one call, made once and run on any arrays of the same layout.

A step is a kernel, its argument struct, and the places in that struct where a call's addresses go.
The steps lie end to end in one array of words, which each run copies, so threads can share a plan.
"""

import ctypes
import math
import sys
from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from headwise.backends.cpu import isa, schedule, threads
from headwise.backends.cpu.abi import HEADER_BYTES, DriverArgs, KernelArgs, Operand, StepHeader
from headwise.backends.cpu.jit import disk_cache
from headwise.backends.cpu.operands import Buffer, address, operand
from headwise.core.mask import Mask
from headwise.core.options import Options

WORKSPACE = 0  # the slot of the workspace's address. The call's arrays have the slots from 1 on

_ALIGNMENT = 64
_MAX_CACHED = 512
_MAX_REFERENCED_BYTES = 2**17  # a plan that points to larger masks is not kept
_MAX_IDLE_BYTES = 2**27  # a larger workspace is freed. Touching new pages costs a tenth of a call

Cached = TypeVar("Cached")


class Step:
    """One launch. `work` is roughly its multiply-adds, and a `slow` one can be interrupted."""

    def __init__(
        self, kernel: str, dtype: str, args: KernelArgs, work: int, slow: bool = False
    ) -> None:
        self.kernel, self.dtype = disk_cache.load_for(kernel, dtype), dtype
        self.args, self.work, self.slow = args, work, slow
        self.places: list[tuple[int, int, int]] = []  # a word of args, a slot, and bytes to add
        self.referenced: list[Any] = []  # what args points to, besides the call's arrays

    def bind(self, field: Operand, x: Any) -> None:
        """Describe an array in a field of `args`. A Buffer gets its address at each run."""
        place = ctypes.addressof(field) - ctypes.addressof(self.args)
        ctypes.memmove(ctypes.addressof(field), ctypes.byref(operand(x)), ctypes.sizeof(field))
        if type(x) is Buffer:
            self.places.append((place // 8, x.slot, x.offset))


class Workspace:
    """Lays out the scratch arrays of a plan. Setting `used` back gives their room to later ones."""

    def __init__(self, used: int = 0) -> None:
        self.used = self.size = used

    def array(self, shape: tuple[int, ...], itemsize: int = 4) -> Buffer:
        strides = tuple([itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        buffer = Buffer(WORKSPACE, self.used, shape, strides, np.dtype(f"f{itemsize}"))
        self.used += _aligned(itemsize * math.prod(shape))
        self.size = max(self.size, self.used)
        return buffer


class Plan:
    def __init__(self, steps: Sequence[Step], workspace_bytes: int = 0) -> None:
        work = sum([step.work for step in steps])
        n_threads = threads.worth(work)
        image = bytearray(HEADER_BYTES)
        self._places: list[tuple[int, int, int]] = []
        self._launches: list[tuple[disk_cache.Kernel, int, int, bool]] = []
        for step in steps:
            size = _aligned(ctypes.sizeof(step.args))
            header = StepHeader(step.kernel.address, 0, HEADER_BYTES + size)
            image += bytes(header).ljust(HEADER_BYTES, b"\0")
            start = len(image)
            image += bytes(step.args).ljust(size, b"\0")
            self._places += [(start // 8 + word, slot, add) for word, slot, add in step.places]
            self._launches.append((step.kernel, start, threads.worth(step.work), step.slow))
        # Steps that take long gain nothing from sharing a region, and can then be interrupted.
        is_long = any(step.slow for step in steps) or work > n_threads * schedule.SLOW_WORK
        if len(steps) > 1 and not is_long:
            driver = DriverArgs(n_jobs=n_threads, n_steps=len(steps), yield_thread=_yield_thread())
            image[: ctypes.sizeof(driver)] = bytes(driver)
            self._launches = [(disk_cache.load_for("driver", steps[0].dtype), 0, n_threads, False)]
        self._words = array("Q", image)
        self._workspace_bytes = workspace_bytes
        self.referenced = [x for step in steps for x in step.referenced]

    def run(self, *addresses: int) -> None:
        """Run on the arrays at these addresses, which have the layouts that it was made for."""
        if not self._workspace_bytes:
            return self._launch((0, *addresses))
        workspace = _take_workspace(self._workspace_bytes)
        try:
            self._launch((workspace.address, *addresses))
        finally:
            if workspace.size <= _MAX_IDLE_BYTES:
                _idle_workspaces.append(workspace)

    def _launch(self, slots: tuple[int, ...]) -> None:
        words = self._words[:]
        for word, slot, add in self._places:
            words[word] = slots[slot] + add
        for kernel, start, n_threads, slow in self._launches:
            threads.run(kernel, KernelArgs.from_buffer(words, start), n_threads, slow)


class _Memory(NamedTuple):
    owner: np.ndarray
    address: int
    size: int


_idle_workspaces: list[_Memory] = []  # a run takes one, so no two runs share it


def _take_workspace(size: int) -> _Memory:
    try:
        if (idle := _idle_workspaces.pop()).size >= size:
            return idle
        del idle  # before the larger one is allocated
    except IndexError:
        pass
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return _Memory(memory, _aligned(address(memory)), size)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@cache
def _yield_thread() -> int:
    if sys.platform == "win32":
        function = ctypes.WinDLL("kernel32").SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@dataclass(slots=True)
class _Entry:
    value: Any
    is_used: bool = False  # since it was last the oldest


_cache: OrderedDict[Hashable, _Entry] = OrderedDict()


def key(*parts: Hashable) -> Hashable:
    """A plan's key: these parts, and all else that decides which kernels run, and how."""
    return parts, isa.current().name, isa.bfloat16_mode(), threads.available()


def options_key(options: Options) -> Hashable | None:
    """None if the options hold an array or a function, which could change in place."""
    mask, offset, others = options.mask, options.offset, options[2:]
    for x in others:
        if x is not None and type(x) is not float:
            return None
    mask = () if mask is None else mask._identity() if isinstance(mask, Mask) else None
    if mask is None or options.dropout or not (offset is None or type(offset) is int):
        return None
    return mask, offset, others


def cached(key: Hashable | None, make: Callable[..., Cached], *arguments: Any) -> Cached:
    """`make(*arguments)`, unless its result has recently been used under this key."""
    if (entry := _cache.get(key)) is not None:
        entry.is_used = True  # moving it to the end would hash and compare the key again
        return entry.value
    made = make(*arguments)
    referenced = getattr(made, "referenced", ())
    if key and sum([getattr(x, "nbytes", 0) for x in referenced]) <= _MAX_REFERENCED_BYTES:
        while len(_cache) >= _MAX_CACHED:
            oldest, entry = _cache.popitem(last=False)
            if entry.is_used:
                entry.is_used, _cache[oldest] = False, entry
        _cache[key] = _Entry(made)
    return made
