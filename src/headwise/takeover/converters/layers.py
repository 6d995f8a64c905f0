"""The modules that attend for certain, whether or not they are converted now."""

from torch import nn

from headwise.nn import MultiHeadAttention
from headwise.takeover.converters import adapters, backend, multihead


def find(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, MultiHeadAttention)
        or multihead.attends(module)
        or adapters.attends(module)
        or backend.calls_interface(module)
    }
