"""An instance to experiment on: a copy of the learner's, or one built from their class."""

import copy
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from headwise.core.arrays import is_tensor
from headwise.tutorial.grader.parameters import SIZE_ROLES, role_of, sizes_among

MAX_WEIGHTS = 100_000_000

# What a constructor's parameters are called, beyond the names in `parameters`.
_NAMES = {
    "n_heads": r"h",
    "length": r".*(len|length|blocksize|positions?|positionembeddings|tokens)|(n|max)?(ctx|seq)",
    "switch": r".*bias",
    "device": r"device",
    "d_model": r"[dke]|emb|nx|nstate|n?hidden|d(im)?(in|out|input|output|attn|cross|context)"
    r"|.*(dim|dimension|size|width|features|channels|units)",
}


def is_module(x: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(x, torch.nn.Module)


def arrays_in(
    owner: Any, path: str = "", seen: set[int] | None = None
) -> Iterator[tuple[str, Any]]:
    """Every array or tensor that an object holds, once each, with its attributes' path."""
    seen = set() if seen is None else seen
    if id(owner) in seen or inspect.isroutine(owner) or inspect.ismodule(owner):
        return
    seen.add(id(owner))
    items: Any = ()
    if isinstance(owner, np.ndarray) or is_tensor(owner):
        yield path.lstrip("."), owner
    elif isinstance(owner, list | tuple):
        items = enumerate(owner)
    elif isinstance(owner, dict):
        items = owner.items()
    elif not isinstance(owner, type):
        items = getattr(owner, "__dict__", {}).items()
    for name, item in items:
        hidden = name in ("_parameters", "_modules", "_buffers")
        yield from arrays_in(item, path if hidden else f"{path}.{name}", seen)


def weights_in(owner: Any) -> dict[str, Any]:
    """Those arrays that may be learned: not buffers, single numbers, or masks."""
    buffers = {id(x) for x in owner.buffers()} if is_module(owner) else ()
    return {name: x for name, x in arrays_in(owner) if id(x) not in buffers and _learnable(x)}


def _learnable(x: Any) -> bool:
    if is_tensor(x) and isinstance(x, sys.modules["torch"].nn.Parameter):
        return True
    if "float" not in str(x.dtype) or np.prod(x.shape) < 2:
        return False
    low, high = x.min(), x.max()
    return bool(low == high or not ((x == low) | (x == high)).all())


def is_lazy(x: Any) -> bool:
    return is_tensor(x) and sys.modules["torch"].nn.parameter.is_lazy(x)


def copy_of(owner: Any) -> Any:
    """A module's copy is in eval mode, on the CPU and in float32."""
    arrays = [x for _, x in arrays_in(owner) if not is_lazy(x)]
    if (count := sum(np.prod(x.shape, dtype=int) for x in arrays)) > MAX_WEIGHTS:
        raise ValueError(f"it holds {count:,} numbers, and check takes up to {MAX_WEIGHTS:,}")
    # deepcopy refuses a tensor with a history, such as the weights kept from the last call.
    kept = {id(x): x.detach().clone() for x in arrays if is_tensor(x) and not x.is_leaf}
    twin = copy.deepcopy(owner, kept)
    if is_module(twin):
        twin.cpu().float().eval()
    return twin


class UnknownSetting(AttributeError):
    """An AttributeError, so that getattr(config, name, default) takes its default."""


class Settings:
    """Values for a constructor's parameters, or for the fields of its `config`, by their names."""

    def __init__(self, cls: type) -> None:
        # Lecture code often reads its width from a global.
        known = sizes_among(getattr(cls.__init__, "__globals__", {}))  # type: ignore[misc]
        width = known.get("d_model", 32)
        heads = next(h for h in (known.get("n_heads", 4), 4, 3, 2, 1) if width % h == 0)
        self._values: dict[str, Any] = {
            "d_model": width,
            "n_heads": heads,
            "n_kv_heads": heads // 2 or 1,
        }
        self._values |= {"d_k": width // heads, "d_v": width // heads, "length": 16}
        self._values |= {"dropout": 0.1, "switch": True, "mask": True, "device": "cpu"}
        self._asked: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        role = None if name.startswith("_") else _role(name)
        if role is None or role not in self._values:
            raise UnknownSetting(f"check has no value for {name}")
        self._asked[role] = self._values[role]
        return self._values[role]

    __getitem__ = __getattr__


def _role(name: str) -> str | None:
    return role_of(name) or role_of(name, _NAMES)


def constructor_arguments(cls: type) -> tuple[dict[str, Any], dict[str, Any]]:
    """By parameter and by role. The second is complete once the class has read its config."""
    settings, arguments = Settings(cls), {}
    for name, p in inspect.signature(cls).parameters.items():
        required = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        # A default gives way only where the name leaves no doubt.
        sized = role_of(name) in (*SIZE_ROLES, "n_kv_heads", "dropout") or name == "h"
        if required and name.lower() in ("config", "cfg", "args", "params", "hparams", "conf"):
            arguments[name] = settings
        elif required or (sized and type(p.default) in (int, float)):
            arguments[name] = getattr(settings, name)
    return arguments, settings._asked
