"""The embeddings that a model adds up to make the input of its first layer."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from headwise.tutorial.steps.extraction import is_close
from headwise.tutorial.steps.layer_inputs import Embeddings, to_float64


class EmbeddingWatcher:
    """Follows the sum of a model's embeddings through its norms, up to one attention module."""

    def __init__(self, model: Any, attention: Any) -> None:
        self._model, self._attention = model, attention
        self._parts: dict[str, np.ndarray] = {}
        self._value: np.ndarray = np.empty(0)  # their sum, after the norms so far
        self._normed = self._reached = False

    @contextmanager
    def watching(self) -> Iterator["EmbeddingWatcher"]:
        with ExitStack() as hooks:
            hooks.enter_context(self._attention.register_forward_pre_hook(self._stop))
            for name, module in self._model.named_modules():
                if isinstance(module, torch.nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(partial(self._add, name)))
                elif type(module).__name__.endswith("Norm"):
                    hooks.enter_context(module.register_forward_hook(self._normalise))
            yield self

    def behind(self, x: np.ndarray) -> Embeddings | None:
        """None unless they give `x`, which they do not in a later layer."""
        return Embeddings(self._parts, self._normed) if is_close(self._value, x) else None

    def _stop(self, *_: Any) -> None:
        self._reached = True

    def _add(self, name: str, table: Any, _: Any, output: Any) -> None:
        if self._reached:
            return
        rows = to_float64(output).reshape(-1, output.shape[-1])
        if table.weight is self._model.get_input_embeddings().weight:  # a decoder starts again
            self._parts, self._value, self._normed = {"token_embedding": rows}, rows, False
        elif rows.shape == self._value.shape and not self._normed:
            own = name.rpartition(".")[2].removesuffix("s")
            self._parts["position_embedding" if re.search("pos|wpe", own) else own] = rows
            self._value = self._value + rows

    def _normalise(self, _: Any, args: tuple[Any, ...], output: Any) -> None:
        if not self._reached and args and is_close(self._value, to_float64(args[0][0])):
            self._value, self._normed = to_float64(output[0]), True
