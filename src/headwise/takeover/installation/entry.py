"""Installing and removing. Installations nest, and share their changes to the process."""

import warnings
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from headwise.core import versions
from headwise.takeover import holds, usage
from headwise.takeover.installation import flash_attn_alias
from headwise.takeover.patching import when_imported
from headwise.takeover.usage import Usage

__all__ = ["install"]


def install(flash_attn: bool = False) -> Usage:
    """Run this process's CPU attention on headwise's kernels, until `.remove()` or a block's end.

    It takes over `F.scaled_dot_product_attention`, `nn.MultiheadAttention`, `flex_attention` and
    `varlen_attn`, also where they were imported earlier. What it cannot run is left to torch.

    Args:
        flash_attn: Where there is neither flash-attn nor CUDA, `import flash_attn` gives
            `headwise.compat.flash_attn`, and transformers' "flash_attention_2" is our backend.

    Returns:
        The count of `.calls` that ran here and of those `.declined`. Print it for a table.
    """
    return usage.count(undo=take_over(flash_attn))


def take_over(flash_attn: bool) -> ExitStack:
    """All or nothing. Closing the result undoes it."""
    with holds.lock, ExitStack() as undo:
        holds.hold(undo, _TORCH)
        if flash_attn:
            holds.hold(undo, _FLASH_ATTN)
        return undo.pop_all()


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext headwise`, which puts what `install` returns in the variable `headwise_usage`."""
    unload_ipython_extension(shell)
    _by_shell[shell] = install()
    shell.push({"headwise_usage": _by_shell[shell]})


def unload_ipython_extension(shell: Any) -> None:
    """`%unload_ext headwise`."""
    if shell in _by_shell:
        _by_shell.pop(shell).remove()


def _patch_torch(undo: ExitStack) -> None:
    def patch(torch: ModuleType) -> None:
        try:
            versions.check("torch", "torch")
        except ImportError as error:  # the program works without us
            warnings.warn(f"headwise leaves attention to torch: {error}", stacklevel=1)
            return
        from headwise.takeover.installation import patches

        try:
            patches.apply(undo)
        except BaseException:
            undo.close()
            raise

    when_imported(undo, "torch", patch)


_TORCH, _FLASH_ATTN = holds.Patches(_patch_torch), holds.Patches(flash_attn_alias.provide)
_by_shell: dict[Any, Usage] = {}
