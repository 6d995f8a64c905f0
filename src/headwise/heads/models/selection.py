"""A model's attention modules: where each lies, and choosing among them."""

import re
from collections.abc import Iterable
from typing import Any

from torch.nn import Module, TransformerDecoderLayer

from headwise.core.arrays import as_int
from headwise.takeover.acceleration import attention_modules

Selection = Iterable[int | str] | int | str | None

PARTS = "encoder", "decoder", "cross"
CROSS_NAME = re.compile("cross_?att|encdecatt|encoder_attn", re.IGNORECASE)
_LIBRARIES = "transformers.models.", "torch.nn.modules.transformer"


class AttentionModules:
    """Those of an accelerated model, by index."""

    def __init__(self, model: Module) -> None:
        by_name = attention_modules(model)
        self.model, self.names, self.modules = model, list(by_name), list(by_name.values())
        self.indices = {module: index for index, module in enumerate(self.modules)}

    def choose(self, layers: Selection) -> list[int]:
        """The indices of one layer or of several, in the order given. None is all of them."""
        if layers is None:
            return list(range(len(self.names)))
        given: Any = [layers] if isinstance(layers, str) else layers
        chosen = []
        for layer in given if isinstance(given, Iterable) else [given]:
            if isinstance(layer, str) and layer in PARTS and layer not in self.names:
                chosen += self._in_part(layer)
            else:
                chosen.append(find_layer(self.names, layer))
        return chosen

    def ancestors(self, index: int) -> list[Module]:
        """The modules that hold this one, from its parent to the model."""
        path = self.names[index].split(".") if self.names[index] else []
        return [self.model.get_submodule(".".join(path[:n])) for n in reversed(range(len(path)))]

    def part(self, index: int) -> str | None:
        """One of PARTS, as far as names and flags tell before the model runs."""
        name, module, ancestors = self.names[index], self.modules[index], self.ancestors(index)
        if CROSS_NAME.search(f"{name} {type(module).__name__}"):
            return "cross"
        if getattr(module, "is_cross_attention", False):
            return "cross"
        parent = ancestors[0] if ancestors else None
        if isinstance(parent, TransformerDecoderLayer) and module is parent.multihead_attn:
            return "cross"
        for holder, attribute in zip(
            [module, *ancestors], [*name.split(".")[::-1], ""], strict=False
        ):
            words = f"{attribute} {type(holder).__name__}".lower()
            decodes = getattr(holder, "is_decoder", False) or re.search("decoder|causal", words)
            if bool(decodes) != ("encoder" in words):
                return "decoder" if decodes else "encoder"
        causal = getattr(module, "is_causal", None)
        return None if causal is None else "decoder" if causal else "encoder"

    def predecessor(self, index: int) -> int | None:
        """The module before this one in its block. Cross-attention shares its queries' tokens."""
        if not index:
            return None
        siblings = self.ancestors(index)[:1] == self.ancestors(index - 1)[:1]
        return index - 1 if siblings or self.part(index) == "cross" else None

    def is_in_library_block(self, index: int) -> bool:
        """Whether its block is from transformers or torch, where blocks run in their order."""
        holders = [self.modules[index], *self.ancestors(index)[:1]]
        return any(
            base.__module__.startswith(_LIBRARIES) for x in holders for base in type(x).__mro__
        )

    def _in_part(self, part: str) -> list[int]:
        found = [index for index in range(len(self.names)) if self.part(index) == part]
        if not found:
            raise ValueError(
                f"{type(self.model).__name__} has no layer that is known as {part!r}; give "
                f"indices, or names from {self.names[0]!r} to {self.names[-1]!r}"
            )
        return found


def find_layer(names: list[str], layer: int | str) -> int:
    """The index of a layer, which is given by its index or its module's name."""
    if isinstance(layer, str):
        if layer not in names:
            raise ValueError(
                f"there is no layer {layer!r}; the layers run from {names[0]!r} to {names[-1]!r}"
            )
        return names.index(layer)
    index = as_int("a layer that is not a module's name", layer)
    if not -len(names) <= index < len(names):
        raise ValueError(f"there is no layer {index}; the model has 0 to {len(names) - 1}")
    return index % len(names)
