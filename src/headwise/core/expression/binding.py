"""A user's function at one call: traced, checked, and given the call's indices."""

from typing import Any

import numpy as np

from headwise.core.arrays import Array, Space, in_storage, is_tensor
from headwise.core.errors import Unsupported
from headwise.core.expression.graph import Traced, require_torch


def score_mod(function: Any, itemsize: int) -> Traced:
    """Trace it for scores of this many bytes, unless that is done."""
    if isinstance(function, Traced):
        return function
    require_torch()
    from headwise.core.expression import tracer

    return tracer.trace_score_mod(function, "float64" if itemsize == 8 else "float32")


def mask(function: Any) -> Traced:
    require_torch()
    from headwise.core.expression import tracer

    return tracer.trace_mask(function)


def bind(
    name: str, function: Traced, scores: tuple[int, ...], positions: Array, space: Space
) -> Traced:
    if space.device is not None:
        raise Unsupported(
            f"{name} runs only on the CPU backend, not on Triton's kernels; on CUDA use "
            "headwise.compat.flex_attention, which calls torch's own"
        )
    for x in filter(is_tensor, function.captured):
        if not x.is_cpu:
            raise ValueError(f"{name} captures a tensor on {x.device}, but q is on the CPU")
        in_storage(x)
    *lead, heads, _, n_k = (1, *scores) if len(scores) == 2 else scores
    b = np.arange(lead[-1]).reshape(-1, 1, 1, 1) if lead else np.zeros(1, np.int64)
    h = np.arange(heads).reshape(-1, 1, 1) if len(scores) > 2 else np.zeros(1, np.int64)
    return function._replace(indices=(b, h, positions, np.arange(n_k)))
