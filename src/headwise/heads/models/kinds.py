"""Whether a call is self- or cross-attention. Some modules serve as either."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from headwise.core import tracing
from headwise.heads.models import forward_hooks
from headwise.heads.models.forward_hooks import this_thread
from headwise.heads.models.selection import CROSS_NAME, AttentionModules

_CONTEXT_ARGUMENTS = "key_value_states", "context", "encoder_hidden_states"


class Kinds:
    """Watches what attention modules are given, and tells the kind of the calls that they make."""

    def __init__(self, found: AttentionModules, indices: Iterable[int]) -> None:
        self._watched: dict[int, list[torch.nn.Module]] = {}
        self._known_as_cross: set[int] = set()
        for index in indices:
            name, module = found.names[index], found.modules[index]
            takes_a_context = _names_a_context(module)
            self._watched[index] = [module]
            # A module may get q, k and v from its parent.
            for parent in [] if takes_a_context else found.ancestors(index)[:1]:
                if sum(part in found.indices for part in parent.modules()) == 1:
                    self._watched[index].append(parent)
            # diffusers sets this flag on a module that may take a context, even if it gets none.
            flagged = getattr(module, "is_cross_attention", False) and not takes_a_context
            if flagged or CROSS_NAME.search(f"{name} {type(module).__name__}"):
                self._known_as_cross.add(index)
        self._contexts: dict[tuple[int, int], tuple[int, ...] | None] = {}  # by thread and module

    @contextmanager
    def watching(self) -> Iterator["Kinds"]:
        with ExitStack() as stack:
            for module in (module for group in self._watched.values() for module in group):
                stack.enter_context(forward_hooks.before(module, self._note))
            yield self

    def of(self, index: int, n_q: int, n_k: int) -> str:
        """The kind of the call that this module is making."""
        thread = this_thread()
        shapes = (self._contexts.get((thread, id(x))) for x in self._watched[index])
        # Joint attention has a context too, but joins it to the queries as well as to the keys.
        reads_context = any(
            shape is not None and (n_q != n_k or not shape or n_k in shape) for shape in shapes
        )
        return "cross" if reads_context or n_q > n_k or index in self._known_as_cross else "self"

    def _note(self, module: Any, given: dict[str, Any]) -> None:
        """Keep the context's leading axes: () if they tell nothing, None without a context."""
        shape = None
        if isinstance(module, torch.nn.MultiheadAttention) and "query" in given and "key" in given:
            query, key = given["query"], given["key"]
            same = query is key or (not tracing.is_intercepting() and torch.equal(query, key))
            shape = None if same else ()
        for name in _CONTEXT_ARGUMENTS:
            if given.get(name) is not None:
                shape = tuple(getattr(given[name], "shape", ())[:-1])
        self._contexts[this_thread(), id(module)] = shape


def _names_a_context(module: torch.nn.Module) -> bool:
    named = inspect.signature(module.forward).parameters
    is_torchs = isinstance(module, torch.nn.MultiheadAttention)
    return is_torchs or any(x in named for x in _CONTEXT_ARGUMENTS)
