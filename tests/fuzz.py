"""Random calls, forward and backward, with every array that a kernel gets against a guard page.

    python tests/fuzz.py [CALLS] [FIRST_SEED]

A read or write past an array ends the process, and faulthandler shows where. A seed decides the
call, the vector width and whether bfloat16 products are emulated, so
`python tests/fuzz.py 1 SEED` repeats a failure.
"""

import ctypes
import faulthandler
import mmap
import os
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from cases import check_backward, check_forward, random_case

import headwise
from headwise.backends.cpu import isa
from headwise.core import arrays
from headwise.core.mask import Mask


def guarded(x, at_end):
    """A copy with the same strides, whose last or first byte is next to an unreadable page."""
    if not torch.is_tensor(x) or not x.numel():
        return x
    elements, page = arrays.extent(x.shape, x.stride()), mmap.PAGESIZE
    size = elements * x.itemsize
    room = -(-size // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    first = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in first, first + page + room:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    offset = page + (room - size) * at_end
    flat = torch.frombuffer(memory, dtype=x.dtype, count=elements, offset=offset)
    flat.copy_(x.detach().as_strided((elements,), (1,)))
    return x.new_empty(0).set_(flat.untyped_storage(), 0, x.shape, x.stride())


@contextmanager
def with_kernels(width, emulate_bfloat16):
    def forget():
        isa.current.cache_clear()
        isa.bfloat16_mode.cache_clear()

    forced = {"HEADWISE_BF16": "emulate"} if emulate_bfloat16 else {}
    with mock.patch.dict(os.environ, HEADWISE_ISA=width, **forced):
        forget()
        try:
            yield
        finally:
            forget()


def check(seed):
    case, at_end = random_case(np.random.default_rng(seed)), seed % 4 > 0

    def place(x):
        return x._with_arrays(place) if isinstance(x, Mask) else guarded(x, at_end)

    class Placed(torch.autograd.Function):
        """Places a value on the way in, and its gradient on the way back."""

        forward = backward = staticmethod(lambda _, x: place(x))

    def attention(q, k, v, **options):
        def move(x):
            return Placed.apply(x) if getattr(x, "requires_grad", False) else place(x)

        results = headwise.attention(
            *map(move, (q, k, v)), **{n: move(x) for n, x in options.items()}
        )
        return tuple(map(move, results))

    def placing(allocate):
        return lambda *arguments: place(allocate(*arguments))

    with (
        with_kernels(list(isa.ISAS)[seed % len(isa.ISAS)], emulate_bfloat16=seed % 5 < 3),
        mock.patch.object(arrays, "empty", placing(arrays.empty)),
        mock.patch.object(arrays, "empty_heads", placing(arrays.empty_heads)),
    ):
        check_forward(case, attention)
        check_backward(case, attention)


def main(calls=20_000, first=0):
    faulthandler.enable()
    misses = 0
    for seed in range(first, first + calls):
        try:
            check(seed)
        except AssertionError as error:
            misses += 1
            print(f"seed {seed}: {str(error).splitlines()[0]}", flush=True)
        if (seed + 1 - first) % 1000 == 0:
            print(f"{seed + 1 - first:,} calls", file=sys.stderr, flush=True)
    print(f"{calls:,} calls, {misses} outside the accuracy rule")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
