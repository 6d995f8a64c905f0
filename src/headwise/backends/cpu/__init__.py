"""The CPU backend: FlashAttention-style SIMD kernels, written in Python and compiled by Numba."""

from headwise.backends.cpu.backward_pass import backward
from headwise.backends.cpu.forward_pass import forward
from headwise.backends.cpu.jvp_pass import jvp
from headwise.backends.cpu.launch_cache import attention
from headwise.backends.cpu.summaries import summarize, weights

__all__ = ["attention", "backward", "forward", "jvp", "summarize", "weights"]
