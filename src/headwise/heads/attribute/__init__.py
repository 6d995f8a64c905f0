"""Which heads cause a behaviour: activation patching, and its first-order estimate."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any

from headwise.core.errors import ShapeError, needs_extra

with needs_extra("models"):
    import torch
    from torch import Tensor

from headwise.heads.attribute import progress
from headwise.heads.edit import EditedLayer, edit
from headwise.heads.models import input_checks
from headwise.heads.models.modes import evaluating
from headwise.heads.models.selection import choose_layers
from headwise.takeover.acceleration import attention_modules

__all__ = ["attribute"]

METHODS = "gradient", "patch"

Metric = Callable[[Any], Any]
# Takes a layer's index, which call of that layer this is, and its heads' outputs.
PerCall = Callable[[int, int, Tensor], Any]


def attribute(
    model: torch.nn.Module,
    metric: Metric,
    inputs: Mapping[str, Any],
    source: Mapping[str, Any] | None = None,
    method: str = "gradient",
    layers: Iterable[int | str] | int | str | None = None,
) -> list[Tensor]:
    """The change in `metric(model(**inputs))` when each head's output alone is replaced.

    The passes run in eval mode and in linear memory, and the model is left as it was.

    Args:
        metric: Turns the model's output into one number.
        inputs: The model's inputs, by name.
        source: Inputs of the same shape, on which the replacements are taken. By default, zeros.
        method: "gradient" is first-order, from one backward pass (attribution patching).
            "patch" is exact, and takes one pass a head (activation patching).
        layers: Indices or names of attention modules, as in `survey`. All, by default.

    Returns:
        For each of `layers`, in that order, a CPU tensor of (heads,). Without `layers`, that of a
        layer that makes no attention call is empty.
    """
    if method not in METHODS:
        raise ValueError(f"method must be 'gradient' or 'patch', not {method!r}")
    if not callable(metric):
        raise TypeError(f"metric must be a function of the model's output, not {metric!r}")
    with evaluating(model):
        chosen = choose_layers(list(attention_modules(model)), layers)
        inputs = _checked(model, "inputs", inputs)
        source = None if source is None else _checked(model, "source", source)
        if not chosen:
            return []
        _, effects = Experiment(model, metric, inputs, chosen, source).run(method)
    if layers is not None and (idle := [index for index in chosen if index not in effects]):
        raise ValueError(f"layer {idle[0]} makes no attention call on these inputs; leave it out")
    dtype = torch.float64 if _has_float64(model) else torch.float32
    return [effects.get(index, torch.zeros(0)).to(dtype) for index in chosen]


class Experiment:
    """One metric on one input. Run it inside `evaluating`.

    A head's output is replaced by that on `source`, by its layer's `means`, or else by zeros.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        metric: Metric,
        inputs: Mapping[str, Any],
        layers: list[int],
        source: Mapping[str, Any] | None = None,
        means: Mapping[int, Tensor] | None = None,
    ) -> None:
        self._model, self._metric, self._inputs, self._layers = model, metric, inputs, layers
        self._source, self._means = source, means
        self._stored: dict[int, list[Tensor]] = defaultdict(list)  # the outputs on the source
        self._shapes: dict[int, list[torch.Size]] = {}  # of the last pass's outputs, call by call
        self._change: PerCall | None = None

    def run(self, method: str, show_progress: bool = False) -> tuple[float, dict[int, Tensor]]:
        """The metric, and the effects of each layer that runs. A long run shows progress anyway."""
        with edit(self._model, self._edit):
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
        """A head's effect is the sum of its output's gradient times (replacement - output)."""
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
            _frozen(self._model),
            progress.passes("Forward and backward", 2, show_progress) as advance,
        ):
            anchor = torch.zeros((), requires_grad=True)  # gives a frozen model a graph
            value = self._measure(follow)
            advance()
            if value.requires_grad:
                # Activation checkpointing runs layers again, and must get the same graph.
                with self._changing(lambda _, __, z: z + anchor.to(z)):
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
            f"and {on_inputs} on inputs, as (batch, heads, tokens, d_v). Give both the same number "
            "of rows and of tokens"
        )

    def _forward(self, inputs: Mapping[str, Any], change: PerCall) -> Any:
        # A model that samples draws the same numbers in every pass.
        devices = list({x.device for x in self._model.parameters() if x.is_cuda})
        self._shapes = {}
        with self._changing(change), torch.random.fork_rng(devices):
            return self._model(**{name: _fresh(x) for name, x in inputs.items()})

    @contextmanager
    def _changing(self, change: PerCall) -> Iterator[None]:
        """Outside this block nothing is changed, since the metric may call the model too."""
        self._change = change
        try:
            yield
        finally:
            self._change = None

    def _edit(self, layer: EditedLayer, z: Tensor) -> Any:
        if self._change is None or layer.index not in self._layers:
            return None
        calls = self._shapes.setdefault(layer.index, [])
        calls.append(z.shape)
        return self._change(layer.index, len(calls) - 1, z)


def _checked(model: torch.nn.Module, what: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not given:
        raise TypeError(
            f"{what} must be a dict of the model's inputs by name, as in {{'input_ids': ids}}; "
            f"got {'an empty one' if isinstance(given, Mapping) else f'a {type(given).__name__}'}"
        )
    return input_checks.checked(model, given)


def _fresh(x: Any) -> Any:
    """An input for one pass, which may append to a KV cache, and save tensors for backward."""
    if type(x) in (list, tuple):
        return type(x)(map(_fresh, x))
    if isinstance(x, Tensor):
        return x.clone() if x.is_inference() else x
    is_cache = any(kind.__name__.endswith("Cache") for kind in type(x).__mro__)
    return copy.deepcopy(x) if is_cache else x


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


def _has_float64(model: torch.nn.Module) -> bool:
    return any(x.dtype == torch.float64 for x in model.parameters())


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@contextmanager
def _frozen(model: torch.nn.Module) -> Iterator[None]:
    """Autograd then saves and computes nothing for the weights, nor for an n x n position bias."""
    trained = [x for x in model.parameters() if x.requires_grad and not x.is_inference()]
    try:
        for parameter in trained:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)
