"""Recording one pass through a model's attention modules."""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headwise import hooks
from headwise.heads.models.kinds import Kinds, by_name
from headwise.heads.models.modes import evaluating
from headwise.heads.recording import padding
from headwise.heads.recording.capture import Capture, batched_call, four_axes
from headwise.takeover.acceleration import attention_modules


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


def record_pass(
    model: torch.nn.Module, inputs: Mapping[str, Any], on_call: Callable[[LayerCall], None]
) -> Any:
    """Run one pass, and return its output. `on_call` gets each of its attention calls."""
    with evaluating(model), ExitStack() as stack:
        modules = attention_modules(model)
        recorder = _Recorder(
            modules, stack.enter_context(Kinds(model, modules).watching()), on_call
        )
        for module in model.modules():
            if any(id(part) in recorder.places for part in module.modules()):
                stack.enter_context(
                    module.register_forward_pre_hook(recorder.enter, with_kwargs=True)
                )
        with hooks.register(modules.values(), recorder.attend):
            return model(**inputs)


class _Recorder:
    def __init__(
        self, modules: Mapping[str, Any], kinds: Kinds, on_call: Callable[[LayerCall], None]
    ) -> None:
        self.places = {id(module): place for place, module in enumerate(modules.values())}
        self.names = list(modules)
        self.kinds, self.on_call = kinds, on_call
        self.thread = threading.get_ident()
        self.last_queries = np.ones((0, 0), bool)
        self.padding_masks: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Note the padding masks of an attention module, or of a module that holds one."""
        if threading.get_ident() == self.thread:
            for name, real in padding.among_arguments(by_name(module, args, kwargs)):
                self.padding_masks[name, real.shape] = real

    def attend(
        self, attention: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> Any:
        result = attention(q, k, v, **options)
        out = result[0] if options.get("return_lse") else result
        q, k, v, options = batched_call(q, k, v, options, out.shape[:-3])
        if isinstance(module, torch.nn.MultiheadAttention):
            options = {"offset": 0, **options}  # its extra keys come after the tokens, not before
        index, call = self.places[id(module)], Capture.of(q, k, options)
        batch, _, n_q, n_k = call.shape
        name = self.names[index]
        kind = self.kinds.of(name, n_q, n_k)
        cross = kind == "cross"
        keys = padding.real_keys(call, options.get("mask"), self.padding_masks.values(), cross)
        queries = np.ones((batch, n_q), bool)
        if cross and self.last_queries.shape == queries.shape:
            queries = self.last_queries  # only the self-attention before it knows their padding
        if n_k and not cross:
            queries = np.take_along_axis(keys, call.positions().clip(0, n_k - 1), 1)
        self.last_queries = queries
        queries, keys = padding.drop_isolated(call, queries, keys, cross)
        self.on_call(LayerCall(index, name, kind, q, k, v, options, four_axes(out), queries, keys))
        return result
