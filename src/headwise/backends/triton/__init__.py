"""The GPU backend: FlashAttention-2-style kernels for NVIDIA GPUs, in Triton.

operands.py        a Problem as kernel arguments, and how kernels address them
scores.py          the one score tile: mask, softcap, bias, ALiBi, dropout
sums.py            products of tiles, and compensated running sums
runs.py            which tiles are empty, full or partial
forward_pass.py    the output, with split-K when queries are few
backward_pass.py   the gradients
summaries.py       weights and their statistics
tiles.py           tile sizes
device.py          what is refused, and how a kernel is launched
first_use.py       which variants have been checked
checks.py          a few rows of a result against the reference
"""

from headwise.core.errors import needs_extra

with needs_extra("gpu", "triton"):
    from .backward_pass import backward
    from .forward_pass import attention, forward
    from .summaries import summarize, weights

__all__ = ["attention", "backward", "forward", "summarize", "weights"]
