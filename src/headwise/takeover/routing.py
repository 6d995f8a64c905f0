"""Ours or torch's, and why: the one decision behind `install` and `accelerate`."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from headwise.core import torch_internals, tracing
from headwise.core.errors import Unsupported
from headwise.core.sizes import MAX_HEAD_SIZE
from headwise.core.torch_internals import runs_while_compiling
from headwise.takeover import usage
from headwise.takeover.usage import CallKind

WEIGHTS = "need_weights=True asks for the n x n weights"
TOO_SMALL = "too small to gain"
# Multiply-adds of the scores. With fewer, torch has finished before our launch has paid off.
MIN_WORK = 2**20

_MATH = "sdpa_kernel chose the math backend"
_MAX_GPU_HEAD_SIZE = 256  # the Triton backend's, which is slow to import
_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64

# A call as it is counted: the function's name, the query, the number of keys, the kind of mask.
Described = tuple[str, Tensor, int, str]


def why_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *others: Any,
    keys: int | None = None,
    head_size: int | None = None,
    versus_sdpa: bool = False,
    needed: bool = False,
    on_gpu: bool = False,
    installed: bool = False,
) -> str | None:
    """Why torch should run this call, or None if it is ours.

    Args:
        keys: Their number, if a call with little work should be torch's.
        head_size: If that is not the last axis of the tensors.
        versus_sdpa: torch would run its fused SDPA, and not something slower.
        needed: Only ours will do, as for an edit. The only reason is then that we cannot.
        on_gpu: Our GPU kernels were asked for by name.
        installed: The program did not ask for us, so a graph that it keeps must not need us.
    """
    if keys is not None and not needed and is_small(query, keys):
        return TOO_SMALL
    if installed and tracing.is_intercepting() and (reason := _why_no_custom_op()):
        return reason
    if reason := _why_impossible(query, key, value, others, head_size):
        return reason
    if needed:
        return None
    if not (query.is_cpu or on_gpu):
        return f"tensors on {query.device.type}"
    if _is_math_chosen():
        return _MATH
    if versus_sdpa and query.itemsize == 2 and query.is_cpu and _has_matrix_unit(query.dtype):
        return "torch uses this CPU's 16-bit matrix unit"
    return None


def why_unwanted() -> str | None:
    """Why torch should run a whole block on the CPU, whatever its tensors are."""
    return _MATH if torch_internals.is_math_sdpa_chosen() else _import_error("numba")


def either(
    ours: Callable[[], Any],
    theirs: Callable[[], Any],
    reason: str | None,
    call: Described,
    hooked: Any = None,
) -> Any:
    """Run `ours`, or `theirs` if there is a reason or `ours` raises Unsupported, and count it.

    Args:
        hooked: The module, if its attention is watched or edited. `theirs` would skip that.
    """
    if reason is None:
        try:
            return counted(ours, call)
        except Unsupported as error:
            if hooked is not None:
                raise
            reason = "an unsupported call" if tracing.is_dynamo_tracing() else _first_clause(error)
    if hooked is not None:
        name = type(hooked).__name__
        raise Unsupported(f"headwise cannot watch or edit this call of {name}: {reason}")
    return counted(theirs, call, reason)


def counted(run: Callable[[], Any], call: Described, reason: str = "") -> Any:
    """Our op counts a traced call, each time that it runs."""
    if tracing.is_dynamo_tracing():
        if reason:
            _record_while_compiling(call[0], reason)
        return run()
    if not usage.readers or (not reason and _runs_our_op()):
        return run()
    before, start = usage.latest.kind, perf_counter()
    result = run()
    if usage.latest.kind is before:  # else torch's function has called one that we counted
        record(call, reason, perf_counter() - start)
    return result


def record(call: Described, reason: str, seconds: float) -> None:
    if not usage.readers:
        return
    function, query, keys, mask = call
    shape: tuple[int, ...]
    if query.is_nested:
        shape = tuple(length(query, axis) for axis in range(query.ndim))
    elif type(query) is Tensor and type(keys) is int:
        shape = query.shape
    else:  # a symbolic size must get no guard
        shape = tuple(n if type(n) is int else 0 for n in query.shape)
    kind = function, shape, query.dtype, mask, reason
    usage.record(kind, keys if type(keys) is int else 0, seconds)


def length(x: Tensor, axis: int) -> int:
    """Of the longest, in a nested tensor."""
    if not x.is_nested:
        return x.shape[axis] if x.ndim > 1 else 0
    if axis == 0 or x.layout is not torch.strided:
        return x.size(0) if axis == 0 else 0
    sizes = torch_internals.nested_sizes(x)
    return max(sizes[:, axis - 1 if axis > 0 else axis].tolist(), default=0)


def _runs_our_op() -> bool:
    return tracing.is_intercepting() and not torch_internals.flop_counters()


def is_small(query: Tensor, keys: int) -> bool:
    if tracing.is_compiling_or_exporting() or type(query) is not Tensor or query.is_nested:
        return False  # a graph may serve other sizes
    return type(keys) is int and query.numel() * keys < MIN_WORK


def _why_no_custom_op() -> str | None:
    traced = tracing.is_example_tracing() and not torch_internals.is_in_torch_compile()
    if traced or torch_internals.is_exporting():
        return "the program is being exported or traced"
    if not tracing.is_dynamo_tracing() and torch_internals.is_in_torch_func():
        return "a torch.func transform"
    return None


def _why_impossible(
    query: Tensor, key: Tensor, value: Tensor, others: tuple[Any, ...], head_size: int | None
) -> str | None:
    if reason := torch_internals.why_unreadable(query, key, value, *others, through_op=True):
        return reason
    if query.dtype not in _FLOATS or (query.is_cuda and query.dtype is torch.float64):
        return f"the dtype {query.dtype}"
    if query.ndim < 2 or key.ndim < 2 or value.ndim < 2:
        return "a tensor with fewer than two axes"
    is_symbolic = tracing.is_dynamo_tracing() or torch_internals.is_stand_in(query)
    if is_symbolic and torch_internals.has_unbacked(query, key):
        return "a size that depends on data"
    limit = MAX_HEAD_SIZE if query.is_cpu else _MAX_GPU_HEAD_SIZE
    if (head_size or query.shape[-1]) > limit or (head_size or value.shape[-1]) > limit:
        return f"a head size over {limit}"
    return why_no_compiler() if query.is_cpu else None


@runs_while_compiling
def why_no_compiler() -> str | None:
    return _import_error("numba")


@cache
def _import_error(name: str) -> str | None:
    try:
        import_module(name)
    except (ImportError, OSError) as error:
        return f"{name} cannot be imported: {_first_clause(error)}"
    return None


@runs_while_compiling
def _is_math_chosen() -> bool:
    return torch_internals.is_math_sdpa_chosen()


@runs_while_compiling
def _has_matrix_unit(dtype: torch.dtype) -> bool:
    return torch_internals.has_amx(dtype)


@runs_while_compiling
def _record_while_compiling(function: str, reason: str) -> None:
    usage.record(CallKind(function, (), "", "", reason), 0, 0.0)


def _first_clause(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(";")[0] or type(error).__name__
