"""The keys and values that a layer has seen so far, kept for decoding."""

import weakref
from typing import Any, NamedTuple, Self

import numpy as np

from headwise.core import arrays, tracing
from headwise.core.arrays import Array, ArrayT, is_tensor
from headwise.core.errors import ShapeError

__all__ = ["KVCache"]

_SPARE_TOKENS = 16


class Contents(NamedTuple):
    """All that a cache holds. A step replaces it whole, so one that fails changes nothing."""

    k: Array = None  # (..., kv_heads, capacity, d_k)
    v: Array = None  # (..., kv_heads, capacity, d_v)
    length: int = 0
    written: int = 0  # the buffers' first tokens that were ever handed out; `length` until a crop
    layer: weakref.ref[Any] | None = None
    contexts: tuple[Array, ...] = ()  # a copy of the context, and that copy as reordered since

    def filled(self) -> tuple[Array, Array]:
        return self.k[..., : self.length, :], self.v[..., : self.length, :]

    def extended(
        self, k: Array, v: Array, layer: Any = None, contexts: tuple[Array, ...] = ()
    ) -> "Contents":
        if not _alike(k, v):
            raise TypeError(
                f"k and v must have the same dtype and device, got {_kind(k)} and {_kind(v)}"
            )
        if k.ndim < 2 or k.shape[:-1] != v.shape[:-1]:
            raise ShapeError(
                f"k {tuple(k.shape)} and v {tuple(v.shape)} must both be (..., kv_heads, tokens, "
                "head size), and agree on every axis but the last"
            )
        if self.k is not None:
            _check_continues("k", k, self.k)
            _check_continues("v", v, self.v)
        start, stop = self.length, self.length + k.shape[-2]
        fresh = start >= self.written
        k, v = _written_to(self.k, k, start, fresh), _written_to(self.v, v, start, fresh)
        return Contents(k, v, stop, max(stop, self.written), layer, contexts)


class KVCache:
    """One layer's keys and values, as NumPy arrays or tensors.

    >>> cache = KVCache()
    >>> for _ in range(3):
    ...     k, v = cache.append(np.ones((2, 4, 1, 8)), np.ones((2, 4, 1, 8)))
    >>> cache.length, k.shape
    (3, (2, 4, 3, 8))
    """

    def __init__(self) -> None:
        self._contents = Contents()

    @property
    def length(self) -> int:
        """How many tokens it holds."""
        return self._contents.length

    def append(self, k: ArrayT, v: ArrayT) -> tuple[ArrayT, ArrayT]:
        """Add (..., kv_heads, tokens, head size) keys and values. Returns views of all so far.

        This takes amortised constant time a token, unless torch records a gradient for k or v,
        compiles or transforms the call: then the cache is copied.
        """
        if self._contents.layer is not None:
            raise ValueError("this cache belongs to a layer, which alone appends to it")
        k, v = (arrays.in_storage(arrays.as_floats(*given)) for given in [("k", k), ("v", v)])
        self._contents = self._contents.extended(k, v)
        return self._contents.filled()

    def reorder(self, indices: Any) -> None:
        """Make batch entry i what entry `indices[i]` was. Entries may repeat or be left out."""
        held = self._contents
        chosen = tracing.as_tensor(indices)
        traced = is_tensor(chosen) and is_tensor(held.k) and tracing.is_example_tracing()
        if not traced:
            chosen = arrays.HOST.integers("indices", chosen.cpu() if is_tensor(chosen) else chosen)
        if chosen.ndim != 1:
            raise ShapeError(f"indices must be a list of batch entries, got shape {chosen.shape}")
        if held.k is None:
            return
        if held.k.ndim < 4:
            raise ShapeError("reorder needs a cache of shape (batch, kv_heads, tokens, head size)")
        batch = held.k.shape[-4]
        if traced:
            if not arrays.is_integer(chosen):
                raise TypeError(f"indices must hold integers, not {arrays.dtype_name(chosen)}")
            tracing.require((chosen >= 0) & (chosen < batch), "indices must be batch entries")
        elif len(outside := chosen[(chosen < 0) | (chosen >= batch)]):
            raise ShapeError(
                f"indices holds {outside[0]}, but the cache's batch has entries 0 to {batch - 1}"
            )
        chosen, contexts = arrays.like(chosen, held.k), held.contexts
        if contexts and contexts[-1].ndim > 2:
            contexts = contexts[0], contexts[-1][..., chosen, :, :]
        k, v = (x[..., chosen, :, :, :] for x in (held.k, held.v))
        self._contents = held._replace(k=k, v=v, written=held.length, contexts=contexts)

    def crop(self, length: int) -> None:
        """Keep the first `length` tokens. Later ones are overwritten as new ones come."""
        length = arrays.as_int("length", tracing.constant("crop's length", length), 0)
        held = self._contents
        if length > held.length:
            raise ValueError(f"cannot crop to {length} tokens: the cache holds {held.length}")
        if length == 0:
            self._contents = Contents(layer=held.layer)
        elif held.contexts and length < held.length:
            raise ValueError("this cache holds a context, which stays whole; crop(0) forgets it")
        else:
            self._contents = held._replace(length=length)

    def __repr__(self) -> str:
        return f"KVCache(length={self.length})"

    def __copy__(self) -> Self:
        """A fork for the same layer. Two caches that shared a buffer would overwrite each other."""
        fork, held = type(self)(), self._contents
        fork._contents = held
        if held.k is not None:
            k, v = (x.clone() if is_tensor(x) else x.copy() for x in held.filled())
            fork._contents = held._replace(k=k, v=v, written=held.length)
        return fork

    def __deepcopy__(self, memo: Any) -> Self:
        return self.__copy__()

    def __getstate__(self) -> dict[str, Contents]:
        """Without unused capacity or its layer. The first layer to use it after loading owns it."""
        return {"_contents": self.__copy__()._contents._replace(layer=None)}


