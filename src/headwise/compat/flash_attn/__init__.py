"""FlashAttention 2's functions, with its signatures and conventions, on any device headwise has.

The layout is (batch, tokens, heads, size), or (total tokens, heads, size) with cumulative lengths.
`causal` and `window_size` use bottom-right alignment in each sequence.
"""

from headwise.core.errors import needs_extra as _needs_extra

with _needs_extra("torch"):
    from headwise.compat.flash_attn import bert_padding
    from headwise.compat.flash_attn.flash_attn_interface import (
        flash_attn_func,
        flash_attn_kvpacked_func,
        flash_attn_qkvpacked_func,
        flash_attn_varlen_func,
        flash_attn_varlen_kvpacked_func,
        flash_attn_varlen_qkvpacked_func,
        flash_attn_with_kvcache,
    )

__all__ = [
    "bert_padding",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
