"""Selects our backend in the configs of transformers models.

Nothing here imports transformers for a model without such a config: that is slow, and refuses an
old version.
"""

import inspect
from collections.abc import Iterator
from functools import cache, wraps
from types import ModuleType
from typing import Any

from torch import nn

from headwise.core.errors import needs_extra
from headwise.takeover import holds, subclasses
from headwise.takeover.converters.base import Converter
from headwise.takeover.transformers import configs


def calls_interface(module: nn.Module) -> bool:
    """Whether it looks its attention function up in transformers' registry."""
    return _names_registry(subclasses.original_class(module))


@cache
def _names_registry(kind: type) -> bool:
    if _inherits(kind, "PreTrainedModel"):  # it reads the registry only to validate a name
        return False
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return any(
        "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(member).__code__.co_names
        for member in members
        if inspect.isfunction(member) and inspect.isfunction(inspect.unwrap(member))
    )


def bypasses_interface(module: nn.Module) -> bool:
    """Whether this is a transformers model whose architecture computes attention by itself."""
    # transformers decides from a class's source file, which says nothing about a user's subclass.
    for base in subclasses.original_class(module).__mro__:
        if base.__module__.startswith("transformers.models."):
            return _inherits(base, "PreTrainedModel") and not base._can_set_attn_implementation()
    return False


def bypass_message(name: str) -> str:
    return f"{name} computes its attention itself, without transformers' attention interface"


def load() -> ModuleType:
    """Import the backend, which registers its name."""
    try:
        with needs_extra("models", "transformers"):
            from headwise.takeover.transformers import registration
    except ImportError as error:
        if type(error) is ImportError and error.name == "transformers":
            hint = "Or use headwise.install(), which works with this version too"
            raise ImportError(f"{error}. {hint}", name=error.name) from None
        raise
    return registration


class _Backend(Converter):
    """`set_attn_implementation` would skip users' subclasses, and reach parts that can't follow."""

    name = configs.CONVERTER

    def find(self, model: nn.Module) -> Iterator[Any]:
        for module, config in with_configs(model):
            load()
            if any(map(calls_interface, module.modules())):
                configs.check_replaceable(configs.own_backend(config))
                yield config

    def mixin(self, base: Any, *details: Any) -> type:
        load()
        return configs.mixin(base, "flash" in details)

    def restore(self, model: nn.Module) -> None:
        """A config that names our backend itself gets its model's default."""
        for module, config in with_configs(model):
            saved = vars(module).pop("_headwise_selection", None)  # in older pickles
            if configs.own_backend(config) == configs.NAME:
                name = saved and saved.previous
                if name is None and _inherits(type(module), "PreTrainedModel"):
                    name = module.get_correct_attn_implementation(None)
                configs.set_own_backend(config, name)
            holds.drop(self, config)


class _Falcon(Converter):
    """Its attention keeps `output_attentions` to itself, so repeat it under another name."""

    name = "falcon"

    def find(self, model: nn.Module) -> list[nn.Module]:
        return [x for x in model.modules() if _inherits(type(x), "FalconAttention")]

    def mixin(self, base: Any, *details: Any) -> dict[str, Any]:
        @wraps(base.forward)
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("output_attentions"):
                kwargs[configs.WANTS_WEIGHTS] = True
            return base.forward(module, *args, **kwargs)

        return {"forward": forward}


def defaults_where_named(model: nn.Module) -> list[tuple[Any, str]]:
    """Each config that was loaded with our backend's name, and its model's default backend."""
    return [
        (config, module.get_correct_attn_implementation(None))
        for module, config in with_configs(model)
        if _inherits(type(module), "PreTrainedModel")
        and configs.own_backend(config) == configs.NAME
    ]


def with_configs(model: nn.Module) -> list[tuple[Any, Any]]:
    pairs = [(module, vars(module).get("config")) for module in model.modules()]
    return [pair for pair in pairs if _inherits(type(pair[1]), "PreTrainedConfig")]


def _inherits(kind: type, name: str) -> bool:
    """From transformers' class of this name, whose capitals differ between its versions."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("transformers.")]
    return any(base.__name__.lower() == name.lower() for base in own)


CONVERTER, FALCON = _Backend(), _Falcon()
