"""Attention rollout (Abnar and Zuidema, 2020), for chosen rows and in linear memory."""

import re
from typing import Any

import torch
from torch import Tensor

from headwise.core import summary
from headwise.core.arrays import HOST, accumulation_dtype, like
from headwise.core.errors import check_dense
from headwise.heads.recording.layers import Layer, Layers, title

_CHUNK_ELEMENTS = 2**22  # how many weights are held at a time


def rollout(layers: Layers, rows: Any, max_bytes: int) -> Tensor:
    """The rows are multiplied from the last layer to the first, so no product is ever whole."""
    stack = _stack(layers)
    last = stack[-1]
    q, (batch, _, n, _) = last._kept.problem.q, last._kept.shape
    chosen, dtype = summary.choose_rows(rows, n, HOST), accumulation_dtype(q)
    fix = "Choose queries with rows=, or raise max_bytes."
    check_dense("the rollout", (batch, len(chosen), n), dtype.itemsize, max_bytes, fix)
    product = q.new_zeros((batch, len(chosen), n), dtype=dtype)
    product[:, torch.arange(len(chosen)), chosen] = like(last._real_queries[:, chosen], q).to(dtype)
    with torch.autocast(q.device.type, enabled=False):
        for layer in reversed(stack):
            product = (product + _times_mean_weights(product, layer)) / 2
    return product


def _times_mean_weights(product: Tensor, layer: Layer) -> Tensor:
    batch, heads, _, n = layer._kept.shape
    result = torch.zeros_like(product)
    reached = product.any(0).any(0).nonzero()[:, 0]
    for queries in reached.split(max(_CHUNK_ELEMENTS // (batch * heads * n), 1)):
        weights = layer._kept.weights(queries).mean(1)
        result.baddbmm_(product[..., queries], weights.to(product))
    return result


def _stack(layers: Layers) -> list[Layer]:
    """One stack's self-attention, in the order in which it ran."""
    names = layers._names
    kept = {(layer.index, layer.call): layer for layer in layers if layer.kind == "self"}
    stacks = {_stack_of(names[index]) for index, _ in kept}
    stacks = {stack for stack in stacks if not stack[1]} or stacks
    if len(stacks) != 1:
        found = " and ".join(sorted(repr(prefix) for prefix, _ in stacks)) or "none"
        raise ValueError(
            f"rollout needs one stack of self-attention, and this survey has {found}; "
            "choose one with layers="
        )
    left_out = [(index, 0) for index in range(len(names)) if index not in layers]
    ran = layers._self_calls or sorted([*kept, *left_out])
    calls = [call for call in ran if _stack_of(names[call[0]]) in stacks]
    places = [place for place, call in enumerate(calls) if call in kept]
    calls = calls[places[0] : places[-1] + 1]
    if gaps := [index for index, call in calls if (index, call) not in kept]:
        raise ValueError(
            f"rollout needs consecutive layers, but layers= left out layer {gaps[0]}; include it"
        )
    stack = [kept[call] for call in calls]
    batch, _, n, _ = stack[0]._kept.shape
    for layer in stack:
        if (shape := layer._kept.shape)[:1] + shape[2:] != (batch, n, n):
            raise ValueError(
                f"rollout needs the same {n} tokens, in a batch of {batch}, as every layer's "
                f"queries and keys, but layer {title(layer)} has {shape[2]} queries and {shape[3]} "
                f"keys in a batch of {shape[0]}. A cache, pooling or windows rule it out"
            )
    return stack


def _stack_of(name: str) -> tuple[str, bool]:
    """The list of blocks that holds a module, and whether it is a decoder's."""
    numbered = re.match(r"(.*?)\.\d+(\.|$)", name)
    return numbered[1] if numbered else "", "decoder" in name.lower()
