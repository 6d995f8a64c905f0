"""FlashAttention 2's functions, with its signatures and conventions, on any device headwise has.

The layout is (batch, tokens, heads, size), or (total tokens, heads, size) with cumulative lengths.
`causal` and `window_size` use bottom-right alignment in each sequence.
"""

from headwise.core.errors import needs_extra as _needs_extra

with _needs_extra("torch"):
    from headwise.compat.flash_attn import bert_padding
    from headwise.compat.flash_attn._unpadded import (
        flash_attn_unpadded_func,
        flash_attn_unpadded_kvpacked_func,
        flash_attn_unpadded_qkvpacked_func,
    )
    from headwise.compat.flash_attn.flash_attn_interface import (
        flash_attn_func,
        flash_attn_kvpacked_func,
        flash_attn_qkvpacked_func,
        flash_attn_varlen_func,
        flash_attn_varlen_kvpacked_func,
        flash_attn_varlen_qkvpacked_func,
        flash_attn_with_kvcache,
    )

__version__ = "2.8.3"  # the release of flash-attn whose signatures these are

__all__ = [
    "bert_padding",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_unpadded_func",
    "flash_attn_unpadded_kvpacked_func",
    "flash_attn_unpadded_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def __dir__() -> list[str]:
    return __all__
