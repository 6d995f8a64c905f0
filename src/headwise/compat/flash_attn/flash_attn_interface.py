"""flash-attn's entry points, in the module where it keeps them.

Every backward here is deterministic and no kernel needs the longest length, so `deterministic` and
`max_seqlen` change nothing.
"""

from typing import Any

from torch import Tensor

from headwise.compat.flash_attn._conventions import (
    BATCHED,
    PACKED,
    FlashArgs,
    attend,
    check_layout,
    unpack,
)
from headwise.compat.flash_attn._kvcache import flash_attn_with_kvcache
from headwise.compat.flash_attn._varlen import attend_packed, attend_table

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over (batch, tokens, heads, head size).

    `return_attn_probs` gives (out, lse, weights). The weights are negative where they were
    dropped, and an empty tensor without dropout.
    """
    check_layout(BATCHED, q=q, k=k, v=v)
    shared = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    args = FlashArgs(*shared, return_attn_probs)
    return attend(q, k, v, args, args.window()).returned()


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with kv of shape (batch, tokens, 2, heads, head size)."""
    k, v = unpack("kv", kv, BATCHED)
    shared = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *shared, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with qkv of shape (batch, tokens, 3, heads, head size)."""
    q, k, v = unpack("qkv", qkv, BATCHED)
    shared = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *shared, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention within packed sequences: (total tokens, heads, head size).

    With `block_table`, k and v are (pages, page size, heads, head size).
    """
    check_layout(PACKED, q=q)
    check_layout(PACKED if block_table is None else ("pages", "page size", *PACKED[1:]), k=k, v=v)
    shared = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    args = FlashArgs(*shared, return_attn_probs)
    if block_table is None:
        return attend_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, args).returned()
    return attend_table(q, k, v, cu_seqlens_q, cu_seqlens_k, args, block_table).returned()


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with kv of shape (total tokens, 2, heads, head size)."""
    k, v = unpack("kv", kv, PACKED)
    shared = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    leading = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *shared
    return flash_attn_varlen_func(*leading, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with qkv of shape (total tokens, 3, heads, head size)."""
    q, k, v = unpack("qkv", qkv, PACKED)
    shared = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    leading = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *shared
    return flash_attn_varlen_func(*leading, deterministic, return_attn_probs)


def __dir__() -> list[str]:
    return __all__
