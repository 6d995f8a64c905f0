"""Modes that a model is in for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from headwise.takeover.acceleration import accelerated


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """On the fast path, with no dropout, no gradients and no update of running statistics."""
    with accelerated(model), torch.no_grad():
        modes = [(module, module.training) for module in model.modules()]
        try:
            model.eval()
            yield
        finally:
            for module, training in modes:
                module.training = training
