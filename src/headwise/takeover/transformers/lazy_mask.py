"""The backend's mask function, and the tensor in which its result travels through a model.

Models slice their mask, add to it, or use it in attention of their own. So what they get acts as
the eager backend's additive mask, and is materialized the moment that anything reads it. Where
nothing does, the attention function takes its structure, and no n x n array is ever made.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from headwise.core import torch_internals, tracing
from headwise.masks import Mask
from headwise.takeover.transformers import configs, patterns
from headwise.takeover.transformers.patterns import Layout, Predicate

_MASK_FUNCTIONS = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
_NO_SKIPPING = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


class Structure:
    """One forward pass's mask, built once for all the layers."""

    def __init__(self, mask: Mask | Tensor | None, layout: Layout, request: dict[str, Any]) -> None:
        self.mask = mask
        self.layout = layout
        self.request = request  # the mask function's arguments
        self.dense: Tensor | None = None  # once set it counts instead: a model may write to it
        self._by_backend: dict[str, Any] = {}

    @property
    def same_for_all_queries(self) -> bool:
        return self.request["mask_function"] is masking_utils.bidirectional_mask_function

    def materialize(self) -> Tensor:
        if self.dense is None:
            self.dense = masking_utils.eager_mask(**self.request | _NO_SKIPPING)
        return self.dense

    def for_backend(self, name: str) -> Any:
        """The mask that another backend would have made."""
        if self.dense is None and name not in self._by_backend:
            self._by_backend[name] = _MASK_FUNCTIONS[name](**self.request)
        return self._by_backend[name] if self.dense is None else self.dense


class LazyMask(Tensor):
    """(batch, 1, n_q, n_k). Its storage is one NaN, so that reading past this class is noticed."""

    structure: Structure

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READS_NO_VALUES:
            with torch_internals.without_subclass_overrides():
                return func(*args, **kwargs)
        if args and isinstance(args[0], cls) and _changes_nothing(func, args, kwargs):
            return args[0]
        return _on_dense(func, args, kwargs)


class _StoragelessMask(LazyMask):
    """For torch.export and make_fx, whose fake tensors cannot be given another class."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_dense(func, args, kwargs or {})


def _on_dense(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = torch_internals.map_instances(
        LazyMask, lambda x: x.structure.materialize(), (args, kwargs)
    )
    return func(*args, **kwargs)


# What models and torch.compile ask of a tensor without reading it.
_PROPERTIES = (
    "shape ndim dtype device layout requires_grad grad grad_fn _base is_leaf is_cpu is_cuda "
    "is_meta is_sparse is_nested is_mkldnn is_quantized"
)
_METHODS = (
    "size dim numel stride storage_offset untyped_storage is_floating_point is_conj is_neg "
    "_is_view __len__"
)
_READS_NO_VALUES = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
)


def _changes_nothing(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """What `generate`, checkpointing, device hooks and many models do to a mask in passing."""
    if func in (Tensor.contiguous, Tensor.detach):
        return True
    mask = args[0]
    if func is Tensor.to:
        probe = torch.empty(0, dtype=mask.dtype, device=mask.device)
        return probe.to(*args[1:], **kwargs) is probe
    if func is Tensor.__getitem__:
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        if tracing.is_example_tracing():  # a bound may take in all of the example only
            return len(index) <= 4 and all(map(_is_unbounded, index))
        return len(index) <= 4 and all(
            isinstance(part, slice) and part.indices(size) == (0, size, 1)
            for part, size in zip(index, mask.shape, strict=False)
        )
    return False


def _is_unbounded(part: Any) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Predicate = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    **others: Any,
) -> Any:
    """Called by transformers once a forward pass for each kind of layer."""
    request = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "dtype": dtype,
        "device": device,
        **others,
    }
    if torch.device(device).type != "cpu":
        own = configs.own_backend(config := others.get("config"))
        if own in configs.DELEGATES and not configs.is_watched(config):
            theirs = _MASK_FUNCTIONS[own](**request)
            # For SDPA, None may mean causal. A model that reads our name would not know that.
            if theirs is not None or q_length == 1:
                return theirs
    if isinstance(q_offset, Tensor):  # a static cache's counter, which it goes on to change
        q_offset = int(q_offset) if tracing.can_read(q_offset) else q_offset.clone()
        request["q_offset"] = q_offset
    layout = Layout(batch_size, q_length, kv_length, q_offset - kv_offset, kv_offset)
    mask: Mask | Tensor | None
    try:
        mask = patterns.translate(mask_function, layout)
        if attention_mask is not None:
            padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
            mask = patterns.both(mask, patterns.real_keys(padding.bool(), layout))
    except patterns.UnknownPattern:
        mask = masking_utils.sdpa_mask(**request | _NO_SKIPPING)
    if mask is None and others.get("allow_is_bidirectional_skip"):
        return None

    blank = torch.full((), torch.nan, dtype=dtype, device=device)
    shape = batch_size, 1, q_length, kv_length
    if type(blank) is Tensor:
        lazy = blank.expand(shape).as_subclass(LazyMask)
    else:
        lazy = torch_internals.storageless(
            _StoragelessMask, shape, (0, 0, 0, 0), dtype=dtype, device=blank.device
        )
    lazy.structure = Structure(mask, layout, request)
    return lazy
