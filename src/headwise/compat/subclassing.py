"""Changing a module's class in place, which keeps its parameters, hooks and references."""

from torch import nn
from torch.nn.utils import parametrize


def class_of(module: nn.Module) -> type:
    """Its class, beneath the one that torch generates for a parametrized module."""
    own: type = type(module)
    return own.__bases__[0] if parametrize.is_parametrized(module) else own


def set_class(module: nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(module):  # torch's generated class has to stay outermost
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind
    # In torch 2.9, Dynamo's guards skip a module's class until its __dict__ has changed.
    vars(module)["_headwise_changed"] = None
    del vars(module)["_headwise_changed"]
