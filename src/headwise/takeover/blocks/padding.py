"""`unpad`: which padded positions a block need not compute, and zeros in those that it did."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headwise.core import arrays, torch_internals
from headwise.takeover.adapters.attention import Padding
from headwise.takeover.blocks import code

ALWAYS_ZERO = "_headwise_unpad"  # an attribute of the class of a block, under unpad=True

# During a call whose result leaves the padded positions out: whether nothing else can see them.
_is_unseen: ContextVar[Callable[[], bool] | None] = ContextVar("is_unseen", default=None)


def is_always_zero(block: nn.Module) -> bool:
    return hasattr(type(block), ALWAYS_ZERO)


@contextmanager
def dropped_by(model: nn.Module) -> Iterator[None]:
    """Within the block, the model's result depends on no padded position but perhaps the first."""

    @cache
    def is_unseen() -> bool:
        parts = list(model.modules())
        hooks = [hook for x in parts for hook in torch_internals.forward_hooks(x)]
        sources = {getattr(hook, "__module__", None) for hook in hooks}
        if not sources <= {"transformers.utils.output_capturing"}:  # idle without hidden states
            return False
        forwards = {vars(x).get("forward") or type(x).forward for x in parts}
        return all(map(code.is_unpatched, forwards))

    token = _is_unseen.set(is_unseen)
    try:
        yield
    finally:
        _is_unseen.reset(token)


def to_compute(block: nn.Module, real: Tensor | None) -> np.ndarray | None:
    """The positions that the block must compute, or None for all. `real` is (batch, tokens)."""
    always, is_unseen = is_always_zero(block), _is_unseen.get()
    if real is None or not (always or is_unseen):
        return None
    chosen = arrays.to_numpy(real) != 0
    if not always:
        chosen[:, 0] = True  # a classifier reads the first position, even if that is padding
    if chosen.all() or not chosen.any() or not (always or (is_unseen and is_unseen())):
        return None
    return chosen


def zeroed(block: nn.Module, out: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What the block's own forward returned for these arguments, with zeros at the padding."""
    if isinstance(out, tuple):
        return zeroed(block, out[0], args, kwargs), *out[1:]
    name = "src_key_padding_mask" if hasattr(block, "linear1") else "attention_mask"
    place = _position_of(type(block), name)
    mask = args[place] if place < len(args) else kwargs.get(name)
    if name == "attention_mask" or mask is None:
        return zeroed_by(mask, out)
    hidden = mask if mask.dtype is torch.bool else mask.isneginf()
    in_order = out.ndim == 2 or block.self_attn.batch_first  # type: ignore[union-attr]
    return out.masked_fill((hidden if in_order else hidden.T)[..., None], 0)


def zeroed_by(mask: Any, out: Tensor) -> Tensor:
    """`out` is (batch, tokens, width), for the queries of one of transformers' masks."""
    n, structure = out.shape[1], getattr(mask, "structure", None)
    if structure is not None:
        if (real := structure.request["attention_mask"]) is None:
            return out
        first = structure.layout.first_key + structure.layout.offset
        positions = first + torch.arange(n, device=real.device)
        real = real[:, positions.clamp(max=real.shape[1] - 1)]
    elif mask is None:
        return out
    elif (real := mask.real if isinstance(mask, Padding) else mask).shape[-1] != n:
        return out  # it does not say which of the keys are these tokens
    if real.ndim == 4:  # padding is what no query sees
        shown = real if real.dtype is torch.bool else real > torch.finfo(real.dtype).min
        real = shown.any(2).any(1)
    return out.masked_fill(real[:, :, None] == 0, 0)


@torch_internals.runs_while_compiling
def _position_of(kind: type, name: str) -> int:
    return list(inspect.signature(kind.forward).parameters).index(name) - 1  # type: ignore[attr-defined]
