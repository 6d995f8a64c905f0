"""Activation patching, and its first-order estimate, for one metric on one input."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor

from headwise.core.errors import ShapeError
from headwise.heads.attribute import progress
from headwise.heads.edit import activations
from headwise.heads.models import modes
from headwise.heads.models.inputs import run
from headwise.heads.models.selection import AttentionModules

Method = Literal["gradient", "patch"]
Metric = Callable[[Any], Any]
# Takes a layer's index, which call of that layer this is, and its activation.
PerCall = Callable[[int, int, Tensor], Any]


def default_method(source: Any) -> Method:
    """Zeros are so far from a head's activation that the estimate may even get the sign wrong."""
    return "patch" if source is None else "gradient"


class Experiment:
    """Make and run it inside `evaluating`.

    A head's activation is replaced by that on `source`, by its layer's `means`, or else by zeros.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        metric: Metric,
        inputs: Mapping[str, Any],
        layers: list[int],
        source: Mapping[str, Any] | None = None,
        means: Mapping[int, Tensor] | None = None,
        on: str = "z",
    ) -> None:
        self._model, self._metric, self._inputs, self._layers = model, metric, inputs, layers
        self._source, self._means, self._on = source, means, on
        self._found = AttentionModules(model)
        self._stored: dict[int, list[Tensor]] = defaultdict(list)  # the source's activations
        self._shapes: dict[int, list[torch.Size]] = {}  # in the last pass, call by call
        self._change: PerCall | None = None

    def run(self, method: str, show_progress: bool = False) -> tuple[float, dict[int, Tensor]]:
        """The metric, and the effects of each layer that runs. A long run shows progress anyway."""
        with activations.changing(
            self._found, self._layers, self._edit, self._on, all_threads=False
        ):
            if self._source is not None:
                self._forward(self._source, self._store)
            return (self._patch if method == "patch" else self._differentiate)(show_progress)

    def _store(self, index: int, _call: int, z: Tensor) -> None:
        self._stored[index].append(z.clone())

    def _replacement(self, index: int, call: int, z: Tensor) -> Tensor:
        if self._source is None:
            fill = z.new_zeros(()) if self._means is None else self._means[index][:, None].to(z)
            return fill.expand_as(z)
        stored = self._stored[index]
        if call >= len(stored) or stored[call].shape != z.shape:
            raise self._misfit(index)
        return stored[call]

    def _patch(self, show_progress: bool) -> tuple[float, dict[int, Tensor]]:
        def check(index: int, call: int, z: Tensor) -> None:
            self._replacement(index, call, z)  # a misfit is refused before the long run

        def swap(layer: int, head: int, index: int, call: int, z: Tensor) -> None:
            if index == layer and head < z.shape[1]:
                z[:, head] = self._replacement(index, call, z)[:, head]

        value = self._measure(check).item()
        effects = self._zeros()
        heads = sum(map(len, effects.values()))
        with progress.passes("Patching heads", heads, show_progress) as advance:
            for layer, row in effects.items():
                for head in range(len(row)):
                    row[head] = self._measure(partial(swap, layer, head)).item() - value
                    advance()
        return value, effects

    def _differentiate(self, show_progress: bool) -> tuple[float, dict[int, Tensor]]:
        """A head's effect is the sum of its gradient times (replacement - activation)."""
        terms: list[tuple[int, Tensor]] = []

        def add_term(index: int, difference: Tensor, gradient: Tensor) -> None:
            terms.append((index, (_wide(gradient) * difference).sum((0, 2, 3))))

        def follow(index: int, call: int, z: Tensor) -> Tensor:
            if not torch.is_grad_enabled():
                raise ValueError(
                    f"the model runs layer {index} without gradients, under no_grad or a reentrant "
                    "checkpoint; use method='patch', or leave it out with layers="
                )
            followed = z + anchor.to(z)
            difference = self._replacement(index, call, z) - _wide(z.detach())
            followed.register_hook(partial(add_term, index, difference))
            return followed

        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            modes.frozen(self._model),
            progress.passes("Forward and backward", 2, show_progress) as advance,
        ):
            anchor = torch.zeros((), requires_grad=True)  # gives a frozen model a graph
            value = self._measure(follow)
            advance()
            if value.requires_grad:
                # Activation checkpointing runs layers again, and must get the same graph.
                # Off the CPU, backward has a thread of its own.
                with activations.changing(
                    self._found,
                    self._layers,
                    lambda _, z: z + anchor.to(z),
                    self._on,
                    all_threads=not value.is_cpu,
                ):
                    torch.autograd.grad(value, anchor, allow_unused=True)
            if not terms:
                raise ValueError(
                    "the metric has no gradient with respect to any chosen head. Compute it with "
                    "torch operations, without .item(), .detach() or argmax, or use method='patch'"
                )
            advance()
        effects = self._zeros()
        for index, term in terms:
            effects[index][: len(term)] += term.cpu()
        return value.item(), effects

    def _zeros(self) -> dict[int, Tensor]:
        if not self._shapes:
            raise ValueError("the pass ran none of the chosen attention modules; check the inputs")
        return {
            index: torch.zeros(max(shape[1] for shape in shapes), dtype=torch.float64)
            for index, shapes in self._shapes.items()
        }

    def _measure(self, change: PerCall) -> Tensor:
        output = self._forward(self._inputs, change)
        for index, stored in self._stored.items():
            if len(stored) != len(self._shapes.get(index, ())):
                raise self._misfit(index)
        return _as_scalar(self._metric(output))

    def _misfit(self, index: int) -> ShapeError:
        on_source, on_inputs = (
            " then ".join(str(tuple(shape)) for shape in shapes) or "nothing"
            for shapes in ([x.shape for x in self._stored[index]], self._shapes.get(index, []))
        )
        return ShapeError(
            f"source must have the shape of inputs, but layer {index} gives {on_source} on source "
            f"and {on_inputs} on inputs, as {activations.AXES[self._on]}. Give both the same "
            "number of rows and of tokens"
        )

    def _forward(self, inputs: Mapping[str, Any], change: PerCall) -> Any:
        # A model that samples draws the same numbers in every pass.
        devices = list({x.device for x in self._model.parameters() if x.is_cuda})
        self._shapes = {}
        with self._changing(change), torch.random.fork_rng(devices):
            return run(self._model, inputs)

    @contextmanager
    def _changing(self, change: PerCall) -> Iterator[None]:
        """Outside this block nothing is changed, since the metric may call the model too."""
        self._change = change
        try:
            yield
        finally:
            self._change = None

    def _edit(self, layer: activations.EditedLayer, z: Tensor) -> Any:
        if self._change is None:
            return None
        calls = self._shapes.setdefault(layer.index, [])
        calls.append(z.shape)
        return self._change(layer.index, len(calls) - 1, z)


def _as_scalar(value: Any) -> Tensor:
    if isinstance(value, Real):
        return torch.tensor(float(value), dtype=torch.float64)
    if not isinstance(value, Tensor):
        raise TypeError(
            f"metric must return a scalar, as a tensor or a number, not a {type(value).__name__}"
        )
    if value.numel() != 1:
        raise ShapeError(
            f"metric must return a scalar, but returned shape {tuple(value.shape)}; "
            "reduce it, as with .mean()"
        )
    return value


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
