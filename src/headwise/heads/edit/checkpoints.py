"""Activation checkpointing runs layers again in backward, which must meet the same edit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from headwise import hooks
from headwise.core import torch_internals, tracing
from headwise.heads.models import forward_hooks
from headwise.heads.models.forward_hooks import this_thread
from headwise.heads.models.selection import AttentionModules

_MISMATCH = (
    "with activation checkpointing, backward runs the edited layers again, so the forward pass "
    "and backward must be inside the same `with` block; otherwise the gradients would be wrong"
)


@contextmanager
def guarded(found: AttentionModules, chosen: list[int]) -> Iterator[None]:
    """Refuse a checkpoint's backward unless both it and its forward pass are inside the block."""
    is_open, has_checkpoint = True, False
    unguarded: set[int] = set()  # threads whose reentrant checkpoint has no graph yet

    def check(_gradient: Tensor) -> None:
        if not is_open:
            raise RuntimeError(_MISMATCH)

    def guard(x: Tensor) -> None:
        if x.grad_fn is not None:
            x.register_hook(check)

    def attend(attention: Any, _module: Any, *args: Any, **options: Any) -> Any:
        nonlocal has_checkpoint
        if tracing.is_intercepting():
            has_checkpoint = True  # as far as can be told
            return attention(*args, **options)
        if torch_internals.is_in_backward():
            if not has_checkpoint:
                raise RuntimeError(_MISMATCH)
            return attention(*args, **options)
        result = attention(*args, **options)
        if torch_internals.is_in_function_forward():
            has_checkpoint = True
            unguarded.add(this_thread())
        elif torch_internals.saved_tensors_hooks() is not None:
            has_checkpoint = True
            pack, _ = torch_internals.saved_tensors_hooks()
            if getattr(pack, "__module__", None) == "torch.utils.checkpoint":
                torch_internals.map_instances(Tensor, guard, result)
        return result

    def leave(_module: Any, _args: Any, output: Any) -> None:
        if unguarded and this_thread() in unguarded:
            unguarded.discard(this_thread())
            torch_internals.map_instances(Tensor, guard, output)

    with ExitStack() as stack:
        stack.enter_context(forward_hooks.after(found.model, leave))
        modules = [found.modules[index] for index in chosen]
        stack.enter_context(hooks.register(modules, attend, all_threads=True))
        try:
            yield
        finally:
            is_open = False
