"""flash_attn.layers.rotary in torch operations, on any device.

`cos` and `sin` are (positions, rotary_dim / 2). `seqlen_offsets` is the first token's position: a
number, or one for each sequence.
"""

from typing import Any

import torch
from torch import Tensor, nn

from headwise.core import tracing
from headwise.core.errors import ShapeError
from headwise.core.rope import Rope

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair (a, b) becomes (-b, a)."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Rotate (batch, tokens, heads, size) by a row of `cos` and `sin` for each token."""
    if 2 * cos.shape[-1] > x.shape[-1]:
        raise ShapeError(f"cos rotates {2 * cos.shape[-1]} features, but a head has {x.shape[-1]}")
    wide = x.to(torch.promote_types(x.dtype, cos.dtype))
    return Rope(cos[..., None, :], sin[..., None, :], interleaved)(wide)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate (batch, tokens, heads, size), or (total tokens, heads, size) with `cu_seqlens`."""
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ShapeError(
            f"x has shape {tuple(x.shape)}; it must be (batch, tokens, heads, size), or (total "
            "tokens, heads, size) with cu_seqlens"
        )
    positions = torch.arange(x.shape[-3], device=x.device)
    offsets = torch.as_tensor(seqlen_offsets, device=x.device)
    if cu_seqlens is None:
        positions = positions + offsets[..., None]
    else:
        sequence = torch.searchsorted(cu_seqlens[1:-1].long(), positions, right=True)
        positions = positions + (offsets - cu_seqlens[:-1])[sequence]
    inside = (positions >= 0) & (positions < len(cos))
    tracing.require(inside, "a token's position lies outside the rows of cos and sin")
    wide = torch.promote_types(x.dtype, torch.float32)
    turned = apply_rotary_emb_torch(
        x, cos[positions].to(wide), sin[positions].to(wide), interleaved
    )
    return _overwritten(x, turned) if inplace else turned.to(x.dtype)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k in place, in (batch, tokens, 3, heads, size).

    With `num_heads_q`, `qkv` is (batch, tokens, the heads of q, k and v, size).
    """
    parts: list[Any] = [0, 1]
    if qkv.ndim == 4 and num_heads_q is not None and (qkv.shape[2] - num_heads_q) % 2 == 0:
        parts = [slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)]
    elif qkv.ndim != 5 or qkv.shape[2] != 3:
        raise ShapeError(
            f"qkv has shape {tuple(qkv.shape)}; it must be (batch, tokens, 3, heads, size), or "
            "(batch, tokens, num_heads_q + 2 * KV heads, size)"
        )
    for_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    out = qkv.clone()
    for part, tables in zip(parts, [(cos, sin), for_k], strict=True):
        out[:, :, part] = apply_rotary_emb(
            qkv[:, :, part], *tables, interleaved, False, seqlen_offsets
        )
    return _overwritten(qkv, out)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotate k in place, in (batch, tokens, 2, heads, size)."""
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ShapeError(f"kv has shape {tuple(kv.shape)}, not (batch, tokens, 2, heads, size)")
    k = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, False, seqlen_offsets)
    return _overwritten(kv, torch.stack([k, kv[:, :, 1]], 2))


def _overwritten(x: Tensor, values: Tensor) -> Tensor:
    """As in flash-attn, autograd does not see the write, so `x` may be a leaf or any view."""
    x.data.copy_(values.detach())
    return values.to(x.dtype) if values.requires_grad else x


class RotaryEmbedding(nn.Module):
    """RoPE with cached tables. With `scale_base` it is xPos."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        pos_idx_in_fp32: bool = True,
        device: Any = None,
    ) -> None:
        super().__init__()
        if not isinstance(pos_idx_in_fp32, bool):  # later releases have the device in its place
            pos_idx_in_fp32, device = True, pos_idx_in_fp32
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale_base, self.pos_idx_in_fp32 = scale_base, pos_idx_in_fp32
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        evens = torch.arange(0, dim, 2, device=device, dtype=torch.float32)
        scale = None if scale_base is None else (evens + 0.4 * dim) / (1.4 * dim)
        self.register_buffer("scale", scale, persistent=False)
        # Subclasses in model repositories read and fill these, so they have flash-attn's names.
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Rotate `qkv` in place. With `kv`, the first argument is q, and it returns both."""
        length = qkv.shape[1] + int(torch.as_tensor(seqlen_offset).max())
        self._update_cos_sin_cache(max_seqlen or length, device=qkv.device, dtype=qkv.dtype)
        for_q = for_k = self._cos_cached, self._sin_cached
        if self.scale is not None:
            for_k = self._cos_k_cached, self._sin_k_cached
        if kv is None:
            tables = *for_q, *for_k
            return apply_rotary_emb_qkv_(qkv, *tables, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        exponents = torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim
        return 1 / self.base**exponents

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        cached = self._cos_cached
        fits = seqlen <= self._seq_len_cached and cached is not None
        if fits and (cached.device, cached.dtype) == (device, dtype):
            return
        frequencies = self.inv_freq.to(device)
        if self.pos_idx_in_fp32 and frequencies.dtype != torch.float32:  # rounded by .half()
            frequencies = self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device, dtype=frequencies.dtype)[:, None]
        angles = positions * frequencies
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (
                (cos / decay).to(dtype),
                (sin / decay).to(dtype),
            )
            cos, sin = cos * decay, sin * decay
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)
        self._seq_len_cached = seqlen


def __dir__() -> list[str]:
    return __all__
