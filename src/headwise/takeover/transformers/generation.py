"""`generate` on an accelerated model appends to its KV cache in place.

transformers' dynamic cache concatenates, which copies it for every token. For the length of one
`generate`, its layers become subclasses whose tensors are views of buffers with room to spare.
Afterwards they are transformers' own again, with contiguous tensors.
"""

import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import GenerationMixin
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from headwise.core import tracing

_MIN_BYTES = 2**16  # a smaller tensor is copied faster than it is appended to
_SPARE_TOKENS = 64


class _Buffers(TorchFunctionMode):
    """Turns a layer's `torch.cat` into an append, and leaves the rest of its update as it is."""

    def __init__(self) -> None:
        super().__init__()
        # The views keep a buffer alive, so one that the layer has outgrown or dropped is freed.
        self._storages = weakref.WeakSet[Any]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.cat and kwargs == {"dim": -2} and _can_append(*args[0]):
            return self._append(*args[0])
        return func(*args, **(kwargs or {}))

    def holds(self, x: Tensor | None) -> bool:
        return x is not None and x.untyped_storage() in self._storages

    def _append(self, old: Tensor, new: Tensor) -> Tensor:
        batch, heads, n, size = old.shape
        shape = batch, heads, n + new.shape[2], size
        if self.holds(old) and _room(old) >= shape[2]:
            joined = old.as_strided(shape, old.stride())
        else:
            buffer = old.new_empty(batch, heads, shape[2] + shape[2] // 8 + _SPARE_TOKENS, size)
            self._storages.add(buffer.untyped_storage())
            joined = buffer[:, :, : shape[2]]
            joined[:, :, :n] = old
        joined[:, :, n:] = new
        return joined


def _can_append(old: Tensor, *rest: Tensor) -> bool:
    if len(rest) != 1 or type(old) is not Tensor or old.ndim != 4:
        return False
    (new,) = rest
    fits = new.shape[:2] == old.shape[:2] and new.shape[3:] == old.shape[3:]
    alike = type(new) is Tensor and (new.dtype, new.device) == (old.dtype, old.device)
    return fits and alike and not tracing.needs_grad(old, new)


def _room(view: Tensor) -> int:
    """The tokens from a view's first to its buffer's end; 0 if it is no plain range of tokens."""
    batch_step, head_step, token_step, step = view.stride()
    whole = step == 1 and token_step == view.shape[3] and batch_step == head_step * view.shape[1]
    if not (whole and head_step and token_step):
        return 0
    return (head_step - int(view.storage_offset()) % head_step) // token_step


class _Layer(DynamicLayer):
    keys: Any
    values: Any
    _buffers: _Buffers

    def update(self, *args: Any, **kwargs: Any) -> Any:
        update = super().update
        if tracing.is_intercepting() or self.keys is None or self.keys.nbytes < _MIN_BYTES:
            return update(*args, **kwargs)
        with self._buffers:
            return update(*args, **kwargs)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Only the beams that continue another one are copied."""
        held = self._buffers.holds(self.keys) and self._buffers.holds(self.values)
        if not held or len(beam_idx) != len(self.keys):
            return super().reorder_cache(beam_idx)
        sources = beam_idx.to(self.keys.device)
        (moved,) = torch.where(sources != torch.arange(len(sources), device=sources.device))
        for x in self.keys, self.values:
            x[moved] = x[sources[moved]]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy made during `generate` is an ordinary layer, and shares no buffer."""
        return object.__new__, (_plain_class(self),), _plain_state(self)


class _SlidingWindowLayer(_Layer, DynamicSlidingWindowLayer):
    pass


_IN_PLACE: dict[type, type] = {DynamicLayer: _Layer, DynamicSlidingWindowLayer: _SlidingWindowLayer}

# The layers that the running `generate` has converted. Those of a cache that it drops are gone.
_converted: ContextVar[weakref.WeakSet[Any] | None] = ContextVar("converted", default=None)


def _plain_class(layer: _Layer) -> type:
    return type(layer).__bases__[-1]


def _plain_state(layer: _Layer) -> dict[str, Any]:
    state = dict(vars(layer))
    buffers = state.pop("_buffers")
    for name in "keys", "values":
        if buffers.holds(state[name]):
            state[name] = state[name].clone(memory_format=torch.contiguous_format)
    return state


def _convert(arguments: Iterable[Any], converted: weakref.WeakSet[Any]) -> None:
    for given in arguments:
        cache = getattr(given, "self_attention_cache", given)
        if isinstance(cache, Cache) and not cache.offloading:
            for layer in cache.layers:
                if type(layer) in _IN_PLACE:
                    layer.__class__, layer._buffers = _IN_PLACE[type(layer)], _Buffers()
                    converted.add(layer)


def append_in_place(backend: str) -> None:
    """For every model that uses this attention backend."""
    generate: Callable[..., Any] = GenerationMixin.generate
    prepare: Callable[..., Any] = GenerationMixin._prepare_cache_for_generation

    @wraps(generate)
    def restoring(model: Any, *args: Any, **kwargs: Any) -> Any:
        if tracing.is_intercepting():
            return generate(model, *args, **kwargs)
        converted = weakref.WeakSet[Any]()
        token = _converted.set(converted)
        try:
            return generate(model, *args, **kwargs)
        finally:
            _converted.reset(token)
            for layer in converted:
                layer.__dict__, layer.__class__ = _plain_state(layer), _plain_class(layer)

    @wraps(prepare)
    def converting(
        model: Any, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = prepare(model, generation_config, model_kwargs, *args, **kwargs)
        ours = model.config.get_text_config(decoder=True)._attn_implementation == backend
        if ours and not tracing.is_intercepting() and (converted := _converted.get()) is not None:
            _convert(model_kwargs.values(), converted)
        return result

    GenerationMixin.generate = restoring
    GenerationMixin._prepare_cache_for_generation = converting