def _check_continues(name: str, new: Array, held: Array) -> None:
    if not _alike(new, held):
        raise TypeError(
            f"{name} is {_kind(new)} but the cache holds {_kind(held)}; "
            "keep the same dtype, device and autocast setting, or start a new KVCache"
        )
    if new.shape[:-2] != held.shape[:-2] or new.shape[-1] != held.shape[-1]:
        wanted = ", ".join(map(str, [*held.shape[:-2], "tokens", held.shape[-1]]))
        raise ShapeError(
            f"{name} has shape {tuple(new.shape)} but the cache holds ({wanted}); "
            "change its batch with reorder, or start a new KVCache"
        )


def _alike(x: Array, y: Array) -> bool:
    tensor = is_tensor(x)
    return tensor == is_tensor(y) and x.dtype == y.dtype and (not tensor or x.device == y.device)


def _kind(x: Array) -> str:
    return f"{x.dtype} on {x.device}" if is_tensor(x) else f"NumPy {x.dtype}"


def _written_to(buffer: Array | None, new: Array, start: int, fresh: bool) -> Array:
    """The buffer, or a larger one, with `new` from token `start` on."""
    tensor, stop = is_tensor(new), start + new.shape[-2]
    # What torch records, it must see without a write in place.
    if tensor and (tracing.is_intercepting() or tracing.needs_grad(new, buffer)):
        parts = [new] if buffer is None else [buffer[..., :start, :], new]
        return arrays.library(new).cat(parts, -2)
    if buffer is None or stop > buffer.shape[-2] or (tensor and _is_frozen(buffer)):
        shape = (*new.shape[:-2], stop + stop // 2 + _SPARE_TOKENS, new.shape[-1])
        larger = new.new_empty(shape) if tensor else np.empty(shape, new.dtype)
        if buffer is not None:
            larger[..., :start, :] = buffer[..., :start, :]
        buffer = larger
    # Backward may need earlier views for q's gradient. Unused capacity is in none of them, so it is
    # written through .data, which leaves their version counter unchanged.
    target: Array = buffer.data if tensor and fresh else buffer
    target[..., start:stop, :] = new
    return buffer


def _is_frozen(buffer: Array) -> bool:
    """Made in another mode of torch, whose tensors this one may not write to."""
    outside = not arrays.library(buffer).is_inference_mode_enabled()
    return buffer.requires_grad or (outside and buffer.is_inference())
