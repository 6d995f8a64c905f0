"""Exact multi-head attention that is fast on the machine you have, and that you can see into."""

from contextlib import ExitStack as _ExitStack
from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from headwise import _pickle_compat, masks  # noqa: F401  the first registers old module paths
from headwise.core.errors import ShapeError
from headwise.functional import attention, merge, summarize, weights
from headwise.layer import Projections, merge_heads, multi_head_attention, split_heads
from headwise.takeover.patching import when_imported as _when_imported

if TYPE_CHECKING:
    from headwise import compat as compat
    from headwise import distributed as distributed
    from headwise import nn as nn
    from headwise.backends.warm_up import precompile as precompile
    from headwise.cache import KVCache as KVCache
    from headwise.heads.ablate import ablate as ablate
    from headwise.heads.attribute import attribute as attribute
    from headwise.heads.edit import edit as edit
    from headwise.heads.observe import observe as observe
    from headwise.heads.survey import survey as survey
    from headwise.takeover.acceleration import accelerate as accelerate
    from headwise.takeover.acceleration import restore as restore
    from headwise.takeover.comparison import compare as compare
    from headwise.takeover.installation.entry import install as install
    from headwise.tutorial.explain import explain as explain
    from headwise.tutorial.grader.grading import check as check

__version__ = "0.1.0"

# Names that need an extra are left out, so that `from headwise import *` works without one.
__all__ = [
    "KVCache",
    "Projections",
    "ShapeError",
    "attention",
    "check",
    "explain",
    "masks",
    "merge",
    "merge_heads",
    "multi_head_attention",
    "precompile",
    "split_heads",
    "summarize",
    "weights",
]

# Loaded on first use, so that `import headwise` stays quick and needs no extra.
_LAZY_MODULES = ("compat", "distributed", "nn")
_LAZY_NAMES = {
    "_rebuild_converted": "takeover.acceleration",  # pickles of accelerated models name these two
    "_warn_if_idle": "takeover.acceleration",
    "_rebuild_report": "tutorial.grader.report",  # pickles of check's reports name it
    "_rebuild_comparison": "takeover.comparison",
    "KVCache": "cache",
    "ablate": "heads.ablate",
    "accelerate": "takeover.acceleration",
    "attribute": "heads.attribute",
    "check": "tutorial.grader.grading",
    "compare": "takeover.comparison",
    "edit": "heads.edit",
    "explain": "tutorial.explain",
    "install": "takeover.installation.entry",
    "load_ipython_extension": "takeover.installation.entry",
    "observe": "heads.observe",
    "precompile": "backends.warm_up",
    "restore": "takeover.acceleration",
    "survey": "heads.survey",
    "unload_ipython_extension": "takeover.installation.entry",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return _import_module(f"headwise.{name}")
    if name in _LAZY_NAMES:
        return getattr(_import_module(f"headwise.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module 'headwise' has no attribute {name!r}")


def _register_with_torch(attention: Any) -> None:
    """`torch.nn.attention.activate_flash_attention_impl("headwise")` then calls `install`."""
    if register := getattr(attention, "register_flash_attention_impl", None):
        register("headwise", register_fn=lambda: __getattr__("install")())


_when_imported(_ExitStack(), "torch.nn.attention", _register_with_torch)
