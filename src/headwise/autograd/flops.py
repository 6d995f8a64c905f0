"""Tells a FlopCounterMode of attention's products, as torch counts those of its fused kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from headwise.core import sizes, torch_internals


def count(counter: Any, q: Tensor, k: Tensor, v: Tensor, backward: bool = False) -> None:
    """Forward has q @ k and weights @ v. Backward repeats the first, and has two for each."""
    size = sizes.measure(q.shape, k.shape, v.shape)
    d_k, d_v = q.shape[-1], v.shape[-1]
    depth = 3 * d_k + 2 * d_v if backward else d_k + d_v
    operator = torch.ops.headwise.attention_backward if backward else torch.ops.headwise.attention
    torch_internals.add_flops(counter, operator, 2 * math.prod(size.rows) * size.n_k * depth)
