"""An assertion that torch.jit.trace keeps. It needs torch, so `tracing` imports it on first use."""

import torch


@torch.jit.script_if_tracing
def jit_assert(condition: torch.Tensor, message: str) -> torch.Tensor:
    if not bool(condition.all()):
        raise ValueError(message)
    return condition  # the tracer takes no function without a result
