"""The backend's name in transformers, and which models and modules can follow it."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

from torch import nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from headwise.compat.transformers import falcon
from headwise.compat.transformers.forward import attention_forward
from headwise.compat.transformers.lazy_mask import make_mask

NAME = "headwise"
_SELECTION = "_headwise_selection"


class Selection(NamedTuple):
    """Kept on a module whose config names the backend. Unpickling it registers that name."""

    previous: str | None


def register() -> None:
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)  # without one, padding is dropped silently
    falcon.pass_on_output_attentions(NAME)
    # transformers accepts a registered name for any model, even one that will never call it,
    # and has no hook for a backend's own check.
    PreTrainedModel.get_correct_attn_implementation = _refusing_bypass(
        PreTrainedModel.get_correct_attn_implementation
    )


def calls_interface(module: nn.Module) -> bool:
    """Whether it looks its attention function up in transformers' registry."""
    kind: type = type(module)
    return _names_registry(kind)


@cache
def _names_registry(kind: type) -> bool:
    if issubclass(kind, PreTrainedModel):  # it reads the registry only to validate a name
        return False
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return any(
        "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(member).__code__.co_names
        for member in members
        if inspect.isfunction(member) and inspect.isfunction(inspect.unwrap(member))
    )


def bypasses_interface(module: nn.Module) -> bool:
    """Whether this is a transformers model whose architecture computes attention by itself."""
    if not isinstance(module, PreTrainedModel):
        return False
    # transformers decides from a class's source file, which says nothing about a user's subclass.
    bases: tuple[Any, ...] = type(module).__mro__
    for base in bases:
        if base.__module__.startswith("transformers.models.") and issubclass(base, PreTrainedModel):
            return not base._can_set_attn_implementation()
    return False


def bypass_message(name: str) -> str:
    return f"{name} computes its attention itself, without transformers' attention interface"


def select(model: nn.Module) -> Callable[[], None]:
    """Name the backend in every config on the way down to an attention module. Returns the undo.

    `set_attn_implementation` would skip a user's subclass, and reach parts that cannot follow.
    """
    before = [
        (module, config._attn_implementation_internal, vars(module).get(_SELECTION))
        for module, config in _with_configs(model)
        if holds_attention(module)
    ]
    for module, implementation, selection in before:
        if implementation == NAME:
            _choose(module, NAME, selection or Selection(None))
        else:
            _choose(module, NAME, Selection(implementation))

    def undo() -> None:
        for state in before:
            _choose(*state)

    return undo


def deselect(model: nn.Module) -> None:
    """Give each config its earlier backend, or its model's default if it had none."""
    for module, config in _with_configs(model):
        selection = vars(module).pop(_SELECTION, None)
        if config._attn_implementation_internal == NAME:
            previous = selection and selection.previous
            if previous is None and isinstance(module, PreTrainedModel):
                previous = module.get_correct_attn_implementation(None)
            config._attn_implementation_internal = previous


def _with_configs(model: nn.Module) -> list[tuple[nn.Module, Any]]:
    pairs = [(module, vars(module).get("config")) for module in model.modules()]
    return [(module, config) for module, config in pairs if isinstance(config, PreTrainedConfig)]


def _choose(module: nn.Module, implementation: str | None, selection: Selection | None) -> None:
    vars(module)["config"]._attn_implementation_internal = implementation
    vars(module).pop(_SELECTION, None)
    if selection is not None:
        vars(module)[_SELECTION] = selection


def holds_attention(module: nn.Module) -> bool:
    return any(calls_interface(part) for part in module.modules())


def _refusing_bypass(check: Callable[..., str]) -> Callable[..., str]:
    @wraps(check)
    def checked(model: Any, *args: Any, **kwargs: Any) -> str:
        implementation = check(model, *args, **kwargs)
        if implementation == NAME and bypasses_interface(model):
            raise ValueError(
                f"{bypass_message(type(model).__name__)}. Load it without attn_implementation "
                "and call headwise.accelerate, which has adapters for MPNet and DeBERTa, and "
                "converts the other parts of a larger model"
            )
        if implementation == NAME:
            vars(model).setdefault(_SELECTION, Selection(None))
        return implementation

    return checked
