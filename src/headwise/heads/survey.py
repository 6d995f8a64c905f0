"""One forward pass of a model, and what each of its heads did."""

import copy
import difflib
import inspect
import os
import textwrap
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from headwise.core.arrays import as_int
from headwise.core.errors import DENSE_LIMIT, needs_extra

with needs_extra("models"):
    import torch

from headwise.core.files import write_atomically
from headwise.heads import explorer_data
from headwise.heads.models.inputs import checked, is_from_transformers, unwrapped
from headwise.heads.models.selection import AttentionModules, Selection
from headwise.heads.recording import head_rows, rollout, table
from headwise.heads.recording.copies import Copies
from headwise.heads.recording.effects import match_effects
from headwise.heads.recording.layers import Effects, Layer, Layers
from headwise.heads.recording.output_projection import ProjectionFinder
from headwise.heads.recording.recorder import LayerCall, record_pass, recorded_layers
from headwise.heads.recording.sources import Sources
from headwise.takeover.acceleration import accelerated
from headwise.viewer import explorer, page
from headwise.viewer.text import printable

__all__ = ["Survey", "survey"]

_TEXT_WIDTH = 80


class Survey:
    """What `survey` found. A notebook shows it as the explorer, and `print` as a table of heads.

    Attributes:
        output: The model's own output.
        layers: The layers, by index or by name.
    """

    _effects: Effects | None = None

    def __init__(self, output: Any, layers: Layers, sources: Sources) -> None:
        self.output, self.layers, self._sources = output, layers, sources

    def with_effects(self, effects: Any) -> "Survey":
        """The same survey, whose explorer and table also show what `attribute` found.

        Args:
            effects: The result of `attribute` for all the model's layers, or a dict from some
                layers to their part of it.
        """
        shown = copy.copy(self)
        shown._effects = match_effects(self.layers, effects)
        return shown

    def save_html(self, path: str | os.PathLike[str], *, entry: int = 0) -> None:
        """Write the explorer for one batch entry, as a file that works offline."""
        write_atomically(path, self._page(entry))

    def _page(self, entry: int = 0, size: int = explorer.FILE_SIZE, live: str = "") -> str:
        data = explorer_data.gather(self.layers, self._sources, entry, size, self._effects)
        return explorer.render(data, live)

    def _repr_html_(self) -> str:
        title = f"Heads of {self._sources.model_name}"
        return page.in_notebook(self._page(size=explorer.NOTEBOOK_SIZE), title)

    def rollout(self, rows: Any = None, *, max_bytes: int = DENSE_LIMIT) -> torch.Tensor:
        """These rows of the product over layers of (mean of heads + I) / 2: (batch, rows, n).

        It covers one stack of self-attention, the encoder where there are two.
        """
        return rollout.rollout(self.layers, rows, max_bytes)

    def __repr__(self) -> str:
        heads = sum(layer.heads for layer in self.layers)
        return f"<Survey of {self._sources.model_name}: {len(self.layers)} layers, {heads} heads>"

    def __str__(self) -> str:
        heads, note = head_rows.of_layers(self.layers), []
        if self._effects:
            head_rows.add_effects(heads, self._effects, "effect")
            heads = head_rows.sorted_descending(heads, "effect")
            note = textwrap.wrap(f"Effect: {self._effects.description}", _TEXT_WIDTH)
        blocks: list[list[Any]] = [
            [printable(self._sources.model_name)],
            table.of_heads(heads) if heads else [],
            table.of_roles(head_rows.labelled(heads)),
            note,
        ]
        return "\n\n".join("\n".join(map(str, block)) for block in blocks if block)


