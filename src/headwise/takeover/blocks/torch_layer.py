"""A call of nn.TransformerEncoderLayer as a call of its block."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from headwise import block, masks
from headwise.compat import multihead
from headwise.core import torch_internals
from headwise.core.blocks import AttentionCall
from headwise.core.errors import Unsupported
from headwise.core.options import Options
from headwise.takeover.blocks import padding
from headwise.takeover.blocks.reading import Reading


def settings(reading: Reading) -> list[tuple[Any, str]]:
    return []


def run(module: nn.Module, prepared: Any, arguments: dict[str, Any]) -> Tensor:
    attention = prepared.reading.attentions[0]
    x, pairs = arguments["src"], arguments.get("src_mask")
    hidden, is_causal = arguments.get("src_key_padding_mask"), bool(arguments.get("is_causal"))
    if not arguments.keys() <= set(prepared.parameters) or (is_causal and pairs is None):
        raise Unsupported("arguments that do not fit its forward")
    if x.is_nested:
        if pairs is not None or hidden is not None or not attention.module.batch_first:
            raise Unsupported("nested tensors")
        return _run_nested(prepared, x)
    if x.ndim not in (2, 3):
        raise Unsupported("an input that is not (batch, tokens, width)")
    batch_first = (
        x[None] if x.ndim == 2 else x if attention.module.batch_first else x.transpose(0, 1)
    )
    batch, n, _ = batch_first.shape
    # torch's fast path reads any other float as "hidden", and its ordinary path adds it.
    hidden, pairs = _as_booleans(hidden), _as_booleans(pairs)
    # Its ordinary path also trusts the hint, and its fast path the mask.
    if is_causal and pairs is not None and not torch.equal(pairs, torch.ones_like(pairs).triu(1)):
        raise Unsupported("is_causal=True with a mask that is not causal")
    hidden, pairs = multihead.shape_masks(
        hidden, pairs, (batch, attention.layer.heads, n, n), x.ndim == 3
    )
    options = Options(**multihead.attention_options(hidden, pairs, is_causal, 0.0))
    real = None if hidden is None else padding.to_compute(module, ~hidden[:, 0, 0])
    out = block.run(prepared.weights, batch_first, [AttentionCall(options)], real)
    if real is None and hidden is not None and padding.is_always_zero(module):
        out.masked_fill_(hidden[:, 0, 0, :, None], 0)
    if x.ndim == 2:
        return out[0]
    return out if attention.module.batch_first else out.transpose(0, 1).contiguous()


def trial_arguments(prepared: Any, normal: Callable[..., Tensor], n: int) -> dict[str, Any]:
    width = prepared.reading.attentions[0].module.embed_dim
    hidden = torch.ones(n, n, dtype=torch.bool, device="cpu").triu(1)
    return {"src": normal(n, width), "src_mask": hidden}


def _as_booleans(mask: Any) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or torch_internals.why_unreadable(mask) or not mask.is_cpu:
        raise Unsupported("a mask that is not a plain tensor on the CPU")
    if mask.dtype is torch.bool:
        return mask
    if not (mask.is_floating_point() and multihead.only_blocks(mask)):
        raise Unsupported("a mask that holds other numbers than 0 and -inf")
    return mask != 0


def _run_nested(prepared: Any, x: Tensor) -> Tensor:
    """nn.TransformerEncoder nests a padded batch, and afterwards pads it with zeros."""
    if x.layout is not torch.strided or x.ndim != 3:
        raise Unsupported("nested tensors")
    sequences = x.unbind()
    lengths = [len(sequence) for sequence in sequences]
    call = AttentionCall(Options(masks.packed([0, *accumulate(lengths)])))
    out = block.run(prepared.weights, torch.cat(sequences)[None], [call])
    return torch_internals.nested_from_list(out[0].split(lengths))
