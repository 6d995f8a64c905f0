"""Modes that a model is in for the length of a block. Blocks may overlap, on any threads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from headwise.takeover import holds
from headwise.takeover.acceleration import accelerated


class Setting:
    """A value that objects have until their last holder leaves, and then their own again."""

    def __init__(
        self, value: Any, get: Callable[[Any], Any], put: Callable[[Any, Any], Any]
    ) -> None:
        self._value, self._get, self._put = value, get, put
        self._originals: dict[int, Any] = {}

    @contextmanager
    def held(self, targets: Iterable[Any]) -> Iterator[None]:
        with ExitStack() as undo:
            for target in targets:
                holds.hold(undo, self, target)
            yield

    def is_converted(self, target: Any) -> bool:
        return id(target) in self._originals

    def convert(self, target: Any) -> None:
        original = self._get(target)
        self._put(target, self._value)
        self._originals[id(target)] = original

    def revert(self, target: Any) -> None:
        self._put(target, self._originals.pop(id(target)))


# Not through `eval()`, which a module may override to do more, such as merging an adapter.
_EVAL = Setting(False, lambda x: x.training, lambda x, value: setattr(x, "training", value))
_FROZEN = Setting(False, lambda x: x.requires_grad, torch.Tensor.requires_grad_)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """On the fast path, with no dropout, no gradients and no update of running statistics."""
    with accelerated(model), torch.no_grad(), _EVAL.held(model.modules()):
        yield


def frozen(model: torch.nn.Module) -> AbstractContextManager[None]:
    """Autograd then saves and computes nothing for the weights, nor for an n x n position bias."""
    return _FROZEN.held(x for x in model.parameters() if not x.is_inference())
