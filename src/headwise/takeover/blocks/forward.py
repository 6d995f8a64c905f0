"""What runs in place of a block's `forward`: one plan, or its own if anything could tell."""

import inspect
import weakref
from collections.abc import Callable
from importlib import import_module
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from headwise import hooks
from headwise.backends import host
from headwise.core import torch_internals
from headwise.core.errors import ShapeError, Unsupported
from headwise.takeover import routing, usage
from headwise.takeover.blocks import padding, reading
from headwise.takeover.blocks.snapshot import Refusal, Snapshot
from headwise.takeover.subclasses import original_class

_DTYPES = torch.float32, torch.bfloat16, torch.float16
_TRIAL_TOKENS = 7


class Prepared:
    """A block as it was last read."""

    def __init__(self, module: nn.Module) -> None:
        self.reading = reading.read(module)
        kind = "torch_layer" if self.reading.family.model == "torch" else "transformers_layer"
        self.calls: Any = import_module(f"{__package__}.{kind}")
        self.snapshot = Snapshot(module, self.reading.classes, self.calls.settings(self.reading))
        self.weights: Any = None
        self.dtype = self.current_dtype()
        self.parameters = list(inspect.signature(original_class(module).forward).parameters)[1:]
        self.agrees: bool | None = None  # with the block's own forward

    def current_dtype(self) -> torch.dtype:
        return self.reading.attentions[0].layer.out.weight.dtype


_prepared = weakref.WeakKeyDictionary[nn.Module, Prepared | Refusal]()
_agreeing: set[Any] = set()  # the kinds of block that have


def run(forward: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`forward(module, *args, **kwargs)`, as one plan if that can be."""
    if torch_internals.is_intercepting():
        return _run_own(forward, module, args, kwargs)
    x = args[0] if args else kwargs.get("hidden_states", kwargs.get("src"))
    if not isinstance(x, Tensor):
        return forward(module, *args, **kwargs)
    start = perf_counter()
    try:
        prepared = _prepare(forward, module, x)
        arguments = dict(zip(prepared.parameters, args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs):
            raise Unsupported("arguments that do not fit its forward")
        out = prepared.calls.run(module, prepared, arguments)
    except (Unsupported, ShapeError) as error:
        if usage.readers:
            routing.record(_described(x), str(error), 0.0)
    else:
        if usage.readers:
            routing.record(_described(x), "", perf_counter() - start)
        return out
    return _run_own(forward, module, args, kwargs)


def forget(module: nn.Module) -> None:
    _prepared.pop(module, None)


def _run_own(forward: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    out = forward(module, *args, **kwargs)
    if not padding.is_always_zero(module):
        return out
    return padding.zeroed(module, out, args, kwargs)


def _described(x: Tensor) -> routing.Described:
    return usage.BLOCK, x, routing.length(x, 1), ""


def _prepare(forward: Callable[..., Any], module: nn.Module, x: Tensor) -> Prepared:
    if not x.is_cpu or x.dtype not in _DTYPES:
        raise Unsupported(f"the dtype {x.dtype}" if x.is_cpu else f"tensors on {x.device.type}")
    if x.requires_grad and torch.is_grad_enabled():
        raise Unsupported("gradients are on; call the model under torch.no_grad()")
    if torch_internals.has_global_forward_hooks():
        raise Unsupported("a hook on every module")
    if reason := routing.why_unwanted():
        raise Unsupported(reason)
    prepared = _read(module)
    for attention in prepared.reading.attentions:
        if hooks.is_hooked(attention.module):
            raise Unsupported("survey, edit or observe has chosen this layer")
    prepared.weights = host.read_weights(prepared.reading.block, prepared.weights)
    if prepared.agrees is None:
        prepared.agrees = _agrees(forward, module, prepared)
    if not prepared.agrees:
        raise Unsupported("on a trial input, its own forward gave other results than ours")
    return prepared


def _read(module: nn.Module) -> Prepared:
    """Reading takes as long as a small block's own forward, so either outcome is kept."""
    last = _prepared.get(module)
    if isinstance(last, Prepared):
        if last.snapshot.holds(module) and last.dtype is last.current_dtype():
            return last
    elif last is not None and last.holds():
        raise Unsupported(last.reason)
    try:
        prepared = _prepared[module] = Prepared(module)
    except Unsupported as error:
        _prepared[module] = Refusal(module, str(error))
        raise
    return prepared


def _agrees(forward: Callable[..., Any], module: nn.Module, prepared: Prepared) -> bool:
    """Run both ways, once for each kind of block. That catches a change in a new transformers."""
    found, dtype = prepared.reading, prepared.weights.dtype
    kind = tuple(found.classes), prepared.weights.layout, [x[2:] for x in found.attentions]
    if (key := (*kind[:2], *kind[2])) in _agreeing:
        return True
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(dtype)

    arguments = prepared.calls.trial_arguments(prepared, normal, _TRIAL_TOKENS)
    with torch.no_grad(), usage.uncounted():
        ours = prepared.calls.run(module, prepared, dict(arguments))
        own = forward(module, **arguments)
    ours, own = (x[0].float() if isinstance(x, tuple) else x.float() for x in (ours, own))
    tolerance = max(1e-4, 8 * torch.finfo(dtype).eps)
    if not (ours - own).abs().max() <= tolerance * own.abs().max():
        return False
    _agreeing.add(key)
    return True
