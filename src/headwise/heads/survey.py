"""One forward pass of a model, and what each of its heads did."""

import difflib
import inspect
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from headwise.core.arrays import as_int
from headwise.core.errors import ShapeError, needs_extra

with needs_extra("models"):
    import torch

from headwise.compat.acceleration import accelerated, attention_modules
from headwise.heads import explorer_data
from headwise.heads.layers import Effects, Layer, Layers
from headwise.heads.model_inputs import Sources
from headwise.heads.recorder import LayerCall, find_layer, record_pass
from headwise.viewer import explorer, page
from headwise.viewer.files import write_atomically

__all__ = ["Survey", "survey"]


class Survey:
    """What `survey` found. In a notebook it shows as the explorer.

    Attributes:
        output: The model's own output.
        layers: The layers, by index or by name.
    """

    _effects: Effects | None = None  # set by the command line, for the explorer

    def __init__(self, output: Any, layers: Layers, sources: Sources) -> None:
        self.output, self.layers, self._sources = output, layers, sources

    def save_html(self, path: str | os.PathLike[str], *, entry: int = 0) -> None:
        """Write the explorer for one batch entry, as a file that works offline."""
        write_atomically(path, self._page(entry))

    def _page(self, entry: int = 0, size: int = explorer.FILE_SIZE, live: bool = False) -> str:
        return explorer.render(explorer_data.gather(self.layers, self._sources, entry, size), live)

    def _repr_html_(self) -> str:
        title = f"Heads of {self._sources.model_name}"
        return page.in_notebook(self._page(size=explorer.NOTEBOOK_SIZE), title)

    def __repr__(self) -> str:
        heads = sum(layer.heads for layer in self.layers)
        return f"<Survey of {self._sources.model_name}: {len(self.layers)} layers, {heads} heads>"


def survey(
    model: torch.nn.Module,
    *,
    layers: Iterable[int | str] | int | str | None = None,
    rows: Any = None,
    top_k: int = 4,
    grid: int | tuple[int, int] | None = 64,
    tokenizer: Any = None,
    **inputs: Any,
) -> Survey:
    """Run `model(**inputs)` once and summarize every head, in memory linear in the tokens.

    The pass runs in eval mode and without gradients, and the model is left as it was. Without
    inputs, a text model reads seeded repeated random tokens, which bring the heads' roles out.

    Args:
        model: Any model that `accelerate` accepts, whether or not it has been accelerated.
        layers: Indices or names of the attention modules to keep. All, by default.
        rows: Limits the summaries and scores to these queries.
        top_k: How many of each query's largest weights a summary keeps.
        grid: The cells of the pooled maps: (rows, columns), or the most along either axis.
        tokenizer: Spells the tokens in the explorer. By default, the one saved with the model.
    """
    as_int("top_k", top_k, 0)
    if hasattr(grid, "__index__") and not getattr(grid, "ndim", 0):
        grid = as_int("grid", grid, 1)
    with accelerated(model):
        _refuse_near_misses(model, inputs)
        names = list(attention_modules(model))
        wanted = _choose(names, layers)
        inputs = _checked(model, inputs)
        sources = Sources(model, inputs, tokenizer)
        found: list[Layer] = []
        calls: Counter[int] = Counter()

        def keep(seen: LayerCall) -> None:
            if seen.index in wanted:
                _, side = sources.sides(seen.name, seen.kind)
                ids = sources.ids(seen.name, side, seen.real_keys.shape)
                found.append(Layer(seen, calls[seen.index], ids, rows, top_k, grid))
                calls[seen.index] += 1

        output = record_pass(model, inputs, keep)
    if wanted and not found:
        raise ValueError("the pass ran none of the chosen attention modules; check the inputs")
    return Survey(output, Layers(names, found), sources)


def _refuse_near_misses(model: torch.nn.Module, inputs: Mapping[str, Any]) -> None:
    """A `forward` that takes **kwargs would swallow a misspelt keyword of `survey`."""
    own = [
        x.name for x in inspect.signature(survey).parameters.values() if x.kind is x.KEYWORD_ONLY
    ]
    named = inspect.signature(model.forward).parameters
    for name in inputs:
        if name not in named and (meant := difflib.get_close_matches(name.lower(), own, 1, 0.75)):
            raise TypeError(
                f"neither survey nor {type(model).__name__}.forward has an argument {name!r}; "
                f"did you mean {meant[0]!r}?"
            )


def _choose(names: list[str], layers: Any) -> set[int]:
    if layers is None:
        return set(range(len(names)))
    several = isinstance(layers, Iterable) and not isinstance(layers, str)
    return {find_layer(names, layer) for layer in (layers if several else [layers])}


def _checked(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    if not hasattr(model, "main_input_name"):  # not from transformers, which may not be installed
        if not inputs:
            raise TypeError("give the model's inputs by name, as in survey(model, src=x)")
        return dict(inputs)
    from headwise.heads import pretrained, prompts

    if not inputs:
        return prompts.repeated_tokens(model).inputs
    for name in "input_ids", "decoder_input_ids":
        ids = inputs.get(name)
        if ids is None:
            continue
        if not isinstance(ids, torch.Tensor):
            raise TypeError(f"{name} must be a tensor; call the tokenizer with return_tensors='pt'")
        if ids.ndim < 2:
            raise ShapeError(f"{name} has shape {tuple(ids.shape)}; give (batch, tokens)")
        if not ids.numel():
            raise ValueError(f"{name} is empty; give at least one token")
        if inputs.get("position_ids") is None:  # packed sequences count their own positions
            pretrained.check_length(model, ids.shape[-1], decoder=name != "input_ids")
    return dict(inputs)
