"""Taking heads out: an edit in which they write zeros, or their mean."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from headwise.core.arrays import as_int, like
from headwise.core.errors import needs_extra

with needs_extra("models"):
    import torch
    from torch import Tensor

from headwise.heads.edit import edit
from headwise.heads.edit.activations import EditedLayer
from headwise.heads.models.inputs import checked
from headwise.heads.models.selection import AttentionModules, find_layer
from headwise.heads.recording.recorder import LayerCall, record_pass
from headwise.takeover.acceleration import accelerated

__all__ = ["ablate"]

_HEAD = re.compile(r"(.+?)(#\d+)?\.(\d+)")


@contextmanager
def ablate(
    model: torch.nn.Module,
    heads: Iterable[tuple[int | str, int] | str] | str,
    mode: Literal["zero", "mean"] = "zero",
    reference: Mapping[str, Any] | None = None,
) -> Iterator[torch.nn.Module]:
    """Within the block, these heads write zeros, or their mean, before the output projection.

    The model runs on the fast path, gradients flow, and afterwards it is as it was.

    Args:
        heads: (layer, head) pairs, or strings such as "9.6", as `survey` prints them. A layer is
            an index or a module's name.
        mode: "zero" or "mean".
        reference: For "mean": the model's inputs, over whose real tokens the mean is taken once.
    """
    if mode not in ("zero", "mean"):
        raise ValueError(f"mode must be 'zero' or 'mean', not {mode!r}")
    if mode == "zero" and reference is not None:
        raise ValueError("reference is only for mode='mean'; pass both, or neither")
    if mode == "mean" and not isinstance(reference, Mapping):
        raise ValueError(
            "mode='mean' needs reference=, the inputs to take the mean over, "
            "as in reference={'input_ids': ids}"
        )
    with accelerated(model):
        chosen = _by_layer(AttentionModules(model), heads)
        means = None if reference is None else mean_outputs(model, reference, list(chosen))
        if means is not None:
            for index, listed in chosen.items():
                if index not in means:
                    raise ValueError(f"reference sends no real token through layer {index}")
                _check_heads(index, listed, len(means[index]))

        def replace(layer: EditedLayer, z: Tensor) -> None:
            listed = chosen[layer.index]
            _check_heads(layer.index, listed, z.shape[1])
            z[:, listed] = 0 if means is None else means[layer.index][listed, None].to(z)

        with edit(model, replace, chosen):
            yield model


def mean_outputs(
    model: torch.nn.Module, inputs: Mapping[str, Any], layers: list[int]
) -> dict[int, Tensor]:
    """Each layer's mean output over the real queries of one pass: (heads, d_v)."""
    sums: dict[int, Tensor] = {}
    counts: dict[int, int] = {}

    def add(seen: LayerCall) -> None:
        real = seen.out.transpose(1, 2)[like(seen.real_queries, seen.out)]  # (tokens, heads, d_v)
        sums[seen.index] = sums.get(seen.index, 0) + real.sum(0, dtype=torch.float64)
        counts[seen.index] = counts.get(seen.index, 0) + len(real)

    record_pass(model, checked(model, inputs), add, layers)
    return {index: total / counts[index] for index, total in sums.items() if counts[index]}


def _by_layer(found: AttentionModules, heads: Iterable[Any]) -> dict[int, list[int]]:
    chosen: dict[int, set[int]] = {}
    for given in [heads] if isinstance(heads, str) else heads:
        layer, head = _as_pair(given)
        index, head = find_layer(found.names, layer), as_int("a head", head, 0)
        chosen.setdefault(index, set()).add(head)
        module = found.modules[index]
        for attribute in "num_heads", "num_attention_heads", "n_heads":
            if isinstance(count := getattr(module, attribute, None), int):
                _check_heads(index, [head], count)  # others are checked when they first run
    return {index: sorted(heads) for index, heads in chosen.items()}


def _as_pair(given: Any) -> Any:
    if isinstance(given, str) and (match := _HEAD.fullmatch(given)):
        layer, call, head = match.groups()
        if call:
            raise ValueError(
                f"{given!r} is one call of a shared module, whose heads are ablated in all its "
                f"calls; give '{layer}.{head}'"
            )
        return int(layer) if layer.removeprefix("-").isdecimal() else layer, int(head)
    if isinstance(given, str) or not hasattr(given, "__len__") or len(given) != 2:
        raise TypeError(
            "heads must be a list of (layer, head) pairs such as [(5, 1)], or of strings such as "
            f"['5.1']; got {given!r}"
        )
    return given


def _check_heads(layer: int, heads: list[int], count: int) -> None:
    if max(heads) >= count:
        raise ValueError(f"there is no head {max(heads)}; layer {layer} has 0 to {count - 1}")
