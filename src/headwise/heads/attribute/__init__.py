"""Which heads cause a behaviour: activation patching, and its first-order estimate."""

from collections.abc import Mapping
from typing import Any

from headwise.core.errors import needs_extra

with needs_extra("models"):
    import torch
    from torch import Tensor

from headwise.heads.attribute.experiment import Experiment, Method, Metric, default_method
from headwise.heads.edit.activations import On, check_on
from headwise.heads.models.inputs import checked
from headwise.heads.models.modes import evaluating
from headwise.heads.models.selection import AttentionModules, Selection

__all__ = ["attribute"]


def attribute(
    model: torch.nn.Module,
    metric: Metric,
    inputs: Mapping[str, Any],
    source: Mapping[str, Any] | None = None,
    method: Method | None = None,
    layers: Selection = None,
    *,
    on: On = "z",
) -> list[Tensor]:
    """The change in `metric(model(**inputs))` when each head's activation alone is replaced.

    The passes run in eval mode and in linear memory, and the model is left as it was.

    Args:
        metric: Turns the model's output into one number.
        inputs: The model's inputs, by name.
        source: Inputs of the same shape, on which the replacements are taken. By default, zeros.
        method: "gradient" is first-order, from one backward pass (attribution patching).
            "patch" is exact, and takes one pass a head (activation patching). By default
            "gradient" with a source, and "patch" without one.
        layers: Indices or names of attention modules, as in `survey`. All, by default.
        on: "z", the heads' outputs, or "q", "k" or "v". For "k" and "v" the heads are KV heads.

    Returns:
        For each of `layers`, in that order, a CPU tensor of (heads,). Without `layers`, that of a
        layer that makes no attention call is empty.
    """
    check_on(on)
    method = default_method(source) if method is None else method
    if method not in ("gradient", "patch"):
        raise ValueError(f"method must be 'gradient' or 'patch', not {method!r}")
    if not callable(metric):
        raise TypeError(f"metric must be a function of the model's output, not {metric!r}")
    with evaluating(model):
        chosen = AttentionModules(model).choose(layers)
        inputs = _checked(model, "inputs", inputs)
        source = None if source is None else _checked(model, "source", source)
        if not chosen:
            return []
        _, effects = Experiment(model, metric, inputs, chosen, source, on=on).run(method)
    if layers is not None and (idle := [index for index in chosen if index not in effects]):
        raise ValueError(f"layer {idle[0]} makes no attention call on these inputs; leave it out")
    dtype = torch.float64 if _has_float64(model) else torch.float32
    return [effects.get(index, torch.zeros(0)).to(dtype) for index in chosen]


def _checked(model: torch.nn.Module, what: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not given:
        raise TypeError(
            f"{what} must be a dict of the model's inputs by name, as in {{'input_ids': ids}}; "
            f"got {'an empty one' if isinstance(given, Mapping) else f'a {type(given).__name__}'}"
        )
    return checked(model, given)


def _has_float64(model: torch.nn.Module) -> bool:
    return any(x.dtype == torch.float64 for x in model.parameters())
