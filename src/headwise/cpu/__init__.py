"""The CPU backend: SIMD kernels written in Python and compiled by Numba."""

from headwise.cpu.attending import backward, forward
from headwise.cpu.summarizing import summarize, weights

__all__ = ["backward", "forward", "summarize", "weights"]
