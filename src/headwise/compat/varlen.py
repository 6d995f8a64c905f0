"""torch.nn.attention.varlen's function, which has no CPU kernel there."""

from typing import Any

import numpy as np

from headwise.core.errors import ShapeError, needs_extra
from headwise.core.pages import ranges

with needs_extra("torch"):
    import torch
    from torch import Tensor

from headwise.compat.flash_attn import flash_attn_varlen_func
from headwise.compat.flash_attn._conventions import PACKED, check_layout, on_host

__all__ = ["varlen_attn"]


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """Attention within packed sequences, (total tokens, heads, head size).

    `window_size=(-1, 0)` is causal, aligned bottom-right. The lse is (heads, total queries), as
    torch's kernels give it. `num_splits` has no effect.
    """
    paged = block_table is not None
    check_layout(PACKED, query=query)
    check_layout(("pages", "page size", *PACKED[1:]) if paged else PACKED, key=key, value=value)
    if query.shape[1] != key.shape[-2] and not enable_gqa:
        raise ShapeError(
            f"query has {query.shape[1]} heads and key has {key.shape[-2]}; "
            "they must be equal, or pass enable_gqa=True"
        )
    if paged and seqused_k is None:
        raise ValueError("block_table needs seqused_k, the number of keys of each sequence")
    if cu_seq_k is None and not paged:
        raise ValueError("cu_seq_k may be None only with a block_table")
    if seqused_k is not None:
        if not paged:
            used = _used_keys(cu_seq_k, seqused_k).to(key.device)
            key, value = key.index_select(0, used), value.index_select(0, used)
        cu_seq_k = torch.nn.functional.pad(seqused_k.cumsum(0), (1, 0))
    assert cu_seq_k is not None
    with_lse = return_aux is not None and return_aux.lse
    result = flash_attn_varlen_func(
        *(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k),
        softmax_scale=scale,
        window_size=window_size,
        return_attn_probs=with_lse,
        block_table=block_table,
    )
    return result[:2] if with_lse else result


@torch.compiler.disable
def _used_keys(cu_seq_k: Any, seqused_k: Tensor) -> Tensor:
    """The index of the first seqused_k[i] keys of each sequence."""
    bounds, used = on_host("cu_seq_k", cu_seq_k), on_host("seqused_k", seqused_k)
    room = np.diff(bounds)
    if used.shape != room.shape or (used < 0).any() or (used > room).any():
        raise ShapeError(
            f"seqused_k is {used.tolist()}, but cu_seq_k gives sequences of {room.tolist()} keys"
        )
    return torch.from_numpy(ranges(bounds[:-1], bounds[:-1] + used)[1])