def survey(
    model: torch.nn.Module,
    *,
    layers: Selection = None,
    rows: Any = None,
    top_k: int = 4,
    grid: int | tuple[int, int] | None = 64,
    tokenizer: Any = None,
    keep_outputs: bool = False,
    generate: int = 0,
    **inputs: Any,
) -> Survey:
    """Run `model(**inputs)` once and summarize every head, in memory linear in the tokens.

    The pass runs in eval mode and without gradients, and the model and a given cache are left as
    they were. Without inputs, a text model reads seeded repeated random tokens, which bring the
    heads' roles out.

    Args:
        model: Any model that `accelerate` accepts, whether or not it has been accelerated.
        layers: Indices or names of the attention modules to keep, "encoder", "decoder" or "cross".
            All, by default.
        rows: Limits the summaries and scores to these queries.
        top_k: How many of each query's largest weights a summary keeps.
        grid: The cells of the pooled maps: (rows, columns), or the most along either axis.
        tokenizer: Spells the tokens in the explorer. By default, the one saved with the model.
        keep_outputs: Also keep what each layer's `outputs`, `values` and `writes` need.
        generate: First continue the input greedily for this many tokens, and survey the whole.
    """
    as_int("top_k", top_k, 0)
    if hasattr(grid, "__index__") and not getattr(grid, "ndim", 0):
        grid = as_int("grid", grid, 1)
    generate = as_int("generate", 0 if generate is None else generate, 0)
    with accelerated(model), ExitStack() as stack:
        _refuse_near_misses(model, inputs)
        modules = AttentionModules(model)
        wanted = modules.choose(layers)
        recorded = recorded_layers(modules, wanted)
        inputs = _surveyed_inputs(model, inputs, generate)
        sources, copies = Sources(unwrapped(model), inputs, tokenizer), Copies()
        finder = None
        if keep_outputs:
            finder = stack.enter_context(ProjectionFinder(modules, recorded).watching())
        found: list[Layer] = []
        calls: Counter[int] = Counter()
        self_calls: list[tuple[int, int]] = []

        def keep(seen: LayerCall) -> None:
            call = calls[seen.index]
            calls[seen.index] += 1
            if seen.kind == "self":
                self_calls.append((seen.index, call))
            if seen.index in wanted:
                _, side = sources.sides(seen.name, seen.kind)
                ids = sources.ids(seen.name, side, seen.real_keys.shape)
                found.append(layer := Layer(seen, call, ids, rows, top_k, grid, copies))
                if finder:
                    layer._keep_outputs(seen, finder.follow(modules.modules[seen.index], seen.out))
            elif finder:
                finder.stop()

        output = record_pass(model, inputs, keep, wanted)
    if wanted and not found:
        raise ValueError("the pass ran none of the chosen attention modules; check the inputs")
    self_calls = _with_neighbours(self_calls, modules, recorded)
    return Survey(output, Layers(modules.names, found, self_calls), sources)


def _with_neighbours(
    calls: list[tuple[int, int]], modules: AttentionModules, recorded: set[int]
) -> list[tuple[int, int]]:
    """With the unrecorded self-attention beside each call, so that `rollout` finds the gaps."""
    every = range(len(modules.names))
    order = [index for index in every if index in recorded or modules.part(index) != "cross"]
    joined = []
    for index, call in calls:
        at = order.index(index)
        nearby = order[max(at - 1, 0) : at + 2]
        joined += [(i, call) for i in nearby if i == index or i not in recorded]
    return joined


def _surveyed_inputs(model: Any, inputs: Mapping[str, Any], generate: int) -> dict[str, Any]:
    if generate and not is_from_transformers(model):
        raise ValueError(
            f"generate= needs a transformers model, not a {type(model).__name__}; generate "
            "the tokens first, and survey the whole sequence"
        )
    if not is_from_transformers(unwrapped(model)):
        if not inputs:
            raise TypeError("give the model's inputs by name, as in survey(model, src=x)")
        return checked(model, inputs)
    from headwise.heads.models import generation, prompts

    inputs = checked(model, inputs or prompts.repeated_tokens(unwrapped(model)).inputs)
    return generation.continued(model, inputs, generate) if generate else inputs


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
