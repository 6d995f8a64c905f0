"""The CPU backend: FlashAttention-style SIMD kernels, written in Python and compiled by Numba."""

from headwise.backends.cpu.backward_pass import backward
from headwise.backends.cpu.blocks.calls import multiplies_faster, project, run_block
from headwise.backends.cpu.blocks.weights import read_weights
from headwise.backends.cpu.forward_pass import attention, forward
from headwise.backends.cpu.jvp_pass import jvp
from headwise.backends.cpu.summaries import summarize, weights

__all__ = [
    "attention",
    "backward",
    "forward",
    "jvp",
    "multiplies_faster",
    "project",
    "read_weights",
    "run_block",
    "summarize",
    "weights",
]
