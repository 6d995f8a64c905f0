"""The one bridge to torch, for both devices: autograd, autocast, vmap and torch.compile.

A call takes the cheapest of three routes. If torch need not see it, `functional` goes straight to
the kernel. If it only needs a gradient, `eager` wraps the kernel. Whatever traces or transforms
the call gets the custom ops of `ops`.
"""

from typing import Any

from headwise.core.errors import Unsupported, needs_extra

with needs_extra("torch"):
    import torch
    from torch import Tensor
    from torch.autograd import forward_ad

from headwise.autograd import eager, flops, onnx, ops, schema
from headwise.autograd.gradients import readable
from headwise.core import arrays, problem, torch_internals, tracing
from headwise.core.expression import binding
from headwise.core.mask import Mask
from headwise.core.options import SCORE_OPTIONS, Options
from headwise.core.torch_internals import why_unreadable

__all__ = [
    "attention",
    "draw_seed",
    "is_direct",
    "is_tracked",
    "prepare",
    "readable",
]

_WITHOUT_GRADIENT = [name for name, option in SCORE_OPTIONS.items() if not option.has_gradient]
_NO_TENSORS = (float, Mask, int)
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def is_direct(q: Tensor, k: Any, v: Any, options: Options) -> bool:
    """A quick test for the common case, in which `prepare` and `is_tracked` have nothing to do."""
    for x in options:
        if x is not None and type(x) not in _NO_TENSORS:
            return False
    if options.dropout or why_unreadable(q, k, v) or torch.is_autocast_enabled("cpu"):
        return False
    dtype, grad_mode = q.dtype, torch.is_grad_enabled()
    for x in q, k, v:
        if not (isinstance(x, Tensor) and x.dtype is dtype and x.is_cpu):
            return False
        if grad_mode and x.requires_grad:
            return False
    return dtype in _FLOATS


def prepare(q: Tensor, k: Any, v: Any, options: Options) -> tuple[Tensor, Tensor, Tensor, Options]:
    """Apply autocast, check dtypes and devices, draw dropout's seed, and trace the score_mod."""
    on_cpu = q.is_cpu
    device = "cpu" if on_cpu else q.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        q, k, v = _autocast(q, dtype), _autocast(k, dtype), _autocast(v, dtype)
    if not (
        isinstance(k, Tensor)
        and isinstance(v, Tensor)
        and q.dtype == k.dtype == v.dtype
        and q.dtype in _FLOATS
        and (k.is_cpu and v.is_cpu if on_cpu else q.device == k.device == v.device)
    ):
        q, k, v = problem.check_inputs(q=q, k=k, v=v)
    if tracing.is_intercepting() and tracing.is_example_tracing():
        options = Options._make(map(_as_recorded, Options._fields, options))
    if options.dropout and options.seed is None:
        options = options._replace(seed=draw_seed())
    if options.score_mod is not None:
        options = options._replace(score_mod=binding.score_mod(options.score_mod, q.element_size()))
    for name in _WITHOUT_GRADIENT:
        if (x := getattr(options, name)) is not None and isinstance(x, Tensor):
            _refuse_derivative(name, x)
    return readable("q", q), readable("k", k), readable("v", v), options


def draw_seed() -> Tensor:
    """Dropout's seed, from the CPU's generator on any device, so reading it waits for nothing."""
    return torch.randint(2**63 - 1, (), device="cpu")


def is_tracked(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    """Whether torch must see the call. If not, it goes straight to the kernel, which is cheaper."""
    inputs = _differentiable(q, k, v, options)
    return why_unreadable(*inputs) is not None or tracing.needs_grad(*inputs)


def attention(
    q: Tensor, k: Tensor, v: Tensor, options: Options, backend: str
) -> tuple[Tensor, Tensor]:
    """(out, lse) of a call that torch tracks."""
    if onnx.is_exporting():
        return onnx.attention(q, k, v, options)
    if counters := torch_internals.flop_counters():
        # A counter must not change the route: a checkpoint may be run again with or without it.
        with torch_internals.outside_innermost_dispatch_mode():
            results = attention(q, k, v, options, backend)
        flops.count(counters[0], q, k, v)
        return results
    if not tracing.is_compiling_or_exporting():
        # Backward reads the options again, and autograd notices changes to tensors only.
        mask = options.mask
        options = Options._make(map(arrays.snapshot, options))
        if isinstance(mask, Mask):
            options = options._replace(mask=mask._snapshot())
    if not why_unreadable(*_differentiable(q, k, v, options)):
        out, lse = eager.attention(q, k, v, options, backend)
    elif not tracing.is_transforming():
        out, lse, _ = ops.forward_op(*schema.flatten(q, k, v, options, backend))
    else:
        apply = ops.Transformable.apply
        if tracing.is_compiling_or_exporting():
            from headwise.autograd.opaque import apply
        out, lse, _ = apply(*schema.spread(schema.flatten(q, k, v, options, backend)))
    return out.to(q.dtype), lse


def _differentiable(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Any, ...]:
    return q, k, v, options.bias, options.sinks, *eager.captured(options)


def _as_recorded(name: str, x: Any) -> Any:
    """An option that was computed from the example's sizes or values, as the op can take it."""
    if name == "dropout" or (name in SCORE_OPTIONS and not SCORE_OPTIONS[name].is_array):
        return x if tracing.needs_grad(x) else tracing.constant(name, x)
    return x if name == "offset" and isinstance(x, torch.SymInt) else tracing.as_tensor(x)


def _autocast(x: Any, dtype: torch.dtype) -> Any:
    eligible = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
    return arrays.cast(x, dtype) if eligible else x


def _refuse_derivative(name: str, x: Tensor) -> None:
    dual = tracing.is_transforming() and forward_ad.unpack_dual(x).tangent is not None
    if dual or tracing.needs_grad(x):
        raise Unsupported(
            f"{name} requires grad, but only q, k, v, bias and sinks get gradients; "
            "detach it, or fold it into q or bias"
        )
