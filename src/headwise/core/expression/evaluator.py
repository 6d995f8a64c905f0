"""A graph in torch operations, for the reference and for derivatives beyond the fused ones."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headwise.core.arrays import Array, like, to_tensor, unexpanded
from headwise.core.expression.graph import INDICES, Traced
from headwise.core.torch_internals import outside_torch_func

# Every other primitive is torch's function of its name.
_RENAMED: dict[str, Callable[..., Tensor]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lshift": operator.lshift,
    "rshift": operator.rshift,
    "round_to_float16": lambda x: x.half().float(),
    "round_to_bfloat16": lambda x: x.bfloat16().float(),
    "result": lambda x: x,
}


def modified_scores(function: Traced, scores: Array, visible: Array) -> Array:
    """`score_mod` of dense scores. Pairs that are not visible raise nothing and add no gradient."""
    given = to_tensor(scores)
    result = _evaluate("score_mod", function, like(visible, given), given).to(given.dtype)
    return like(result.expand(torch.broadcast_shapes(given.shape, result.shape)), scores)


def shown(function: Traced, model: Array) -> Array:
    """A custom mask as a dense array, in the library of `model`."""
    with torch.no_grad(), outside_torch_func():  # whose tensors NumPy could not take
        return like(_evaluate("the custom mask", function, torch.tensor(True)), model)


def _evaluate(name: str, function: Traced, visible: Tensor, scores: Any = None) -> Tensor:
    inputs = dict(zip(INDICES, map(to_tensor, function.indices), strict=True))

    def only_where_visible(x: Tensor) -> Tensor:
        """At a hidden pair a derivative may be NaN, which a factor of 0 would not remove."""
        return torch.where(visible, x, x.detach()) if x.requires_grad else x

    def refuse(error: type[Exception], faults: Tensor, fault: str, value: Tensor) -> None:
        if faults.any() and (faults := faults & visible).any():
            faults, value, *indices = torch.broadcast_tensors(faults, value, *inputs.values())
            first = tuple(faults.nonzero()[0].tolist())
            pair = ", ".join(f"{n}={int(x[first])}" for n, x in zip(INDICES, indices, strict=True))
            raise error(f"{name} {fault.format(int(value[first]))}, at {pair}")

    def load(tensor: Tensor, indices: list[Tensor]) -> Tensor:
        flat = torch.zeros(1, dtype=torch.int64)
        stored = tensor if tensor.requires_grad else unexpanded(tensor)
        for axis, (index, size) in enumerate(zip(indices, tensor.shape, strict=True)):
            outside = (index < -size) | (index >= size)
            fault = f"reads index {{}} on axis {axis} of a tensor of shape {tuple(tensor.shape)}"
            refuse(IndexError, outside, f"{fault}, which is out of range", index)
            length = max(stored.shape[axis], 1)
            flat = flat * length + torch.where(outside, 0, index) % length
        if not tensor.numel():
            return tensor.new_zeros(flat.shape)
        # Unlike indexing, index_select sums its gradient in the same order at every run.
        return stored.reshape(-1).index_select(0, flat.reshape(-1)).view(flat.shape)

    values: list[Tensor] = []
    for node in function.graph:
        args, dtype = [values[i] for i in node.args], getattr(torch, node.dtype)
        if node.op == "score":
            value = only_where_visible(scores)
        elif node.op in inputs:
            value = inputs[node.op]
        elif node.op == "number":
            number = function.captured[int(node.detail)]
            wide = torch.float64 if dtype.is_floating_point else dtype
            value = torch.as_tensor(number, dtype=wide).to(dtype).reshape(1)
        elif node.op == "load":
            tensor = function.captured[int(node.detail)]
            if scores is not None and tensor.requires_grad and scores.dtype == torch.float64:
                tensor = tensor.double()  # so that its gradient is summed in float64
            value = only_where_visible(load(tensor, args)).to(dtype)
        elif node.op == "cast":
            value = args[0].to(dtype)
        elif node.op == "quotient":
            x, y = args
            refuse(ZeroDivisionError, y == 0, "divides the integer {} by 0", x)
            value = x.div(torch.where(y == 0, 1, y), rounding_mode="trunc")
        else:
            value = (_RENAMED.get(node.op) or getattr(torch, node.op))(*args)
        values.append(value)
    return values[-1]
