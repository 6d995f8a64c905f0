"""A user's function on the queries, keys, values or outputs of attention."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from headwise import hooks
from headwise.core.errors import ShapeError
from headwise.heads.models.kinds import Kinds
from headwise.heads.models.selection import AttentionModules
from headwise.heads.recording.capture import four_axes

On = Literal["q", "k", "v", "z"]
AXES = {
    "q": "(batch, heads, n_q, d_k)",
    "k": "(batch, kv_heads, n_k, d_k)",
    "v": "(batch, kv_heads, n_k, d_v)",
    "z": "(batch, heads, n_q, d_v)",
}


class EditedLayer(NamedTuple):
    """The layer whose activation an edit is given, named as in `survey`."""

    index: int  # type: ignore[assignment]
    name: str
    kind: str  # "self" or "cross"


Edit = Callable[[EditedLayer, Tensor], Tensor | None]


def check_on(on: Any) -> None:
    if not isinstance(on, str) or on not in AXES:
        raise ValueError(f"on must be 'q', 'k', 'v' or 'z' (the heads' outputs), not {on!r}")


@contextmanager
def changing(
    found: AttentionModules, chosen: list[int], fn: Edit, on: str, *, all_threads: bool
) -> Iterator[None]:
    kinds, indices = Kinds(found, chosen), {found.modules[index]: index for index in chosen}

    def hook(attention: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        index = indices[module]
        layer = EditedLayer(index, found.names[index], kinds.of(index, q.shape[-2], k.shape[-2]))
        if on != "z":
            given = {"q": q, "k": k, "v": v}
            given[on] = _edited(fn, layer, on, given[on])
            return attention(*given.values(), **options)
        result = attention(q, k, v, **options)
        if options.get("return_lse"):
            return _edited(fn, layer, on, result[0]), result[1]
        return _edited(fn, layer, on, result)

    stage = hooks.Stage.CHANGES_OUTPUT if on == "z" else hooks.Stage.CHANGES_INPUTS
    with kinds.watching(), hooks.register(indices, hook, stage, all_threads=all_threads):
        yield


def _edited(fn: Edit, layer: EditedLayer, on: str, original: Tensor) -> Tensor:
    # fn may write in place, but a cache holds the keys and values, and backward needs the output.
    x = four_axes(original.clone() if on != "z" or original.requires_grad else original)
    shape, new = x.shape, fn(layer, x)
    new = x if new is None else new
    if not isinstance(new, Tensor):
        raise TypeError(
            f"the edit of layer {layer.index} returned a {type(new).__name__}; "
            f"return a tensor, or None to keep {on}"
        )
    if new.shape != shape:
        raise ShapeError(
            f"the edit of layer {layer.index} returned shape {tuple(new.shape)}, but {on} is "
            f"{tuple(shape)}: {AXES[on]}. Return all the heads, in that shape"
        )
    new = new.to(original).reshape(original.shape)
    if on != "z" or new.stride() == original.stride():
        return new
    return torch.empty_like(original).copy_(new)  # a model may merge the heads with `view`
