"""Appends to transformers' KV caches in place, where they would copy themselves for every token.

A dynamic layer gets a subclass that keeps its tokens in buffers with room to spare. Whoever reads
its `keys` or `values` gets contiguous tensors, which the layer then holds as transformers' own
does. The buffers are given up at that moment, so a tensor that a caller keeps never changes.
"""

from abc import ABCMeta
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
    StaticLayer,
)

from headwise.core import tracing
from headwise.core.blocks import CachedKeys
from headwise.core.errors import Unsupported

Shape = tuple[int, ...]  # (batch, kv_heads, tokens, head size)

_MIN_BYTES = 2**16  # torch copies a smaller tensor faster than it appends to one
_SPARE_TOKENS = 64


class Room(NamedTuple):
    """Where a call's keys and values go. The layer holds them only after `commit`."""

    layer: Any
    cached: CachedKeys
    first_held: int  # a sliding window may hold more tokens than the call sees
    count: int  # type: ignore[assignment]

    def commit(self) -> None:
        if type(self.layer) is StaticLayer:
            self.layer.cumulative_length += self.count
        else:
            self.layer._commit(self)


def reserve(cache: Any, index: int, shape: Shape, dtype: torch.dtype) -> Room:
    """Room in one layer of a cache for new keys of this shape, and as many values."""
    layer = convert(cache, index)
    if isinstance(layer, _InPlace):
        return layer._reserve(shape, shape, dtype)
    if type(layer) is not StaticLayer:
        raise Unsupported(f"a {type(cache if layer is None else layer).__name__}")
    if not layer.is_initialized:
        layer.lazy_initialization(*[torch.empty(shape, dtype=dtype, device="cpu")] * 2)
    _check_fits(layer.keys, shape, dtype)
    _check_fits(layer.values, shape, dtype)
    capacity, length = layer.keys.shape[2], int(layer.cumulative_length)
    return Room(layer, CachedKeys(layer.keys, layer.values, 0, capacity, length), 0, shape[2])


def convert(cache: Any, index: int) -> Any:
    """A cache's layer for self-attention, in place if it can be; None for an unknown cache."""
    if type(cache) is EncoderDecoderCache:
        cache = cache.self_attention_cache
    if getattr(type(cache), "update", None) is not Cache.update or "update" in vars(cache):
        return None
    if cache.offloading or type(index) is not int or not _is_stock(Cache):
        return None
    layers = cache.layers
    while len(layers) <= index and cache.layer_class_to_replicate is DynamicLayer:
        layers.append(DynamicLayer())
    if index >= len(layers) or "update" in (state := vars(layer := layers[index])):
        return None
    if not _is_stock(layer._own_class() if isinstance(layer, _InPlace) else type(layer)):
        return None
    kind = _SUBCLASSES.get(type(layer))
    if kind is not None and state.get("sliding_window", 2) > 1:
        state["_keys"], state["_values"] = state.pop("keys"), state.pop("values")
        layer.__class__ = kind
    return layer


def _is_stock(kind: Any) -> bool:
    source = getattr(getattr(kind, "update", None), "__globals__", {}).get("__name__")
    return source == DynamicLayer.__module__


def _check_fits(held: Tensor, shape: Shape, dtype: torch.dtype) -> None:
    sizes = held.shape
    if len(sizes) != 4 or (sizes[0], sizes[1], sizes[3]) != (shape[0], shape[1], shape[3]):
        raise Unsupported("a cache of another shape")
    if held.dtype is not dtype:
        raise Unsupported("a cache of another dtype")


