"""Change a model's attention for the length of a block."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from headwise.core.errors import needs_extra

with needs_extra("models"):
    import torch

from headwise.core.mask import as_mask
from headwise.heads.edit import activations, checkpoints, coverage, scores
from headwise.heads.models.selection import AttentionModules, Selection
from headwise.masks import Mask
from headwise.takeover.acceleration import accelerated

__all__ = ["edit"]


@contextmanager
def edit(
    model: torch.nn.Module,
    fn: activations.Edit | None = None,
    layers: Selection = None,
    *,
    on: activations.On = "z",
    score_mod: Callable[..., Any] | None = None,
    mask: Mask | torch.Tensor | None = None,
) -> Iterator[torch.nn.Module]:
    """Within the block, change the activations, the scores or the mask of a model's attention.

    The model runs on the fast path, on any thread, and gradients flow. Afterwards it is as it was.

    Args:
        fn: fn(layer, x) gets a layer's `.index`, `.name` and `.kind`, and the activation that `on`
            names, (batch, heads, tokens, head size). It returns a tensor of that shape, or None to
            go on with x, which it may have changed in place.
        layers: Indices or names of attention modules, "encoder", "decoder" or "cross". All, by
            default.
        on: "q", "k" or "v" as attention gets them, or "z", its output before the projection.
        score_mod: As for `attention`, on top of the model's own. Its indices are positions in the
            whole sequence, also with a cache.
        mask: Likewise. A key is visible if both this mask and the model's show it.

    Raises:
        ValueError: On leaving the block, if the model ran but the edit did not.
    """
    activations.check_on(on)
    if fn is None and score_mod is None and mask is None:
        raise TypeError("fn must be a function, fn(layer, z), unless score_mod= or mask= is given")
    if fn is None and on != "z":
        raise TypeError(f"on={on!r} says what fn changes, so give fn too")
    for name, function in ("fn", fn), ("score_mod", score_mod):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, not a {type(function).__name__}")
    mask = None if mask is None else as_mask(mask)
    with accelerated(model), ExitStack() as stack:
        found = AttentionModules(model)
        chosen = found.choose(layers)
        if fn is not None:
            stack.enter_context(activations.changing(found, chosen, fn, on, all_threads=True))
        if score_mod is not None or mask is not None:
            stack.enter_context(scores.changing(found, chosen, score_mod, mask))
        stack.enter_context(checkpoints.guarded(found, chosen))
        with coverage.required(found, chosen, of_each=layers is not None):
            yield model
