"""Between a padded batch, (batch, tokens, ...), and its real tokens, packed."""

from typing import Any

import torch
from torch import Tensor

from headwise.core import tracing
from headwise.core.errors import ShapeError

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Those rows, and `input` itself for a residual connection."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """(tokens, indices, cu_seqlens, max_seqlen, each sequence's count in `attention_mask`).

    Tokens marked in `unused_mask` are kept as well.
    """
    real = _marked("attention_mask", attention_mask, hidden_states)
    kept = real
    if unused_mask is not None:
        kept = real | _marked("unused_mask", unused_mask, hidden_states)
    return *_unpad(hidden_states, kept, kept.sum(1)), real.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """(tokens, indices, cu_seqlens, max_seqlen) for rows that each hold several sequences.

    A row of `attention_mask_in_length` lists their lengths, then zeros: [2, 3, 0, 0, 0, 0].
    """
    lengths = attention_mask_in_length
    _check_shape("attention_mask_in_length", lengths, hidden_states)
    totals, n = lengths.sum(1, keepdim=True), lengths.shape[1]
    if (lengths < 0).any() or (totals > n).any():
        raise ValueError(f"attention_mask_in_length must be >= 0, with row sums of at most {n}")
    kept = torch.arange(n, device=lengths.device) < totals
    return _unpad(hidden_states, kept, lengths[lengths > 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`, with zeros for padding."""
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.unflatten(0, (batch, seqlen))


def _unpad(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    (indices,) = kept.flatten().nonzero(as_tuple=True)
    from_zero = torch.cat([lengths.new_zeros(1), lengths])
    tokens = index_first_axis(padded.flatten(0, 1), indices)
    longest: Any = from_zero.max()  # under torch.jit.trace it stays a tensor, as every size does
    longest = longest if tracing.is_jit_tracing() else int(longest)
    return tokens, indices, from_zero.cumsum(0, dtype=torch.int32), longest


def _marked(name: str, mask: Tensor, padded: Tensor) -> Tensor:
    _check_shape(name, mask, padded)
    marked = mask != 0
    if mask.dtype != torch.bool and (mask != marked).any():
        raise ValueError(f"{name} must contain only 1 for a token to keep and 0 for padding")
    return marked


def _check_shape(name: str, mask: Tensor, padded: Tensor) -> None:
    if mask.ndim != 2 or mask.shape != padded.shape[:2]:
        expected = f"(batch, tokens) = {tuple(padded.shape[:2])}"
        raise ShapeError(f"{name} must have shape {expected}, got {tuple(mask.shape)}")


def __dir__() -> list[str]:
    return __all__
