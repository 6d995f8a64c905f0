"""Whether torch is recording a call. If it is, raw memory and tensor values are off limits."""

import sys
from typing import Any


def is_compiling() -> bool:
    """Under torch.compile or torch.export."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def is_dynamo() -> bool:
    """Under torch.compile or a strict export, where Python's bytecode is traced."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def is_jit_tracing() -> bool:
    """Under torch.jit.trace, where a tensor's sizes are tensors too."""
    torch = sys.modules.get("torch")
    return torch is not None and not is_dynamo() and torch._C._is_tracing()


def is_recording() -> bool:
    """Under torch.jit.trace, make_fx or a non-strict export.

    Unlike Dynamo, these have no graph breaks and never retrace: whatever Python decides for the
    example is replayed for every input.
    """
    if "torch" not in sys.modules or is_dynamo():
        return False
    fx = sys.modules.get("torch.fx.experimental.proxy_tensor")  # slow to import
    return is_jit_tracing() or (fx is not None and fx.get_proxy_mode() is not None)


def is_capturing(device: Any) -> bool:
    """Whether work on this device goes into a CUDA graph."""
    return device.type == "cuda" and sys.modules["torch"].cuda.is_current_stream_capturing()


def is_transforming() -> bool:
    """Under torch.func, or with dual tensors in use."""
    torch = sys.modules.get("torch")
    return torch is not None and (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def is_tracing() -> bool:
    """Compiling, transforming, recording, or under any other dispatch mode."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or is_transforming()
        or (torch._C._is_torch_function_mode_enabled() and is_recording())  # pre_dispatch=True
    )


def can_read(x: Any) -> bool:
    """Whether Python may branch on a tensor's values: no trace would keep the choice, and no
    device would be waited for."""
    return not is_tracing() and type(x) is sys.modules["torch"].Tensor and x.is_cpu


def refuse_recording(what: str, fix: str = "call it outside the traced function") -> None:
    """For work that torch cannot see, whose result for the example would become a constant."""
    if is_recording():
        raise NotImplementedError(
            f"{what} cannot be traced by torch.jit.trace, make_fx or torch.export, which would "
            f"replay what it did for the example; {fix}"
        )


def require(condition: Any, message: str) -> None:
    """Raise unless a boolean tensor is all True. A graph makes the check each time it runs."""
    torch = sys.modules["torch"]
    if is_jit_tracing():  # it would drop _assert_async as dead code
        from headwise.core.jit_assert import jit_assert

        jit_assert(condition, message)
    elif is_compiling() or is_recording() or _has_no_values(condition):
        torch._assert_async(condition.all(), message)
    else:
        while torch._C._functorch.is_functorch_wrapped_tensor(condition):  # vmap has no bool()
            condition = torch._C._functorch.get_unwrapped(condition)
        if not condition.all():
            raise ValueError(message)


def constant(name: str, x: Any) -> Any:
    """A traced number as a Python one, with a guard in the graph. Anything else passes."""
    if not (_is_traced_number(x) and is_recording()):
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
    if not (is_recording() and _holds_traced(x)):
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
    fake = sys.modules["torch"]._subclasses.FakeTensor
    return x.is_meta or isinstance(x, fake) or is_capturing(x.device)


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
