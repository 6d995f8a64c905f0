"""The CPU backend: SIMD kernels written in Python and compiled by Numba."""

from headwise.backends.cpu.backward_pass import backward, forward
from headwise.backends.cpu.summaries import summarize, weights

__all__ = ["backward", "forward", "summarize", "weights"]
