"""Recording one pass through a model's attention modules."""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headwise import hooks
from headwise.core.arrays import to_numpy
from headwise.heads.models import forward_hooks
from headwise.heads.models.inputs import run
from headwise.heads.models.modes import evaluating
from headwise.heads.models.positions import Positions
from headwise.heads.models.selection import AttentionModules
from headwise.heads.recording import padding, sequences
from headwise.heads.recording.capture import Capture, batched_call, four_axes


class LayerCall(NamedTuple):
    """One call of one attention module."""

    index: int  # type: ignore[assignment]
    name: str
    kind: str  # "self" or "cross"
    q: Tensor
    k: Tensor
    v: Tensor
    options: dict[str, Any]
    out: Tensor  # (batch, heads, n_q, d_v)
    real_queries: np.ndarray  # (batch, n_q); False is padding, or a query that sees no key
    real_keys: np.ndarray  # (batch, n_k)
    sequences: np.ndarray | None  # (batch, n_k): which packed sequence each key of "self" is in


def recorded_layers(found: AttentionModules, chosen: list[int]) -> set[int]:
    """The chosen layers, and those whose calls tell about theirs. The rest run untouched."""
    predecessors = {found.predecessor(index) for index in chosen}
    every = range(len(found.names))
    return {
        i for i in every if i in chosen or i in predecessors or not found.is_in_library_block(i)
    }


def record_pass(
    model: torch.nn.Module,
    inputs: Mapping[str, Any],
    on_call: Callable[[LayerCall], None],
    chosen: list[int] | None = None,
) -> Any:
    """Run one pass, and return its output. `on_call` gets each call of the `recorded_layers`."""
    with evaluating(model), ExitStack() as stack:
        found = AttentionModules(model)
        indices = recorded_layers(found, found.choose(chosen))
        modules = {found.modules[index] for index in indices}
        recorder = _Recorder(
            found, stack.enter_context(Positions(found, indices).watching()), on_call
        )
        recorder.enter(model, inputs)
        for module in model.modules():
            if not modules.isdisjoint(module.modules()):
                stack.enter_context(forward_hooks.before(module, recorder.enter))
        with hooks.register(modules, recorder.attend):
            return run(model, inputs)


class _Recorder:
    def __init__(
        self, found: AttentionModules, positions: Positions, on_call: Callable[[LayerCall], None]
    ) -> None:
        self.found, self.positions, self.on_call = found, positions, on_call
        self.thread = threading.get_ident()
        self.last_queries = np.ones((0, 0), bool)
        self.padding_masks: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}
        self.position_ids: np.ndarray | None = None

    def enter(self, _module: Any, given: Mapping[str, Any]) -> None:
        """Note what an attention module, or a module that holds one, is told about the tokens."""
        if threading.get_ident() != self.thread:
            return
        for name, real in padding.among_arguments(given):
            self.padding_masks[name, real.shape] = real
        if isinstance(given.get("position_ids"), Tensor):
            self.position_ids = to_numpy(given["position_ids"])

    def attend(
        self, attention: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> Any:
        result = attention(q, k, v, **options)
        out = result[0] if options.get("return_lse") else result
        index = self.found.indices[module]
        place = self.positions.of(index, q.shape[-2], k.shape[-2], options)
        cross = place.kind == "cross"
        if not cross:
            options["offset"] = place.offset
        q, k, v, options = batched_call(q, k, v, options, out.shape[:-3])
        call, mask = Capture.of(q, k, options), options.get("mask")
        batch, _, n_q, n_k = call.shape
        keys = padding.real_keys(call, mask, self.padding_masks.values(), cross)
        queries = np.ones((batch, n_q), bool)
        if cross and self.last_queries.shape == queries.shape:
            queries = self.last_queries  # only the self-attention before it knows their padding
        if n_k and not cross:
            queries = np.take_along_axis(keys, call.positions().clip(0, n_k - 1), 1)
        self.last_queries = queries
        queries, keys = padding.drop_isolated(call, queries, keys, cross)
        packed = None if cross else sequences.of_keys(call, mask, self.position_ids, keys)
        layer = index, self.found.names[index], place.kind
        self.on_call(LayerCall(*layer, q, k, v, options, four_axes(out), queries, keys, packed))
        return result
