"""A transformed call as one node for Dynamo, whose own tracing of it would lose the refusals.

Marking it imports Dynamo, which is slow, so this is imported only while compiling.
"""

from typing import Any

import torch

from headwise.autograd import ops


@torch.compiler.allow_in_graph
def apply(*spread: Any) -> Any:
    return ops.Transformable.apply(*spread)
