"""What every converter does: find, convert, revert."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from torch import nn

from headwise.takeover import holds, subclasses


class Converter(ABC):
    """A target is a module or a config. Only `holds` calls `convert` and `revert`."""

    name: str  # pickles hold it, so it never changes
    needed_by_hooks = True  # whether temporary holders, such as `survey` and `edit`, apply it
    unpad: tuple[bool | None, ...] = None, False, True  # with which of these `accelerate` does

    def __init__(self) -> None:
        subclasses.converters[self.name] = self

    @abstractmethod
    def find(self, model: nn.Module) -> Iterable[Any]:
        """The targets in `model`, converted or not."""

    @abstractmethod
    def mixin(self, base: Any, *details: Any) -> type | dict[str, Any]:
        """A class to put before `base`, or the members of a subclass of it."""

    def is_converted(self, target: Any) -> bool:
        return any(conversion[0] == self.name for conversion in subclasses.conversions(target))

    def convert(self, target: Any) -> None:
        subclasses.add(target, self.name)

    def revert(self, target: Any) -> None:
        """It works from what the target holds, and so in a copy too."""
        subclasses.remove(target, self.name)

    def restore(self, model: nn.Module) -> None:
        """Release what `accelerate` holds in `model`."""
        for module in model.modules():
            holds.drop(self, module)
