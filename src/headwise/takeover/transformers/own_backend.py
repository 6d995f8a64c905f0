"""Runs a call that we leave to torch on the backend that the model had."""

import inspect
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from headwise.core.errors import Unsupported
from headwise.takeover.transformers import configs
from headwise.takeover.transformers.lazy_mask import LazyMask


def attend(
    name: str, module: nn.Module, qkv: tuple[Tensor, ...], mask: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    name = name if name in configs.DELEGATES else "eager"
    if isinstance(mask, LazyMask):
        mask = mask.structure.for_backend(name)
    if name != "eager":
        return ALL_ATTENTION_FUNCTIONS[name](module, *qkv, mask, **kwargs)
    if isinstance(mask, Tensor) and mask.dtype == torch.bool:  # as models make it for other names
        mask = torch.where(mask, qkv[0].new_zeros(()), torch.finfo(qkv[0].dtype).min)
    source, function = _eager_function(type(module))
    return getattr(sys.modules[source], function)(module, *qkv, mask, **kwargs)


@torch.compiler.assume_constant_result
def _eager_function(kind: type) -> tuple[str, str]:
    """Its module and name. In torch 2.9, Dynamo cannot call a function that is a constant."""
    return _find_eager_function(kind)


@cache
def _find_eager_function(kind: type) -> tuple[str, str]:
    """Each model's file has its own, which the module names beside the registry."""
    for base in kind.__mro__:
        for member in map(inspect.unwrap, filter(inspect.isfunction, vars(base).values())):
            names = member.__code__.co_names if inspect.isfunction(member) else ()
            for name in names if "ALL_ATTENTION_FUNCTIONS" in names else ():
                if "eager" in name and callable(member.__globals__.get(name)):
                    return member.__module__, name
    raise Unsupported(f"headwise cannot run this call, and {kind.__name__} has no eager attention")
