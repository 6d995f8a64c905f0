"""Drop-ins that keep other libraries' signatures and conventions."""

import typing as _typing
from importlib import import_module as _import_module

if _typing.TYPE_CHECKING:
    from headwise.compat import flash_attn, flex_attention
    from headwise.compat.multihead import MultiheadAttention
    from headwise.compat.sdpa import scaled_dot_product_attention
    from headwise.compat.varlen import varlen_attn

__all__ = [
    "MultiheadAttention",
    "flash_attn",
    "flex_attention",
    "scaled_dot_product_attention",
    "varlen_attn",
]

# Loaded on first use, so that each drop-in needs only what it uses.
_LAZY_NAMES = {
    "MultiheadAttention": "multihead",
    "scaled_dot_product_attention": "sdpa",
    "varlen_attn": "varlen",
}


def _load(name: str) -> _typing.Any:
    if name in ("flash_attn", "flex_attention"):
        return _import_module(f"{__name__}.{name}")
    if name in _LAZY_NAMES:
        return getattr(_import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not _typing.TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
