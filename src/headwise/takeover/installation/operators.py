"""Overrides torch's attention operators in the dispatcher, which every thread and caller goes by.

The dispatcher takes no lock for a call, so removing a kernel is not safe while another thread
may be using it.
"""

import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from headwise.core import torch_internals
from headwise.takeover.installation import replacements

_SDPA = "aten::scaled_dot_product_attention"
# The fast paths of both nn.MultiheadAttention and nn.TransformerEncoderLayer call this.
_MULTIHEAD = "aten::_native_multi_head_attention"

_library: torch.library.Library | None = None
_is_on = False
_calling_threads: set[int] = set()
_never_freed: list[Any] = []  # a thread may be inside a kernel, waiting for the GIL


def override(undo: ExitStack) -> None:
    global _is_on, _library
    undo.callback(_give_back)
    if _library is None:
        _library = torch.library.Library("aten", "IMPL")
        _register(_library)
    _is_on = True


def _register(library: torch.library.Library) -> None:
    def register(name: str, key: str, ours: Any, theirs: Any, with_keyset: bool = False) -> None:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            library.impl(name, _switch(ours, theirs), key, with_keyset=with_keyset)
        _never_freed.append(torch.library.get_kernel(name, key))

    # Inference mode skips the Autograd keys. Other devices pay nothing.
    # NestedTensorCPU is left out: removing it would leave torch's table inconsistent.
    for key in "AutogradCPU", "CPU", "AutogradNestedTensor":
        register(_SDPA, key, replacements.scaled_dot_product, replacements.TORCH_SDPA)
    for key in "CPU", "NestedTensorCPU":
        theirs = torch.library.get_kernel(_MULTIHEAD, key).call_boxed
        ours = partial(replacements.native_multihead, theirs)
        register(_MULTIHEAD, key, ours, theirs, with_keyset=True)


def _switch(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        _calling_threads.add(threading.get_ident())
        return ours(*args, **kwargs) if _is_on else theirs(*args, **kwargs)

    return kernel


def _give_back() -> None:
    """While another thread that attends is alive, our kernels stay, and pass each call on."""
    global _is_on, _library
    _is_on = False
    others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
    if _library is not None and others.isdisjoint(_calling_threads.copy()):
        torch_internals.destroy_library(_library)
        _library = None
        _calling_threads.clear()
