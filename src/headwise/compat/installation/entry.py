"""Installing and removing. Installations nest, and share their changes to the process."""

import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from headwise.compat.installation import flash_attn_alias, usage
from headwise.compat.installation.import_hooks import when_imported
from headwise.compat.installation.usage import Usage
from headwise.core import versions

__all__ = ["install"]


def install(flash_attn: bool = True) -> Usage:
    """Run this process's CPU attention on headwise's kernels, until `.remove()` or a block's end.

    It takes over `F.scaled_dot_product_attention`, `nn.MultiheadAttention`, `flex_attention` and
    `varlen_attn`, also where they were imported earlier. What it cannot run is left to torch.

    Args:
        flash_attn: Where there is neither flash-attn nor CUDA, `import flash_attn` gives
            `headwise.compat.flash_attn`.

    Returns:
        The count of `.calls` that ran here and of those `.declined`. Print it for a table.
    """
    return start(Usage(_remove), flash_attn)


def start(counts: Usage, flash_attn: bool) -> Usage:
    with _lock:
        _torch.hold(counts)
        if flash_attn:
            _flash_attn.hold(counts)
        usage.active.append(counts)
    return counts


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext headwise`, which puts what `install` returns in the variable `headwise_usage`."""
    unload_ipython_extension(shell)
    _by_shell[shell] = install()
    shell.push({"headwise_usage": _by_shell[shell]})


def unload_ipython_extension(shell: Any) -> None:
    """`%unload_ext headwise`."""
    if shell in _by_shell:
        _by_shell.pop(shell).remove()


class _Shared:
    """A change to the process, which lasts while any installation holds it."""

    def __init__(self, change: Callable[[ExitStack], None]) -> None:
        self._change, self._undo = change, ExitStack()
        self._holders: set[Usage] = set()

    def hold(self, holder: Usage) -> None:
        if not self._holders:
            self._change(self._undo)
        self._holders.add(holder)

    def release(self, holder: Usage) -> None:
        self._holders.discard(holder)
        if not self._holders:
            self._undo.close()


def _remove(counts: Usage) -> None:
    with _lock:
        if counts in usage.active:
            usage.active.remove(counts)
        _flash_attn.release(counts)
        _torch.release(counts)


def _patch_torch(undo: ExitStack) -> None:
    def patch(torch: ModuleType) -> None:
        try:
            versions.check("torch", "torch")
        except ImportError as error:  # the program works without us
            warnings.warn(f"headwise leaves attention to torch: {error}", stacklevel=1)
            return
        from headwise.compat.installation import patches

        patches.apply(undo)

    when_imported(undo, "torch", patch)


_lock = threading.RLock()
_torch, _flash_attn = _Shared(_patch_torch), _Shared(flash_attn_alias.provide)
_by_shell: dict[Any, Usage] = {}
