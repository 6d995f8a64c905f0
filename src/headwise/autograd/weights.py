"""A call's output together with its n x n weights, for a model that returns them."""

from typing import Any

from torch import Tensor

from headwise import autograd, backends, dense
from headwise.autograd import blockwise
from headwise.core.options import Options


def with_weights(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> dense.Result:
    """It takes any options of `attention`, as `edit` may have changed a model's own."""
    q, k, v, given = autograd.prepare(q, k, v, Options(**options))
    _, problem = backends.prepare("auto", q, k, v, given)
    captured = () if given.score_mod is None else given.score_mod.captured
    return blockwise.written_out(problem, q, k, v, given.bias, given.sinks, *captured)
