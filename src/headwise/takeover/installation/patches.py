"""Every change that `install` makes to torch and transformers, each with its undo."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from headwise.core import torch_internals
from headwise.takeover import patching
from headwise.takeover.installation import blocks, operators, replacements
from headwise.takeover.patching import when_imported

_FUNCTIONS = [
    ("torch.nn.functional", "multi_head_attention_forward", replacements.multihead_forward),
    ("torch.nn.attention.flex_attention", "flex_attention", replacements.flex_attention),
    ("torch.nn.attention.varlen", "varlen_attn", replacements.varlen_attn),
]


def apply(undo: ExitStack) -> None:
    undo.callback(torch_internals.forget_compiled)
    when_imported(undo, torch_internals.GRAPH_CACHE, partial(_separate_compiled_graphs, undo))
    operators.override(undo)
    for module, name, replacement in _FUNCTIONS:
        divert = partial(patching.divert, undo, name=name, replacement=replacement)
        when_imported(undo, module, divert)
    blocks.divert(undo)
    torch_internals.forget_compiled()


def _separate_compiled_graphs(undo: ExitStack, cache: Any) -> None:
    """A graph that calls SDPA would have one key on disk, whichever kernel it was compiled to."""

    def marked(initialize: Callable[..., None], key: Any, *args: Any, **kwargs: Any) -> None:
        initialize(key, *args, **kwargs)
        key.headwise_installed = True

    patching.wrap(undo, torch_internals.graph_cache_key_class(), "__init__", marked)
