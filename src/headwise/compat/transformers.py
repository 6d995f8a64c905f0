"""Importing this makes `attn_implementation="headwise"` available in transformers."""

from headwise.core.errors import needs_extra

with needs_extra("models", "transformers"):
    from headwise.takeover import named_backend

__all__: list[str] = []

named_backend.enable()


def __dir__() -> list[str]:
    return __all__
