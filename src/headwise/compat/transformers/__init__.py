"""Importing this makes `attn_implementation="headwise"` available in transformers."""

from headwise.core.errors import needs_extra

with needs_extra("models", "transformers"):
    from headwise.compat.transformers import generation, registration

__all__: list[str] = []

registration.register()
generation.append_in_place(registration.NAME)
