"""Of flash-attn's layers, the one that its users import with its attention: `rotary`."""

__all__: list[str] = []
