"""Whether torch is tracing a call. If it is, raw memory and tensor values are off limits.

                            compile   export   jit.trace   make_fx   torch.func   a dispatch mode
is_intercepting                x        x          x          x          x              x
is_compiling_or_exporting      x        x
is_dynamo_tracing              x      strict
is_example_tracing                  non-strict     x          x
is_jit_tracing                                     x
is_transforming                                                          x
"""

import sys
from typing import Any

from headwise.core import torch_internals
from headwise.core.errors import Unsupported
from headwise.core.torch_internals import is_compiling_or_exporting as is_compiling_or_exporting
from headwise.core.torch_internals import is_dynamo_tracing as is_dynamo_tracing
from headwise.core.torch_internals import is_example_tracing as is_example_tracing
from headwise.core.torch_internals import is_intercepting as is_intercepting
from headwise.core.torch_internals import is_jit_tracing as is_jit_tracing
from headwise.core.torch_internals import is_transforming as is_transforming


def is_capturing(device: Any) -> bool:
    """Whether work on this device goes into a CUDA graph."""
    return device.type == "cuda" and sys.modules["torch"].cuda.is_current_stream_capturing()


def can_read(x: Any) -> bool:
    """Whether Python may branch on a tensor's values: no trace would keep the choice, and no
    device would be waited for."""
    return not torch_internals.why_unreadable(x) and getattr(x, "is_cpu", False)


def refuse_example_tracing(what: str, fix: str = "call it outside the traced function") -> None:
    """For work that torch cannot see, whose result for the example would become a constant."""
    if is_example_tracing():
        raise Unsupported(
            f"{what} cannot be traced by torch.jit.trace, make_fx or torch.export, which would "
            f"replay what it did for the example; {fix}"
        )


def require(condition: Any, message: str) -> None:
    """Raise unless a boolean tensor is all True. A graph makes the check each time it runs."""
    if is_jit_tracing():  # it would drop torch's assertion as dead code
        from headwise.core.jit_assert import jit_assert

        jit_assert(condition, message)
    elif is_compiling_or_exporting() or is_example_tracing() or _has_no_values(condition):
        torch_internals.assert_in_graph(condition.all(), message)
    elif not torch_internals.without_torch_func_wrappers(condition).all():  # vmap has no bool()
        raise ValueError(message)


def constant(name: str, x: Any) -> Any:
    """A traced number as a Python one, with a guard in the graph. Anything else passes."""
    if not (_is_traced_number(x) and is_example_tracing()):
        return x
    torch = sys.modules["torch"]
    traced = as_tensor(x)
    if isinstance(x, torch.Tensor):
        value = x.item()
    else:
        value = int(x) if isinstance(x, torch.SymInt) else float(x)
    require(traced == value, f"{name} was {value} when this graph was traced, and is fixed in it")
    return value


def as_tensor(x: Any) -> Any:
    """A traced number, or lists that hold one, as a tensor of the graph. Anything else passes."""
    if not (is_example_tracing() and _holds_traced(x)):
        return x
    torch = sys.modules["torch"]
    if isinstance(x, (list, tuple)):
        return torch.stack([torch.as_tensor(as_tensor(item)) for item in x])
    if isinstance(x, torch.Tensor):
        return x
    return torch.scalar_tensor(
        x, dtype=torch.int64 if isinstance(x, torch.SymInt) else torch.double
    )


def needs_grad(*values: Any) -> bool:
    """Whether autograd would record an operation on these."""
    for x in values:
        if getattr(x, "requires_grad", False):
            return sys.modules["torch"].is_grad_enabled()
    return False


def _has_no_values(x: Any) -> bool:
    return x.is_meta or torch_internals.is_fake(x) or is_capturing(x.device)


def _is_traced_number(x: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or isinstance(x, (int, float)):
        return False
    return (
        x.ndim == 0
        if isinstance(x, torch.Tensor)
        else isinstance(x, (torch.SymInt, torch.SymFloat))
    )


def _holds_traced(x: Any) -> bool:
    if isinstance(x, (list, tuple)):
        return any(map(_holds_traced, x))
    return isinstance(x, sys.modules["torch"].Tensor) or _is_traced_number(x)
