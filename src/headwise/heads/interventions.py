"""Take heads out of a model, by replacing what they write."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from headwise.core.arrays import as_int, like
from headwise.core.errors import needs_extra

with needs_extra("models"):
    import torch
    from torch import Tensor

from headwise import hooks
from headwise.compat.acceleration import accelerated, attention_modules
from headwise.heads.recorder import LayerCall, find_layer, record_pass

__all__ = ["ablate"]


@contextmanager
def ablate(
    model: torch.nn.Module,
    heads: Iterable[tuple[int | str, int]],
    mode: str = "zero",
    reference: Mapping[str, Any] | None = None,
) -> Iterator[torch.nn.Module]:
    """Within the block, these heads write zeros, or their mean, before the output projection.

    The model runs on the fast path, gradients flow, and afterwards it is as it was.

    Args:
        heads: (layer, head) pairs. A layer is an index or a module's name, as in `survey`.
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
        chosen = _by_layer(attention_modules(model), heads)
        means = None if reference is None else mean_outputs(model, reference)
        with replacing(model, chosen, means):
            yield model


def mean_outputs(model: torch.nn.Module, inputs: Mapping[str, Any]) -> dict[int, Tensor]:
    """Each layer's mean output over the real queries of one pass: (heads, d_v)."""
    sums: dict[int, Tensor] = {}
    counts: dict[int, int] = {}

    def add(seen: LayerCall) -> None:
        real = seen.out.transpose(1, 2)[like(seen.real_queries, seen.out)]  # (tokens, heads, d_v)
        sums[seen.index] = sums.get(seen.index, 0) + real.sum(0, dtype=torch.float64)
        counts[seen.index] = counts.get(seen.index, 0) + len(real)

    record_pass(model, inputs, add)
    return {index: total / counts[index] for index, total in sums.items() if counts[index]}


@contextmanager
def replacing(
    model: torch.nn.Module, chosen: Mapping[int, list[int]], means: Mapping[int, Tensor] | None
) -> Iterator[None]:
    """Replace the outputs of an accelerated model's heads, which are listed by layer."""
    modules = list(attention_modules(model).values())
    layers = {id(modules[index]): index for index in chosen}
    for index in chosen:
        if means is not None:
            if index not in means:
                raise ValueError(f"reference sends no real token through layer {index}")
            _check_heads(index, chosen[index], len(means[index]))

    def replace(attention: Any, module: Any, *qkv: Tensor, **options: Any) -> Any:
        result, index = attention(*qkv, **options), layers[id(module)]
        out, *lse = result if options.get("return_lse") else (result,)
        _check_heads(index, chosen[index], out.shape[-3])
        out = out.clone()  # the backward pass needs the original
        heads = chosen[index]
        out[..., heads, :, :] = 0 if means is None else means[index][heads, None].to(out)
        return (out, *lse) if lse else out

    # On every thread, since streaming generation runs the model on one of its own.
    with hooks.register([modules[index] for index in chosen], replace, all_threads=True):
        yield


def _by_layer(modules: Mapping[str, Any], heads: Iterable[Any]) -> dict[int, list[int]]:
    names = list(modules)
    chosen: dict[int, set[int]] = {}
    for pair in heads:
        if isinstance(pair, str) or not hasattr(pair, "__len__") or len(pair) != 2:
            raise TypeError(
                f"heads must be a list of (layer, head) pairs such as [(5, 1)]; got {pair!r}"
            )
        index, head = find_layer(names, pair[0]), as_int("a head", pair[1], 0)
        chosen.setdefault(index, set()).add(head)
        module = modules[names[index]]
        for attribute in "num_heads", "num_attention_heads", "n_heads":
            if isinstance(count := getattr(module, attribute, None), int):
                _check_heads(index, [head], count)  # others are checked when they first run
    return {index: sorted(heads) for index, heads in chosen.items()}


def _check_heads(layer: int, heads: list[int], count: int) -> None:
    if max(heads) >= count:
        raise ValueError(f"there is no head {max(heads)}; layer {layer} has 0 to {count - 1}")
