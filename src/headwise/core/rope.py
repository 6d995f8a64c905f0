"""Rotary position embedding (RoPE), for NumPy arrays and torch tensors."""

from dataclasses import dataclass

from headwise.core.arrays import Array, is_tensor


@dataclass(frozen=True)
class Rope:
    """Rotates pairs among a head's first `rotary_dim` features. The others pass through."""

    cos: Array  # (..., rotary_dim / 2), broadcast against the input
    sin: Array
    interleaved: bool  # pairs are (2i, 2i + 1) as in GPT-J, or else (i, i + rotary_dim / 2)

    @property
    def pairs(self) -> tuple[slice, slice]:
        """The first feature of every pair, and the second."""
        half = self.cos.shape[-1]
        if self.interleaved:
            return slice(0, 2 * half, 2), slice(1, 2 * half, 2)
        return slice(0, half), slice(half, 2 * half)

    def __call__(self, x: Array) -> Array:
        """A rotated copy of x, (..., d), in x's dtype."""
        first, second = self.pairs
        out = x.clone() if is_tensor(x) else x.copy()
        out[..., first] = x[..., first] * self.cos - x[..., second] * self.sin
        out[..., second] = x[..., first] * self.sin + x[..., second] * self.cos
        return out
