"""Whether torch is recording a call. If it is, raw memory and tensor values are off limits."""

import sys
from typing import Any


def is_compiling() -> bool:
    """Under torch.compile or torch.export."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def is_transforming() -> bool:
    """Under torch.func, or with dual tensors in use."""
    torch = sys.modules.get("torch")
    return torch is not None and (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def is_tracing() -> bool:
    """Either of those, torch.jit.trace, or a dispatch mode such as that of make_fx."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or is_transforming()
    )


def can_read(x: Any) -> bool:
    """Whether Python may branch on a tensor's values: no trace would keep the choice, and no
    device would be waited for."""
    return not is_tracing() and type(x) is sys.modules["torch"].Tensor and x.is_cpu


def needs_grad(*values: Any) -> bool:
    """Whether autograd would record an operation on these."""
    for x in values:
        if getattr(x, "requires_grad", False):
            return sys.modules["torch"].is_grad_enabled()
    return False
