"""Change what heads write, before the output projection."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from headwise.core.arrays import as_int, like
from headwise.core.errors import ShapeError, needs_extra

with needs_extra("models"):
    import torch
    from torch import Tensor

from headwise import hooks
from headwise.heads.models.kinds import Kinds
from headwise.heads.models.selection import choose_layers, find_layer
from headwise.heads.recording.capture import four_axes
from headwise.heads.recording.recorder import LayerCall, record_pass
from headwise.takeover.acceleration import accelerated, attention_modules

__all__ = ["ablate", "edit"]

_HEAD = re.compile(r"(.+?)(#\d+)?\.(\d+)")


class EditedLayer(NamedTuple):
    """The layer whose output an edit is given, named as in `survey`."""

    index: int  # type: ignore[assignment]
    name: str
    kind: str  # "self" or "cross"


Edit = Callable[[EditedLayer, Tensor], Tensor | None]


@contextmanager
def edit(
    model: torch.nn.Module, fn: Edit, layers: Iterable[int | str] | int | str | None = None
) -> Iterator[torch.nn.Module]:
    """Within the block, `fn(layer, z)` sees the heads' outputs, and may change them.

    The model runs on the fast path, gradients flow, and afterwards it is as it was.

    Args:
        fn: Gets a layer's `.index`, `.name` and `.kind`, and z, (batch, heads, n_q, d_v), before
            the output projection. It returns a tensor of that shape, or None to go on with z,
            which it may have changed in place.
        layers: Indices or names of attention modules, as in `survey`. All, by default.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, fn(layer, z), not a {type(fn).__name__}")
    with accelerated(model):
        modules = attention_modules(model)
        names = list(modules)
        indices = {modules[names[index]]: index for index in choose_layers(names, layers)}
        kinds, attended = Kinds(model, modules), set()

        def hook(
            attention: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any
        ) -> Any:
            result, index = attention(q, k, v, **options), indices[module]
            attended.add(index)
            out, *lse = result if options.get("return_lse") else (result,)
            kind = kinds.of(names[index], q.shape[-2], k.shape[-2])
            out = _edited(fn, EditedLayer(index, names[index], kind), out)
            return (out, *lse) if lse else out

        # On every thread, since streaming generation runs the model on one of its own.
        with kinds.watching(), hooks.register(indices, hook, all_threads=True):
            yield model
        for index in () if layers is None else sorted(set(indices.values()) - attended):
            if kinds.was_entered(names[index]):
                raise ValueError(
                    f"layer {index}, {names[index]!r}, ran without an attention call that headwise "
                    "can see, so its heads were not changed; it may compute attention by itself"
                )


def _edited(fn: Edit, layer: EditedLayer, out: Tensor) -> Tensor:
    z = four_axes(out.clone() if out.requires_grad else out)  # backward needs the original
    shape, new = z.shape, fn(layer, z)
    new = z if new is None else new
    if not isinstance(new, Tensor):
        raise TypeError(
            f"the edit of layer {layer.index} returned a {type(new).__name__}; "
            "return a tensor, or None to keep z"
        )
    if new.shape != shape:
        raise ShapeError(
            f"the edit of layer {layer.index} returned shape {tuple(new.shape)}, but z is "
            f"{tuple(shape)}: (batch, heads, n_q, d_v). Return all the heads, in that shape"
        )
    new = new.to(out).reshape(out.shape)
    # A model may merge the heads with `view`, which depends on the strides.
    return new if new.stride() == out.stride() else torch.empty_like(out).copy_(new)


@contextmanager
def ablate(
    model: torch.nn.Module,
    heads: Iterable[tuple[int | str, int] | str] | str,
    mode: str = "zero",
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
        chosen = _by_layer(attention_modules(model), heads)
        means = None if reference is None else mean_outputs(model, reference)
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


def _by_layer(modules: Mapping[str, Any], heads: Iterable[Any]) -> dict[int, list[int]]:
    names = list(modules)
    chosen: dict[int, set[int]] = {}
    for given in [heads] if isinstance(heads, str) else heads:
        layer, head = _as_pair(given)
        index, head = find_layer(names, layer), as_int("a head", head, 0)
        chosen.setdefault(index, set()).add(head)
        module = modules[names[index]]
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
