"""Importing this makes `attn_implementation="headwise"` available in transformers."""

from headwise.core.errors import needs_extra

with needs_extra("models", "transformers"):
    from headwise.compat.transformers import registration

__all__: list[str] = []

registration.register()
