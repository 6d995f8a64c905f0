"""Whether a call is self- or cross-attention. Some modules serve as either."""

import inspect
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from headwise.compat.multihead import MultiheadAttention
from headwise.core import tracing

_CROSS = re.compile("cross_?att|encdecatt|encoder_attn", re.IGNORECASE)
_CONTEXT_ARGUMENTS = "key_value_states", "context", "encoder_hidden_states"


def by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a forward pre-hook gets."""
    names = list(inspect.signature(module.forward).parameters)
    # Not zip: torch 2.9's Dynamo treats strict=False as True.
    return {name: args[i] for i, name in enumerate(names[: len(args)])} | kwargs


class Kinds:
    """Watches what attention modules are given, and tells the kind of the calls that they make."""

    def __init__(self, model: torch.nn.Module, modules: Mapping[str, torch.nn.Module]) -> None:
        self._watched = {name: [module] for name, module in modules.items()}
        self._take_a_context = {name for name, x in modules.items() if _names_a_context(x)}
        attending = set(modules.values())
        for name, module in modules.items():  # a module may get q, k and v from its parent
            parent = model.get_submodule(name.rpartition(".")[0])
            inside = len(attending.intersection(parent.modules()))
            if inside == 1 and parent is not module and name not in self._take_a_context:
                self._watched[name].append(parent)
        self._contexts: dict[tuple[int, int], tuple[int, ...] | None] = {}  # by thread and module

    @contextmanager
    def watching(self) -> Iterator["Kinds"]:
        with ExitStack() as stack:
            for module in (module for group in self._watched.values() for module in group):
                stack.enter_context(module.register_forward_pre_hook(self._note, with_kwargs=True))
            yield self

    def of(self, name: str, n_q: int, n_k: int) -> str:
        """The kind of the call that this module is making."""
        module, thread = self._watched[name][0], _thread()
        shapes = (self._contexts.get((thread, id(x))) for x in self._watched[name])
        # Joint attention has a context too, but joins it to the queries as well as to the keys.
        reads_context = any(
            shape is not None and (n_q != n_k or not shape or n_k in shape) for shape in shapes
        )
        # diffusers sets this flag on a module that may take a context, even if it gets none.
        flagged = getattr(module, "is_cross_attention", False) and name not in self._take_a_context
        cross = (
            reads_context
            or flagged
            or n_q > n_k
            or _CROSS.search(f"{name} {type(module).__name__}")
        )
        return "cross" if cross else "self"

    def was_entered(self, name: str) -> bool:
        """Whether this module has been called, on any thread."""
        return any(module == id(self._watched[name][0]) for _, module in tuple(self._contexts))

    def _note(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Keep the context's leading axes: () if they tell nothing, None without a context."""
        given, shape = by_name(module, args, kwargs), None
        if isinstance(module, MultiheadAttention) and "query" in given and "key" in given:
            query, key = given["query"], given["key"]
            same = query is key or (not tracing.is_intercepting() and torch.equal(query, key))
            shape = None if same else ()
        for name in _CONTEXT_ARGUMENTS:
            if given.get(name) is not None:
                shape = tuple(getattr(given[name], "shape", ())[:-1])
        self._contexts[_thread(), id(module)] = shape


def _thread() -> int:
    return (
        0 if tracing.is_dynamo_tracing() else threading.get_ident()
    )  # Dynamo cannot trace the call


def _names_a_context(module: torch.nn.Module) -> bool:
    named = inspect.signature(module.forward).parameters
    return isinstance(module, MultiheadAttention) or any(x in named for x in _CONTEXT_ARGUMENTS)
