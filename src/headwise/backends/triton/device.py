"""What the GPU path refuses, what it knows of a card, and how a kernel is launched."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from headwise.core.errors import TooLarge, Unsupported
from headwise.core.problem import Problem

from . import first_use

MAX_HEAD_SIZE = 256
MAX_TERMS = 16  # kernels unroll a mask's terms, and more would compile for minutes
MAX_PROGRAMS = 2**31 - 1

# Triton settles this for each function as it is defined, its own library's included.
INTERPRETED = triton.knobs.runtime.interpret and not isinstance(tl.sum, triton.JITFunction)


class UnsupportedDtype(Unsupported, TypeError):
    pass


class Chip(NamedTuple):
    capability: int  # 80 for sm_80
    multiprocessors: int


def admit(problem: Problem) -> Chip:
    """The chip that will run `problem`. Refuses what the kernels cannot do."""
    q, head_size = problem.q, max(problem.sizes.d_k, problem.sizes.d_v)
    on_cpu = "or use the CPU kernels, with CPU tensors and backend='auto'"
    if q.dtype == torch.float64:
        raise UnsupportedDtype(
            f"the Triton kernels have no float64; convert with .float(), {on_cpu}"
        )
    if head_size > MAX_HEAD_SIZE:
        raise TooLarge(
            f"head size {head_size} exceeds the Triton kernels' limit of {MAX_HEAD_SIZE}; "
            f"use more heads, {on_cpu}"
        )
    if len(problem.terms) > MAX_TERMS:
        raise TooLarge(
            f"this mask is a union of {len(problem.terms)} terms, over the Triton kernels' limit "
            f"of {MAX_TERMS}; combine some of them into one boolean array, {on_cpu}"
        )
    if INTERPRETED and q.dtype == torch.bfloat16:
        raise UnsupportedDtype(
            "Triton's interpreter multiplies bfloat16 wrongly; under TRITON_INTERPRET=1 use "
            "float16 or float32"
        )
    if problem.options.dropout and first_use.is_capturing(q):
        raise Unsupported(
            "a CUDA graph would replay one dropout pattern for ever, since its seed is drawn on "
            "the host; capture the call without dropout"
        )
    return chip_of(q.device)


@cache
def chip_of(device: torch.device) -> Chip:
    if INTERPRETED:
        return Chip(80, 4)  # few multiprocessors, so that small calls run both split and unsplit
    if device.type != "cuda":
        raise ValueError(
            f"backend='triton' needs CUDA tensors, but q is on {device}; move the inputs with "
            ".cuda(), or set TRITON_INTERPRET=1 before Python starts to interpret the kernels"
        )
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip or card.major < 8:
        raise Unsupported(
            f"the Triton kernels need an NVIDIA GPU of compute capability 8.0 or later, which "
            f"{card.name} is not; move the inputs with .cpu()"
        )
    return Chip(10 * card.major + card.minor, card.multi_processor_count)


def launch(kernel: Any, programs: int, call: Any, *arguments: Any, **settings: Any) -> None:
    """Queue `programs` programs of `kernel` on the current stream of the call's device."""
    if programs > MAX_PROGRAMS:
        raise TooLarge(
            f"this call has {programs} tiles, over a GPU's limit of {MAX_PROGRAMS}; split the batch"
        )
    if programs == 0:
        return
    # Triton launches on the current device, whatever its arguments are on. The interpreter
    # computes in NumPy, which would warn of the infinities that hide keys.
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device_of(call.q.data):
        # Fused into the subtraction, a score would not cancel against its own rounded maximum.
        compiled = kernel[(programs,)](call, *arguments, enable_fp_fusion=False, **settings)
    binary = getattr(compiled, "hash", None)
    first_use.note_launch(
        first_use.Variant(kernel.__name__, call.q.data.dtype, tuple(settings.values()), binary)
    )
