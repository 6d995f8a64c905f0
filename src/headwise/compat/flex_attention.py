"""torch.nn.attention.flex_attention on headwise's CPU kernels, with gradients and no compiler."""

from collections.abc import Callable
from typing import Any

from headwise import functional, masks
from headwise.core.errors import ShapeError, needs_extra

with needs_extra("torch"):
    import torch
    from torch import Tensor
    from torch.nn.attention import flex_attention as original
    from torch.nn.attention.flex_attention import BlockMask, and_masks, or_masks

__all__ = ["and_masks", "create_block_mask", "flex_attention", "or_masks"]

_UNLISTED, _PARTIAL, _FULL = range(3)
_WHOLE_SEQUENCE = 1 << 30  # the block size of torch's mask that hides nothing
_PAIRS_AT_ONCE = 2**20


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """torch's function of this name. Off the CPU it is torch's own that runs.

    As there, `q_idx` is the query's index, whatever the number of keys. On the CPU
    `kernel_options` have no effect.
    """
    for name, x in ("query", query), ("key", key), ("value", value):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is not a tensor; for NumPy arrays use headwise.attention")
        if x.ndim != 4:
            raise ShapeError(f"{name} must be (batch, heads, tokens, size), not {tuple(x.shape)}")
    if not query.is_cpu:
        shared = score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options
        aux = {} if return_aux is None else {"return_aux": return_aux}
        return original.flex_attention(query, key, value, *shared, **aux)
    mask, settings = _as_mask(block_mask, query, key), (scale, enable_gqa, return_lse)
    return _attend(query, key, value, score_mod, mask, *settings, return_aux=return_aux)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None,
    mask: masks.Mask | None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ShapeError(
            f"query has {query.shape[1]} heads and key has {key.shape[1]}; "
            "they must be equal, or pass enable_gqa=True"
        )
    if return_lse and return_aux is not None:
        raise ValueError("pass return_lse or return_aux, not both")
    options: dict[str, Any] = {"mask": mask, "offset": 0, "scale": scale, "score_mod": score_mod}
    if return_aux is None:
        return functional.attention(query, key, value, return_lse=return_lse, **options)
    out, lse = functional.attention(query, key, value, return_lse=True, **options)
    largest = None
    if return_aux.max_scores:
        top: Any = functional.summarize(query, key, top_k=1, **options).top_weights
        largest = lse.detach() + top[..., 0].log()
    return out, original.AuxOutput(lse if return_aux.lse else None, largest)


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """torch's function of this name, and its `BlockMask`, built a few rows of blocks at a time."""
    if compute_dq_write_order:
        raise NotImplementedError(
            "compute_dq_write_order serves only torch's CUDA kernels; use its create_block_mask"
        )
    if device is None:
        device = (
            torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
        )
    rows, columns = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    B, H = 1 if B is None else B, 1 if H is None else H
    step = rows * max(1, _PAIRS_AT_ONCE // max(B * H * rows * KV_LEN, 1))
    some, every = [], []
    for first in range(0, Q_LEN, step):
        band = _from_query(mask_mod, first)
        shown = original.create_mask(band, B, H, min(step, Q_LEN - first), KV_LEN, device)
        if shown.dtype != torch.bool:
            raise TypeError(f"mask_mod must return a boolean (True = visible), not {shown.dtype}")
        shown = torch.nn.functional.pad(shown, (0, -KV_LEN % columns, 0, -shown.shape[2] % rows))
        blocks = shown.unflatten(3, (-1, columns)).unflatten(2, (-1, rows))
        some.append(blocks.any(5).any(3))
        every.append(blocks.all(5).all(3))
    listed, full = torch.cat(some, 2), torch.cat(every, 2)
    lists = (*_listed(listed & ~full), *_listed(full)) if separate_full_blocks else _listed(listed)
    sizes: dict[str, Any] = {"BLOCK_SIZE": (rows, columns), "seq_lengths": (Q_LEN, KV_LEN)}
    return BlockMask.from_kv_blocks(*lists, mask_mod=mask_mod, **sizes)  # type: ignore[misc]


def _from_query(mask_mod: Callable[..., Any], first: int) -> Callable[..., Any]:
    return lambda b, h, q_idx, kv_idx: mask_mod(b, h, q_idx + first, kv_idx)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's number of blocks, and their columns, which come first."""
    order = blocks.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32), order.to(torch.int32)


def _as_mask(
    block_mask: Any, query: Tensor, key: Tensor, with_lists: bool = True
) -> masks.Mask | None:
    """A full block is visible, a partial one where `mask_mod` says, and any other is hidden.

    Without the lists, `mask_mod` alone decides.
    """
    if block_mask is None:
        return None
    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, not {type(block_mask).__name__}")
    (rows, columns), mask_mod = block_mask.BLOCK_SIZE, block_mask.mask_mod
    lengths = query.shape[2], key.shape[2]
    if rows != _WHOLE_SEQUENCE and tuple(block_mask.seq_lengths) != lengths:
        raise ShapeError(
            f"block_mask was made for {tuple(block_mask.seq_lengths)} queries and keys, but there "
            f"are {lengths}; make a new one"
        )
    if not with_lists:
        return masks.custom(mask_mod)
    n_columns = -(-lengths[1] // columns)
    kinds = _PARTIAL * _dense(block_mask.kv_num_blocks, block_mask.kv_indices, n_columns)
    if block_mask.full_kv_num_blocks is not None:
        full = _dense(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, n_columns)
        kinds = torch.maximum(kinds, _FULL * full)
    batch, heads = kinds.shape[:2]
    if batch not in (1, max(len(query), len(key))) or heads not in (1, query.shape[1]):
        raise ShapeError(
            f"block_mask was made for a batch of {batch} and {heads} heads, but query is "
            f"{tuple(query.shape)}; pass None for B or H if the mask does not depend on it"
        )

    def visible(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        kind = kinds[b if batch > 1 else 0, h if heads > 1 else 0, q_idx // rows, kv_idx // columns]
        return (kind == _FULL) | ((kind != _UNLISTED) & mask_mod(b, h, q_idx, kv_idx))

    return masks.custom(visible)


def _dense(counts: Tensor, columns: Any, n_columns: int) -> Tensor:
    """1 for each listed block: (batch, heads, rows of blocks, n_columns)."""
    listed = torch.arange(columns.shape[-1], device=columns.device) < counts[..., None]
    inside = listed & (columns >= 0) & (columns < n_columns)
    table = columns.new_zeros((*columns.shape[:-1], n_columns + 1), dtype=torch.int8)
    table = table.scatter(-1, torch.where(inside, columns, n_columns).long(), 1)[..., :-1]
    return table[(None,) * (4 - table.ndim)]


def __dir__() -> list[str]:
    return __all__