class _PassesAsOwnClass(ABCMeta):
    """For transformers' `type(layer) in (...)`. With equal hashes, `isinstance` would err."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._own_class()  # type: ignore[attr-defined]

    __hash__ = type.__hash__


class _InPlace(DynamicLayer, metaclass=_PassesAsOwnClass):
    _keys: Any  # as transformers' own layer holds them, while there are no buffers
    _values: Any
    _buffers: tuple[Tensor, Tensor] | None = None
    _start = _stop = 0  # the buffers' tokens that it holds
    _lent = 0  # `update` has returned views of the tokens before this, so they stay as they are

    @property
    def keys(self) -> Any:
        self._give_up_buffers()
        return self._keys

    @keys.setter
    def keys(self, keys: Any) -> None:
        self._give_up_buffers()
        self._keys = keys

    @property
    def values(self) -> Any:
        self._give_up_buffers()
        return self._values

    @values.setter
    def values(self, values: Any) -> None:
        self._give_up_buffers()
        self._values = values

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (room := self._room_for(key_states, value_states)) is None:
            return super().update(key_states, value_states, *args, **kwargs)
        keys, values, start, stop, write_at = room.cached
        keys[:, :, write_at:stop], values[:, :, write_at:stop] = key_states, value_states
        self._commit(room)
        self._lent = stop
        return keys[:, :, start:stop], values[:, :, start:stop]

    def get_seq_length(self) -> int:
        if self._buffers is None or self.is_sliding:
            return super().get_seq_length()
        return self._stop - self._start

    def crop(self, tokens_to_remove: int) -> None:
        is_plain = type(tokens_to_remove) is int and not self.is_sliding
        if self._buffers is None or not (
            is_plain and self._start - self._stop < tokens_to_remove < 0
        ):
            return super().crop(tokens_to_remove)
        self._stop += tokens_to_remove

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self._buffers is None:
            return super().reorder_cache(beam_idx)
        keys, values = (x.index_select(0, beam_idx.to(x.device)) for x in self._buffers)
        self._buffers, self._lent = (keys, values), 0

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is transformers' own layer."""
        keys, values = self.keys, self.values
        ours = "_keys", "_values", "_buffers", "_start", "_stop", "_lent"
        state = {name: x for name, x in vars(self).items() if name not in ours}
        return object.__new__, (self._own_class(),), state | {"keys": keys, "values": values}

    def __repr__(self) -> str:
        return self._own_class().__name__

    @classmethod
    def _own_class(cls) -> type:
        return DynamicSlidingWindowLayer if cls.is_sliding else DynamicLayer

    def _give_up_buffers(self) -> None:
        if (buffers := self._buffers) is not None:
            held = slice(self._start, self._stop)
            self._keys, self._values = _own_copy(buffers[0], held), _own_copy(buffers[1], held)
            self._buffers = None

    def _room_for(self, keys: Tensor, values: Tensor) -> Room | None:
        if tracing.is_intercepting() or torch.is_grad_enabled() or not _is_stock(self._own_class()):
            return None
        if self._buffers is None and (self._keys is None or self._keys.nbytes < _MIN_BYTES):
            return None
        if not (tracing.can_read(keys) and tracing.can_read(values) and keys.dtype is values.dtype):
            return None
        if not (keys.ndim == values.ndim == 4 and keys.shape[:3] == values.shape[:3]):
            return None
        try:
            return self._reserve(keys.shape, values.shape, keys.dtype)
        except Unsupported:
            return None

    def _reserve(self, key_shape: Shape, value_shape: Shape, dtype: torch.dtype) -> Room:
        buffers, start, stop, n = self._buffers, self._start, self._stop, key_shape[2]
        is_first = buffers is None
        if buffers is None:
            buffers, start = (self._keys, self._values), 0
            stop = self._keys.shape[-2] if self.is_initialized and self._keys.numel() else 0
            if stop and not all(tracing.can_read(x) and not tracing.needs_grad(x) for x in buffers):
                raise Unsupported("a cache that is not on the CPU, or needs gradients")
        if stop:
            _check_fits(buffers[0], key_shape, dtype)
            _check_fits(buffers[1], value_shape, dtype)
        if (
            is_first
            or stop + n > buffers[0].shape[2]
            or stop < self._lent
            or _is_frozen(buffers[0])
        ):
            # The first append leaves no room to spare: many caches never get a second, and one
            # that is read at every step then costs one copy a step, as transformers' own does.
            length = stop - start + n
            capacity = length if is_first else length + length // 8 + _SPARE_TOKENS
            keys, values = (
                torch.empty((*shape[:2], capacity, shape[3]), dtype=dtype, device="cpu")
                for shape in (key_shape, value_shape)
            )
            if stop:
                keys[:, :, : stop - start] = buffers[0][:, :, start:stop]
                values[:, :, : stop - start] = buffers[1][:, :, start:stop]
            buffers, start, stop = (keys, values), 0, stop - start
        first_seen = max(start, stop - self.sliding_window + 1) if self.is_sliding else start
        return Room(self, CachedKeys(*buffers, first_seen, stop + n, stop), start, n)

    def _commit(self, room: Room) -> None:
        keys, values, _, stop, _ = room.cached
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        if self._buffers is None or self._buffers[0] is not keys:
            self._buffers, self._keys, self._values, self._lent = (keys, values), None, None, 0
        self._start, self._stop = room.first_held, stop
        if self.is_sliding:
            self.cumulative_length += room.count
            if not getattr(self, "record_past", False):
                self._start = max(room.first_held, stop - self.sliding_window + 1)


class _SlidingInPlace(_InPlace, DynamicSlidingWindowLayer):
    pass


_SUBCLASSES: dict[type, type] = {DynamicLayer: _InPlace, DynamicSlidingWindowLayer: _SlidingInPlace}


def _own_copy(buffer: Tensor, tokens: slice) -> Tensor:
    if tokens.stop - tokens.start == buffer.shape[2]:
        return buffer
    return buffer[:, :, tokens].clone(memory_format=torch.contiguous_format)


def _is_frozen(buffer: Tensor) -> bool:
    """Made in inference mode, outside which torch may not write to it."""
    return buffer.is_inference() and not torch.is_inference_mode_enabled()
