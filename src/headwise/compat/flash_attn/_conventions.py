"""flash-attn's layout, options and results, translated to and from headwise's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headwise import autograd, functional, masks
from headwise.core import arrays, dropout, tracing
from headwise.core.errors import ShapeError

BATCHED = "batch", "tokens", "heads", "head size"
PACKED = "total tokens", "heads", "head size"


class Result(NamedTuple):
    out: Tensor  # ([batch,] n_q, heads, d_v)
    lse: Any = None  # ([batch,] heads, n_q)
    weights: Any = None  # ([batch,] heads, n_q, n_k), negative where dropped

    @classmethod
    def of(cls, out: Tensor, lse: Tensor | None = None, weights: Any = None) -> "Result":
        """From the results of `attention`."""
        if lse is not None:  # inf is flash-attn's mark of a row with no key
            lse = lse.masked_fill(lse.isneginf(), torch.inf)
        return cls(out.transpose(-3, -2).contiguous(), lse, weights)

    def returned(self) -> Any:
        """What flash-attn returns: out, or (out, lse, weights) with `return_attn_probs`."""
        if self.lse is None:
            return self.out
        return self.out, self.lse, self.out.new_empty(0) if self.weights is None else self.weights


class FlashArgs(NamedTuple):
    """The arguments that all of flash-attn's functions share, as it takes them."""

    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: Any  # a pair: a tuple, a list, an array or a tensor
    softcap: float
    alibi_slopes: Any
    with_lse: bool

    @property
    def with_weights(self) -> bool:
        return bool(self.with_lse and self.dropout_p)

    def scoring(self) -> dict[str, Any]:
        """As options of `attention`."""
        slopes = self.slopes()
        return {
            "scale": self.softmax_scale,
            "softcap": None if self.softcap is None or self.softcap <= 0 else self.softcap,
            "alibi": None if slopes is None else slopes.detach(),
        }

    def slopes(self) -> Tensor | None:
        given = tracing.as_tensor(self.alibi_slopes)
        if given is None or isinstance(given, Tensor):
            return given
        return arrays.to_tensor(arrays.as_floats("alibi_slopes", given))

    def window_bounds(self) -> tuple[int | None, int | None]:
        """How far a query sees to the left and right, with None for flash-attn's -1."""
        pair = self.window_size
        if not (isinstance(pair, (tuple, list)) or getattr(pair, "ndim", 0) == 1) or len(pair) != 2:
            raise TypeError(f"window_size must be (left, right), got {pair!r}")
        left, right = (
            arrays.as_int("window_size", tracing.constant("window_size", bound)) for bound in pair
        )
        return None if left < 0 else left, 0 if self.causal else None if right < 0 else right

    def reach(self) -> tuple[int, int]:
        """The same, as a mask's rule holds it."""
        left, right = self.window_bounds()
        return masks._reach("left", left), masks._reach("right", right)

    def window(self, within: masks.Mask | None = None) -> masks.Mask | None:
        left, right = self.window_bounds()
        if left is None and right is None:
            return within
        return masks.window(left, right) if within is None else masks.window(left, right) & within

    def check_batch(self, batch: int) -> None:
        slopes = self.slopes()
        if slopes is not None and slopes.ndim == 2 and len(slopes) != batch:
            expected = f"(heads,) or ({batch}, heads)"
            raise ShapeError(f"alibi_slopes must have shape {expected}, got {tuple(slopes.shape)}")

    def for_each(self, batch: int) -> list["FlashArgs"]:
        """Each sequence's own args: ALiBi's slopes may be (batch, heads)."""
        slopes = self.slopes()
        if slopes is None or slopes.ndim != 2:
            return [self] * batch
        return [self._replace(alibi_slopes=row) for row in slopes]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    args: FlashArgs,
    mask: Any,
    offset: Any = None,
    score_mod: Any = None,
) -> Result:
    """Attention over ([batch,] tokens, heads, size)."""
    check_heads(q, k)
    q, k, v = q.transpose(-3, -2), k.transpose(-3, -2), v.transpose(-3, -2)
    rate = args.dropout_p
    scoring = {"mask": mask, "offset": offset, "score_mod": score_mod, **args.scoring()}
    if not args.with_lse:
        return Result.of(functional.attention(q, k, v, dropout=rate, **scoring))
    if rate:
        tracing.refuse_example_tracing(
            "return_attn_probs with dropout", "set return_attn_probs=False"
        )
    seed = int(autograd.draw_seed()) if rate else 0
    out, lse = functional.attention(q, k, v, dropout=rate, seed=seed, return_lse=True, **scoring)
    weights = None
    if rate:
        weights = functional.weights(q, k, **scoring).to(out.dtype)
        kept = arrays.like(dropout.kept(seed, rate, tuple(weights.shape)), weights)
        weights = torch.where(kept, weights, -weights)
    return Result.of(out, lse, weights)


def on_host(name: str, values: Any) -> np.ndarray:
    return arrays.HOST.integers(name, values.cpu() if isinstance(values, Tensor) else values)


def check_heads(q: Tensor, k: Tensor) -> None:
    """The message of `attention` would name its own layout."""
    if k.shape[-2] and q.shape[-2] % k.shape[-2]:
        raise ShapeError(
            f"q has {q.shape[-2]} heads, which is not a multiple of k's {k.shape[-2]}; "
            "flash-attn's layout is (batch, tokens, heads, head size), with the tokens first"
        )


def check_layout(axes: Sequence[str], **tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.ndim != len(axes):
            raise ShapeError(f"{name} must have shape ({', '.join(axes)}), got {tuple(x.shape)}")


def unpack(name: str, x: Tensor, axes: Sequence[str]) -> tuple[Tensor, ...]:
    """The parts of "qkv" or "kv", which lie on the axis before the heads."""
    stacked = *axes[:-2], str(len(name)), *axes[-2:]
    check_layout(stacked, **{name: x})
    if x.shape[-3] != len(name):
        raise ShapeError(f"{name} must have shape ({', '.join(stacked)}), got {tuple(x.shape)}")
    return x.unbind(-3)
