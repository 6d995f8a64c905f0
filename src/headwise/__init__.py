"""Exact multi-head attention that is fast on the machine you have, and that you can see into."""

import sys as _sys
import typing as _typing
from contextlib import ExitStack as _ExitStack
from contextlib import suppress as _suppress
from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec

from headwise import _pickle_compat  # noqa: F401  registers old module paths
from headwise import masks as masks
from headwise.core.errors import ShapeError as ShapeError
from headwise.functional import attention as attention
from headwise.functional import merge as merge
from headwise.functional import summarize as summarize
from headwise.functional import weights as weights
from headwise.layer import Projections as Projections
from headwise.layer import merge_heads as merge_heads
from headwise.layer import multi_head_attention as multi_head_attention
from headwise.layer import split_heads as split_heads
from headwise.takeover.patching import when_imported as _when_imported

if _typing.TYPE_CHECKING:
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
    from headwise.takeover.installation.entry import (
        load_ipython_extension as load_ipython_extension,
    )
    from headwise.takeover.installation.entry import (
        unload_ipython_extension as unload_ipython_extension,
    )
    from headwise.tutorial.explain import explain as explain
    from headwise.tutorial.grader.grading import check as check

__version__ = "0.2.0"

_EAGER = (
    "Projections",
    "ShapeError",
    "attention",
    "masks",
    "merge",
    "merge_heads",
    "multi_head_attention",
    "split_heads",
    "summarize",
    "weights",
)

# Each name and its module, loaded on first use so that `import headwise` stays quick.
_WITHOUT_TORCH = {
    "KVCache": "cache",
    "check": "tutorial.grader.grading",
    "explain": "tutorial.explain",
    "install": "takeover.installation.entry",
    "load_ipython_extension": "takeover.installation.entry",
    "precompile": "backends.warm_up",
    "unload_ipython_extension": "takeover.installation.entry",
}
_WITH_TORCH = {
    "ablate": "heads.ablate",
    "accelerate": "takeover.acceleration",
    "attribute": "heads.attribute",
    "compare": "takeover.comparison",
    "edit": "heads.edit",
    "observe": "heads.observe",
    "restore": "takeover.acceleration",
    "survey": "heads.survey",
}
_NAMED_BY_PICKLES = {
    "_rebuild_comparison": "takeover.comparison",
    "_rebuild_converted": "takeover.acceleration",
    "_rebuild_report": "tutorial.grader.report",
    "_warn_if_idle": "takeover.acceleration",
}
_LAZY_NAMES = _WITHOUT_TORCH | _WITH_TORCH | _NAMED_BY_PICKLES
_LAZY_MODULES = ("compat", "distributed", "nn")


def _load(name: str) -> _typing.Any:
    if name in _LAZY_MODULES:
        return _import_module(f"headwise.{name}")
    if name in _LAZY_NAMES:
        return getattr(_import_module(f"headwise.{_LAZY_NAMES[name]}"), name)
    if name == "__all__":
        return _exported()
    raise AttributeError(f"module 'headwise' has no attribute {name!r}")


if not _typing.TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name
    __getattr__ = _load


def _exported() -> list[str]:
    """What `help` describes and `import *` binds, which must work whatever is installed.

    The lazy modules are left out, since `import *` would replace a program's `nn` from torch.
    """
    names = [*_EAGER, *_WITHOUT_TORCH]
    for name in _WITH_TORCH:
        with _suppress(ImportError):
            _load(name)
            names.append(name)
    return sorted(names)


def __dir__() -> list[str]:
    """`help` loads every name that is listed, so those that need torch are listed only with it."""
    has_torch = _sys.modules.get("torch") or _find_spec("torch")
    return [*_EAGER, *_WITHOUT_TORCH, *((*_WITH_TORCH, *_LAZY_MODULES) if has_torch else ())]


def _register_with_torch(attention: _typing.Any) -> None:
    """`torch.nn.attention.activate_flash_attention_impl("headwise")` then calls `install`."""
    if register := getattr(attention, "register_flash_attention_impl", None):
        register("headwise", register_fn=lambda: _load("install")())


_when_imported(_ExitStack(), "torch.nn.attention", _register_with_torch)
