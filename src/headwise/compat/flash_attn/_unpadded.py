"""FlashAttention 1's names for the varlen functions, which had no window, softcap or ALiBi."""

from typing import Any

from torch import Tensor

from headwise.compat.flash_attn._conventions import PACKED, unpack
from headwise.compat.flash_attn.flash_attn_interface import (
    flash_attn_varlen_func,
    flash_attn_varlen_qkvpacked_func,
)


def flash_attn_unpadded_func(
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
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    if causal and cu_seqlens_q is not cu_seqlens_k and not cu_seqlens_q.equal(cu_seqlens_k):
        raise NotImplementedError(
            "with causal=True, cu_seqlens_q and cu_seqlens_k must be equal: FlashAttention 1 "
            "aligned the mask top-left. flash_attn_varlen_func aligns it bottom-right"
        )
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash_attn_varlen_func(
        q, k, v, *lengths, dropout_p, softmax_scale, causal, return_attn_probs=return_attn_probs
    )


def flash_attn_unpadded_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    k, v = unpack("kv", kv, PACKED)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash_attn_unpadded_func(
        q, k, v, *lengths, dropout_p, softmax_scale, causal, return_attn_probs
    )


def flash_attn_unpadded_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    shared = dropout_p, softmax_scale, causal
    return flash_attn_varlen_qkvpacked_func(
        qkv, cu_seqlens, max_seqlen, *shared, return_attn_probs=return_attn_probs
    )
