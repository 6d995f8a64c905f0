"""The arrays that an object holds, and a copy of it to experiment on."""

import copy
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from headwise.core.arrays import is_tensor

MAX_WEIGHTS = 100_000_000
_TORCH_REGISTRIES = "_parameters", "_modules", "_buffers"  # which a path leaves out


def is_torch_module(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.nn.Module)


def is_lazy(x: Any) -> bool:
    return is_tensor(x) and sys.modules["torch"].nn.parameter.is_lazy(x)


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) or is_tensor(x)


def contents(owner: Any, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """The object and all that it holds, once each, with the path of attributes that leads there."""
    seen = set() if seen is None else seen
    if id(owner) in seen or inspect.isroutine(owner) or inspect.ismodule(owner):
        return
    seen.add(id(owner))
    yield path.lstrip("."), owner
    items: Any = ()
    if isinstance(owner, list | tuple):
        items = enumerate(owner)
    elif isinstance(owner, dict):
        items = owner.items()
    elif not isinstance(owner, type) and not _is_array(owner):
        items = getattr(owner, "__dict__", {}).items()
    for name, item in items:
        if not isinstance(item, dict | set) or item:  # a torch module has many empty ones
            yield from contents(item, path if name in _TORCH_REGISTRIES else f"{path}.{name}", seen)


def arrays_in(owner: Any) -> dict[str, Any]:
    return {path: x for path, x in contents(owner) if _is_array(x)}


def weights_in(owner: Any) -> dict[str, Any]:
    """Those arrays that may be learned: not buffers, single numbers, or masks."""
    buffers = {id(x) for x in owner.buffers()} if is_torch_module(owner) else ()
    arrays = arrays_in(owner).items()
    return {path: x for path, x in arrays if id(x) not in buffers and _is_learnable(x)}


def _is_learnable(x: Any) -> bool:
    if is_tensor(x) and isinstance(x, sys.modules["torch"].nn.Parameter):
        return True
    if "float" not in str(x.dtype) or np.prod(x.shape) < 2:
        return False
    low, high = x.min(), x.max()
    is_mask = low != high and ((x == low) | (x == high)).all()
    return not is_mask


def has_matrices(owner: Any) -> bool:
    return any(is_lazy(x) or x.ndim > 1 for x in weights_in(owner).values())


def copy_of(owner: Any) -> Any:
    """A module's copy is in eval mode, on the CPU and in float32."""
    arrays = [x for x in arrays_in(owner).values() if not is_lazy(x)]
    count = sum(np.prod(x.shape, dtype=int) for x in arrays)
    if count > MAX_WEIGHTS:
        raise ValueError(f"it holds {count:,} numbers, and check takes up to {MAX_WEIGHTS:,}")
    # deepcopy refuses a tensor with a history, such as the weights kept from the last call.
    detached = {id(x): x.detach().clone() for x in arrays if is_tensor(x) and not x.is_leaf}
    duplicate = copy.deepcopy(owner, detached)
    if is_torch_module(duplicate):
        duplicate.cpu().float().eval()
    return duplicate
