"""flash_attn_with_kvcache: apply RoPE, append in place, attend."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwise import masks
from headwise.compat.flash_attn._conventions import (
    BATCHED,
    FlashArgs,
    Result,
    attend,
    check_layout,
    on_host,
)
from headwise.compat.flash_attn._varlen import attend_pages
from headwise.core import arrays, problem, tracing
from headwise.core.errors import ShapeError
from headwise.core.pages import Pages
from headwise.core.rope import Rope
from headwise.core.sizes import MAX_TOKENS


@torch.compiler.disable  # it reads lengths and page tables, to refuse bad ones
@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches from `cache_seqlens` on, then attend to all they hold.

    It has no gradient. A call that raises leaves the caches as they were. `num_splits` is a hint
    that changes no result, and the kernel chooses its own.
    """
    tracing.refuse_example_tracing("flash_attn_with_kvcache")
    args = FlashArgs(
        0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse
    )
    _check_tensors(q, k_cache, v_cache, k, v)
    if k is not None and cache_seqlens is None:
        raise ValueError("cache_seqlens is required with k and v, to say where to write them")
    batch, n_new = len(q), 0 if k is None else k.shape[1]
    pages = _locate(batch, k_cache, cache_seqlens, n_new, cache_batch_idx, block_table)
    if cache_leftpad is not None:
        pages = pages._replace(starts=_per_sequence("cache_leftpad", cache_leftpad, batch))
    starts = pages.stops - n_new
    if k is not None and (pages.starts > starts).any():
        raise ValueError("cache_leftpad must not exceed cache_seqlens, which includes the padding")

    if rotary_cos is not None or rotary_sin is not None:
        if k is None or rotary_cos is None or rotary_sin is None:
            raise ValueError("rotary_cos and rotary_sin must be passed together, with k and v")
        # Unless a mask tells the queries apart, flash-attn puts them all at the first new position.
        steps = np.arange(q.shape[1]) * (args.window() is not None)
        rotary = rotary_cos, rotary_sin, rotary_interleaved
        q = _rotate(q, starts[:, None] + steps, *rotary)
        k = _rotate(k, starts[:, None] + np.arange(n_new), *rotary)

    overwritten = []
    try:
        if k is not None and v is not None:
            slots = tuple(map(torch.from_numpy, pages.last_slots(n_new)))
            overwritten = [(cache, cache[slots]) for cache in (k_cache, v_cache)]
            k_cache[slots], v_cache[slots] = k, v
        if batch and (pages.name != "k_cache" or (q.is_cpu and np.ptp(pages.stops))):
            result = _attend_paged(q, k_cache, v_cache, pages, args)
        else:
            result = _attend_batched(q, k_cache, v_cache, pages.stops, pages.starts, args)
    except BaseException:
        for cache, old in overwritten:
            cache[slots] = old
        raise
    return (result.out, result.lse) if return_softmax_lse else result.out


def _check_tensors(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any) -> None:
    if (k is None) != (v is None):
        raise ValueError("pass both k and v, or neither")
    new = {} if k is None else {"k": k, "v": v}
    check_layout(BATCHED, q=q, k_cache=k_cache, v_cache=v_cache, **new)
    problem.check_inputs(q=q, k_cache=k_cache, v_cache=v_cache, **new)
    if k_cache.shape[:3] != v_cache.shape[:3]:
        shapes = f"{tuple(k_cache.shape)} and {tuple(v_cache.shape)}"
        raise ShapeError(f"k_cache and v_cache may differ only in the last axis, got {shapes}")
    for (name, x), cache in zip(new.items(), (k_cache, v_cache), strict=False):
        if x.shape != (wanted := (len(q), k.shape[1], *cache.shape[2:])):
            raise ShapeError(f"{name} must have shape {wanted}, got {tuple(x.shape)}")


def _locate(
    batch: int, cache: Tensor, seqlens: Any, n_new: int, batch_idx: Any, block_table: Any
) -> Pages:
    if block_table is not None:
        if batch_idx is not None:
            raise ValueError("pass block_table or cache_batch_idx, not both")
        name, table = "block_table", on_host("block_table", block_table)
    elif batch_idx is not None:
        name, table = "cache_batch_idx", _per_sequence("cache_batch_idx", batch_idx, batch)[:, None]
    elif len(cache) < batch:
        raise ShapeError(f"k_cache's batch size must be at least q's, {batch}, got {len(cache)}")
    else:
        name, table = "k_cache", np.arange(batch)[:, None]
    size = cache.shape[1]
    seqlens = size * table[:1].size if seqlens is None else seqlens
    stops = _per_sequence("cache_seqlens", seqlens, batch) + n_new
    return Pages(name, table, size, 0 * stops, stops).checked(len(cache))


def _per_sequence(name: str, values: Any, batch: int) -> np.ndarray:
    numbers = on_host(name, values)
    if numbers.shape not in ((), (batch,)):
        raise ShapeError(f"{name} must be an int or have shape ({batch},), got {numbers.shape}")
    if len(outside := numbers[(numbers < 0) | (numbers > MAX_TOKENS)]):
        raise ShapeError(f"{name} must be in 0 to {MAX_TOKENS}, got {outside[0]}")
    return np.full(batch, numbers)


def _rotate(
    x: Tensor, positions: np.ndarray, cos: Tensor, sin: Tensor, interleaved: bool
) -> Tensor:
    """RoPE at `positions`, (batch, tokens), from flash-attn's tables."""
    check_layout(("positions", "rotary_dim / 2"), rotary_cos=cos, rotary_sin=sin)
    half, n_positions = cos.shape[1], positions.max(initial=-1) + 1
    if cos.shape != sin.shape or 2 * half > x.shape[-1] or len(cos) < n_positions:
        raise ShapeError(
            f"rotary_cos and rotary_sin must have the same shape, with at least {n_positions} rows "
            f"and at most {x.shape[-1] // 2} columns, got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    index, wide = arrays.like(positions, cos), arrays.accumulation_dtype(x)
    cos, sin = (table[index][:, :, None].to(wide) for table in (cos, sin))  # (b, n, 1, half)
    return Rope(cos, sin, interleaved)(x)


def _attend_batched(
    q: Tensor, k: Tensor, v: Tensor, lengths: np.ndarray, leftpad: np.ndarray, args: FlashArgs
) -> Result:
    n_k = int(lengths.max(initial=0))
    k, v = k[: len(q), :n_k], v[: len(q), :n_k]
    if leftpad.any():
        keys = np.arange(n_k)
        filled = masks.padding((leftpad[:, None] <= keys) & (keys < lengths[:, None]))
    elif (lengths < n_k).any():
        filled = masks.lengths(lengths)
    else:
        return attend(q, k, v, args, args.window())
    return attend(q, k, v, args, args.window(filled), lengths - q.shape[1])


def _attend_paged(q: Tensor, k: Tensor, v: Tensor, pages: Pages, args: FlashArgs) -> Result:
    batch, n_q = q.shape[:2]
    out, lse, _ = attend_pages(q.flatten(0, 1), k, v, np.arange(batch + 1) * n_q, pages, args)
    if lse is not None:
        lse = lse.unflatten(1, (batch, n_q)).transpose(0, 1).contiguous()
    return Result(out.unflatten(0, (batch, n_q)), lse)
