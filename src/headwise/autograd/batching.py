"""vmap rules for the two ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from headwise.autograd.gradients import Inputs, Upstream, split_upstream
from headwise.autograd.schema import OpArgs, differentiated, n_captured
from headwise.core.options import SCORE_OPTIONS
from headwise.core.sizes import MAX_LEADING_AXES, Sizes, measure
from headwise.core.torch_internals import add_legacy_batch, is_legacy_batched, remove_legacy_batch

Results = tuple[tuple[Tensor, ...], tuple[int | None, ...]]


def forward_rule(op: Callable[..., Any], info: Any, axes: Any, *arguments: Any) -> Results:
    call, mapped = OpArgs(*arguments), OpArgs(*axes)
    if not _can_fold(call, mapped):
        return one_by_one(op, info.batch_size, axes, arguments)
    folded, padding = _fold(call, mapped, info.batch_size, with_bias=False)
    return tuple(x.flatten(0, padding) for x in op(*folded)), (0, 0, 0)


def backward_rule(op: Callable[..., Any], info: Any, axes: Any, *arguments: Any) -> Results:
    (upstream, rest), (upstream_axes, rest_axes) = split_upstream(arguments), split_upstream(axes)
    call, mapped, size = OpArgs(*rest), OpArgs(*rest_axes), info.batch_size
    summed = call.sinks is not None or differentiated(call)  # these take no further axis
    if summed or not _can_fold(call, mapped):
        return one_by_one(op, size, axes, arguments)
    folded, padding = _fold(call, mapped, size, upstream.with_bias)

    def fold(name: str) -> Any:
        x, axis = getattr(upstream, name), getattr(upstream_axes, name)
        return None if x is None else _in_front(x, axis, size, len(_own_shape(x, axis)) + padding)

    stats = fold("stats").contiguous()
    upstream = Upstream(fold("out"), stats, fold("d_out"), fold("d_lse"), upstream.with_bias)
    *of_inputs, joined = op(*upstream, *folded)
    names = ["q", "k", "v", "bias"] if upstream.with_bias else ["q", "k", "v"]
    grads, result_axes = Inputs(*of_inputs)._asdict(), dict.fromkeys(Inputs._fields)
    for name in names:
        shape = _own_shape(getattr(call, name), getattr(mapped, name))
        grads[name], result_axes[name] = grads[name].reshape(size, *shape), 0
    return (*grads.values(), joined), (*result_axes.values(), None)


def under_legacy_vmap(function: Callable[..., Any], *arguments: Any) -> Sequence[Tensor]:
    """Call it for each entry if `vectorize=True` has batched an argument, which no rule sees."""
    axes = [0 if is_legacy_batched(x) else None for x in arguments]
    if 0 not in axes:
        return function(*arguments)
    plain = [remove_legacy_batch(x) if is_legacy_batched(x) else x for x in arguments]
    results, _ = one_by_one(function, len(plain[axes.index(0)]), axes, plain)
    return [add_legacy_batch(x) for x in results]


def _can_fold(call: OpArgs, mapped: Any) -> bool:
    """Whether one call with one more leading axis gives the same as a call for each entry."""
    shared = [
        getattr(mapped, name) for name in (*SCORE_OPTIONS, "offset", "seed") if name != "bias"
    ]
    shared += mapped.tensors or ()
    if call.dropout or any(axis is not None for axis in shared):
        return False
    rank = len(_sizes(call, mapped).scores)
    ranks = [x.ndim for x in call.tensors[: len(call.tensors) - n_captured(call.score_mod)]]
    if call.bias is not None and len(_own_shape(call.bias, mapped.bias)) > rank:
        return False
    return rank < 3 + MAX_LEADING_AXES and all(n != 3 and n <= rank for n in ranks)


def _fold(call: OpArgs, mapped: Any, size: int, with_bias: bool) -> tuple[OpArgs, int]:
    """The call with the mapped axis first, and how many axes of size 1 it gained after that."""
    own_rank = len(_sizes(call, mapped).scores)
    rank = max(own_rank, 4)  # the axis before the heads must stay the batch
    q, k, v = (_in_front(x, axis, size, rank) for x, axis in _qkv(call, mapped))
    bias = call.bias
    if bias is not None and (with_bias or mapped.bias is not None):
        bias = _in_front(bias, mapped.bias, size, rank)
    return call._replace(q=q, k=k, v=v, bias=bias), rank - own_rank


def _sizes(call: OpArgs, mapped: Any) -> Sizes:
    return measure(*(_own_shape(x, axis) for x, axis in _qkv(call, mapped)))


def _qkv(call: OpArgs, mapped: Any) -> list[tuple[Tensor, int | None]]:
    return [(call.q, mapped.q), (call.k, mapped.k), (call.v, mapped.v)]


def _own_shape(x: Any, axis: int | None) -> tuple[int, ...]:
    return tuple(size for i, size in enumerate(x.shape) if i != axis)


def _in_front(x: Any, axis: int | None, size: int, rank: int) -> Tensor:
    """A view with the mapped axis, and then `rank` more."""
    x = x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
    return x[(slice(None), *[None] * (rank + 1 - x.ndim))]


def one_by_one(op: Callable[..., Any], size: int, axes: Any, arguments: Sequence[Any]) -> Results:
    """Right for any mapped argument: masks, offsets and seeds too."""

    def pick(argument: Any, axis: Any, index: int) -> Any:
        if isinstance(axis, list | tuple):
            return [pick(item, a, index) for item, a in zip(argument, axis, strict=True)]
        if axis is None:
            return argument
        return (
            argument.select(axis, index) if size else argument.new_zeros(_own_shape(argument, axis))
        )

    # With no entry, one of zeros is run for the shapes of its results.
    results = [op(*pick(arguments, axes, index)) for index in range(max(size, 1))]
    stacked = tuple(torch.stack(parts)[:size] for parts in zip(*results, strict=True))
    return stacked, (0,) * len(stacked)
