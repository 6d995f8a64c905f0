"""Random calls, forward and backward, with every array that a kernel gets against a guard page.

    python tests/fuzz.py [CALLS] [FIRST_SEED]

A read or write past an array ends the process, and faulthandler shows where. A seed decides the
call, the vector width and whether bfloat16 products are emulated, so
`python tests/fuzz.py 1 SEED` repeats a failure. Two seeds in seven go on with a sequence of dense
or paged calls in which one thing changes at a time.
"""

import ctypes
import faulthandler
import mmap
import sys
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
from call_sequences import check_dense_sequence, check_paged_sequence
from cases import check_backward, check_forward, random_case, with_kernels

import headwise
from headwise.backends.cpu import isa
from headwise.core import arrays
from headwise.core.mask import Mask

_ALLOCATORS = [
    (arrays, "empty"),
    (arrays, "empty_heads"),
    (arrays, "empty_tokens_first"),
    (torch, "empty_like"),
]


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


def check(seed):
    rng = np.random.default_rng(seed)
    case, at_end = random_case(rng), seed % 4 > 0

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
        return tuple(map(move, results)) if options.get("return_lse") else results

    def placing(allocate):
        return lambda *args, **kwargs: place(allocate(*args, **kwargs))

    with ExitStack() as stack:
        width = list(isa.ISAS)[seed % len(isa.ISAS)]
        stack.enter_context(with_kernels(width, emulate_bfloat16=seed % 5 < 3))
        for owner, name in _ALLOCATORS:
            stack.enter_context(mock.patch.object(owner, name, placing(getattr(owner, name))))
        check_forward(case, attention)
        check_backward(case, attention)
        if seed % 7 == 0:
            check_dense_sequence(rng, 8, place)
        elif seed % 7 == 1:
            check_paged_sequence(rng, 3, place)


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
