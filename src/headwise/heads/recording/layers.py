"""What a survey learned of one layer, and the collection of those layers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headwise import backends
from headwise.core import summary
from headwise.core.arrays import HOST, like
from headwise.core.errors import DENSE_LIMIT
from headwise.heads.models.selection import find_layer
from headwise.heads.recording import scores
from headwise.heads.recording.capture import Capture
from headwise.heads.recording.copies import Copies
from headwise.heads.recording.output_projection import OutputProjection
from headwise.heads.recording.recorder import LayerCall


class Layer:
    """One attention module's part in a pass.

    Attributes:
        index: Its place among the model's attention modules.
        name: Its module's name.
        kind: "self" or "cross".
        call: 0, or which call this is of a module that the pass runs several times.
        heads: How many query heads it has.
        summary: What `headwise.summarize` gives, with the batch first.
        scores: For each score, a tensor with one number a head.
        labels: For each head, the roles whose thresholds it reaches.
        counts: For each score, how many queries it is the mean of.
        outputs: With `keep_outputs`, the heads' outputs: (batch, heads, n_q, d_v).
        values: With `keep_outputs`, (batch, kv_heads, n_k, d_v).
    """

    # The defaults also serve a layer that was saved before it had these.
    counts: dict[str, int] | None = None
    outputs: Tensor | None = None
    values: Tensor | None = None
    _projection: OutputProjection | None = None

    def __init__(
        self,
        seen: LayerCall,
        call: int,
        ids: np.ndarray | None,
        rows: Any,
        top_k: int,
        grid: Any,
        copies: Copies,
    ) -> None:
        self.index, self.name, self.kind, self.call = seen.index, seen.name, seen.kind, call
        self._kept = Capture.of(seen.q, seen.k, seen.options, seen.real_queries).copy(copies)
        self._real_queries, self._real_keys = seen.real_queries, seen.real_keys
        self._has_every_row = rows is None
        _, self.heads, n_q, n_k = self._kept.shape

        cross = self.kind == "cross"
        positions = None if cross else self._kept.positions()
        targets = scores.role_keys(
            seen.real_queries, seen.real_keys, positions, ids, seen.sequences
        )
        if isinstance(grid, int):
            grid = min(grid, max(n_q, 1)), min(grid, max(n_k, 1))
        self.summary = backends.summarize(
            self._kept.problem, rows=rows, top_k=top_k, grid=grid, targets=targets[:, None]
        )
        chosen = summary.choose_rows(rows, n_q, HOST)
        self.scores, self.counts = scores.head_scores(
            self.summary, targets[:, chosen], seen.real_queries[:, chosen], cross
        )
        self.labels = scores.labels(self.scores)

    def _keep_outputs(self, seen: LayerCall, projection: OutputProjection) -> None:
        real = like(seen.real_queries[:, None, :, None], seen.out)
        self.outputs = torch.where(real, seen.out.detach(), 0)
        self.values, self._projection = seen.v.detach().clone(), projection

    def weights(
        self, head: int | None = None, rows: Any = None, *, max_bytes: int = DENSE_LIMIT
    ) -> Tensor:
        """One head's exact weights for the queries in `rows`: (batch, len(rows), n_k).

        With no head, all of them: (batch, heads, len(rows), n_k).
        """
        if head is None:
            return self._kept.weights(rows, max_bytes)
        return self._kept.head(head).weights(rows, max_bytes)[:, 0]

    def writes(self, head: int) -> Tensor:
        """One head's output through its slice of W_o, without the bias: (batch, n_q, d_model)."""
        if self.outputs is None or self._projection is None:
            raise ValueError("writes needs the heads' outputs; survey with keep_outputs=True")
        self._kept.check_head(head)
        if (weight := self._projection.weight) is None:
            raise ValueError(
                f"layer {title(self)} has no writes for single heads: {self._projection.obstacle}. "
                "layer.outputs has what each head gives before that"
            )
        z = self.outputs[:, head]
        return z.to(weight.dtype) @ weight.unflatten(1, (self.heads, -1))[:, head].T

    def __repr__(self) -> str:
        _, _, n_q, n_k = self._kept.shape
        sizes = f"{self.heads} heads, {n_q} queries, {n_k} keys"
        return f"<Layer {title(self)} {self.name!r}: {self.kind}-attention, {sizes}>"


def title(layer: Layer) -> str:
    """A layer's number as tables and pages show it: 4, or 4#2 for a module's call number 2."""
    return f"{layer.index}#{layer.call}" if layer.call else str(layer.index)


class Layers:
    """The surveyed layers in the model's order. Look one up by its index or its module's name."""

    # (index, call) of all the pass's self-attention, as it ran. An early pickle does not say.
    _self_calls: list[tuple[int, int]] | None = None

    def __init__(
        self, names: list[str], layers: list[Layer], self_calls: list[tuple[int, int]]
    ) -> None:
        self._names, self._self_calls = names, self_calls
        self._layers = sorted(layers, key=lambda layer: (layer.index, layer.call))

    def __getitem__(self, key: int | str) -> Layer:
        missing = KeyError if isinstance(key, str) else IndexError
        try:
            index = find_layer(self._names, key)
        except ValueError as error:
            raise missing(str(error)) from None
        for layer in self._layers:
            if layer.index == index:
                return layer
        raise missing(f"layer {key!r} was left out by layers=, or the pass did not run it")

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __contains__(self, key: object) -> bool:
        return any(key in (layer, layer.index, layer.name) for layer in self._layers)

    def __repr__(self) -> str:
        return "\n".join(map(repr, self._layers))


class Effects(NamedTuple):
    """How much each head changes a metric."""

    values: dict[int, np.ndarray]  # (heads,) by layer index, over all of a module's calls together
    description: str  # one sentence: what was measured, and what the sign means
    subject: str | None = None  # what a head helps or hurts, if that is known
    helping_sign: int = 1  # of the effect of a head that helps it
    baselines: str = ""  # a sentence with the metric's values before any head is changed
    estimated: bool = False
    position: tuple[str, int] | None = None  # the side and the token where the metric is read
