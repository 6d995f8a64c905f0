"""Copies of what a pass reads, since its owner may change it afterwards."""

from collections import defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwise.core.arrays import extent, to_tensor
from headwise.core.expression.graph import Traced

_REMEMBERED = 4  # of one layout: a model's layers may take turns among a few masks


class Copies:
    """A mask or a bias may be n x n, so layers that are given the same values share one copy."""

    def __init__(self) -> None:
        self._made: dict[Any, deque[Tensor]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))

    def __call__(self, x: Any) -> Any:
        if isinstance(x, Traced):
            return x._replace(captured=tuple(map(self, x.captured)))
        if isinstance(x, np.ndarray):
            return self(to_tensor(x)).numpy()
        if not isinstance(x, Tensor):
            return x
        # An expanded tensor, or one whose rows overlap, is copied as it is stored.
        span = extent(x.shape, x.stride())
        is_compact = span < x.numel()
        stored = x.detach().as_strided((span,), (1,)) if is_compact else x.detach()
        made = self._made[stored.shape, x.dtype, x.device]
        copy = next((earlier for earlier in made if torch.equal(earlier, stored)), None)
        if copy is None:
            made.append(copy := stored.clone())
        return copy.as_strided(x.shape, x.stride()) if is_compact else copy
