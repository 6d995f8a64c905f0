"""The first call of each compiled variant of a kernel is checked before its result is returned.

A check waits for the GPU, so during a CUDA graph's capture it is put off until a later call.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from headwise.backends.verification import WrongKernel


class Variant(NamedTuple):
    kernel: str
    dtype: torch.dtype
    settings: tuple[Any, ...]
    binary: str | None  # Triton's hash of all that it specialised on. Its interpreter has none


_passed: set[Variant] = set()
_failed: dict[Variant, tuple[str, str]] = {}
_unchecked: ContextVar[list[Variant]] = ContextVar("unchecked")


def note_launch(variant: Variant) -> None:
    if variant in _failed:
        raise WrongKernel(*_failed[variant])
    if variant not in _passed:
        _unchecked.get([]).append(variant)


@contextmanager
def checked(q: torch.Tensor, find_fault: Callable[[], str | None]) -> Iterator[None]:
    """If the block launches a new variant, call `find_fault` after it, and raise what it finds."""
    variants: list[Variant] = []
    token = _unchecked.set(variants)
    try:
        yield
    finally:
        _unchecked.reset(token)
    if not variants or is_capturing(q):
        return
    if fault := find_fault():
        names = " or ".join(dict.fromkeys(variant.kernel.lstrip("_") for variant in variants))
        arguments = f"Triton kernel {names}, for {q.dtype},", fault
        _failed.update(dict.fromkeys(variants, arguments))
        raise WrongKernel(*arguments)
    _passed.update(variants)


def is_capturing(q: torch.Tensor) -> bool:
    if not q.is_cuda:
        return False
    with torch.cuda.device_of(q):
        return torch.cuda.is_current_stream_capturing()
