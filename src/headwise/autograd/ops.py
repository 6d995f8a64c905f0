"""torch.ops.headwise.attention and attention_backward, for whatever traces or transforms a call."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from headwise.autograd import batching, gradients
from headwise.autograd.schema import SCHEMA, OpArgs, flatten, gather, spread, unflatten
from headwise.core import arrays, sizes, tracing

_PLAIN = (Tensor, torch.nn.Parameter)
# `tensors` holds no None, but jacobian(vectorize=True) maps no op that declares a Tensor[].
_BACKWARD_SCHEMA = (
    "Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, bool with_bias, "
    + SCHEMA.replace("Tensor[]", "Tensor?[]")
)


def are_needed(*inputs: Any) -> bool:
    """Whether torch is tracing or transforming, or one of these is more than its memory."""
    tensors = (x for x in inputs if isinstance(x, Tensor))
    return tracing.is_tracing() or any(type(x) not in _PLAIN or x.is_meta for x in tensors)


def backward(*arguments: Any) -> Sequence[Tensor]:
    """`gradients.backward`, where torch can see it."""
    return _backward(arguments[:5], spread(flatten(*arguments[5:])))


def wanted(ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    """The gradients that autograd asks for, and None for every other input."""
    needs = ctx.needs_input_grad
    # Not zip(strict=), which torch 2.9's compiled autograd cannot carry across a graph break.
    return tuple([grads[i] if need and i < len(grads) else None for i, need in enumerate(needs)])


@torch.library.custom_op(
    "headwise::attention", mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor, Tensor)"
)
def forward_op(*call: Any) -> tuple[Tensor, Tensor, Tensor]:
    """(out, lse, stats)."""
    if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        _refuse(None)  # an exported program calls the bare op, which would drop its tangents
    return gradients.forward(*unflatten(OpArgs(*call)))


@forward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = OpArgs(*arguments)
    q = call.q
    size, wide = sizes.measure(q.shape, call.k.shape, call.v.shape), arrays.accumulation_dtype(q)
    dtype = wide if gradients.keeps_wide_output(q, call.backend) else q.dtype
    out = arrays.empty_heads(q if q.ndim > 2 else q[None], size.out, dtype)
    return out, q.new_empty(size.rows, dtype=wide), q.new_empty((*size.rows, 2), dtype=wide)


@torch.library.custom_op(
    "headwise::attention_backward",
    mutates_args=(),
    schema=f"({_BACKWARD_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _backward_op(*arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of q, k, v, bias and sinks. An empty tensor stands for none."""
    call, with_bias = OpArgs(*arguments[5:]), arguments[4]
    out, stats, d_out, d_lse = arguments[:4]
    grads = gradients.backward(out, stats, d_out, d_lse, with_bias, *unflatten(call))
    for index, grad in enumerate(grads):
        promised = _empty_gradient(call, with_bias, index)
        if grad is None or grad.stride() != promised.stride():
            grads[index] = promised if grad is None else promised.copy_(grad)
    return tuple(grads)


@_backward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_empty_gradient(OpArgs(*arguments[5:]), arguments[4], i) for i in range(5))


def _empty_gradient(call: OpArgs, with_bias: bool, index: int) -> Tensor:
    """The shape, dtype and strides that the backward op promises."""
    x = (call.q, call.k, call.v, call.bias if with_bias else None, call.sinks)[index]
    if x is None:
        return call.q.new_empty(0)
    heads = index < 3 and x.ndim > 2
    return arrays.empty_heads(x, x.shape, x.dtype) if heads else x.new_empty(x.shape)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    out, _lse, stats = output
    ctx.mark_non_differentiable(stats)
    ctx.constants = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.save_for_backward(out, stats, *[x if isinstance(x, Tensor) else None for x in inputs])


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor, _d_stats: Any) -> tuple[Any, ...]:
    out, stats, *tensors = ctx.saved_tensors
    flat = [ctx.constants[i] if x is None else x for i, x in enumerate(tensors)]
    return wanted(ctx, _backward((out, stats, d_out, d_lse, ctx.needs_input_grad[3]), flat))


def _backward(upstream: Sequence[Any], flat: Sequence[Any]) -> Sequence[Tensor]:
    if torch.compiler.is_dynamo_compiling():  # compiled autograd, which cannot trace _Gradients
        return _backward_op(*upstream, *gather(flat))
    return _Gradients.apply(*upstream, *flat)


def _save_for_op(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _save(ctx, spread(OpArgs(*inputs)), output)


def _differentiate_op(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
    # torch wants a list of Nones for each argument that it took for a list of tensors.
    pairs = zip(_differentiate(ctx, *upstream), ctx.needs_input_grad, strict=True)
    return tuple([None] * len(need) if isinstance(need, list) else grad for grad, need in pairs)


def _refuse(ctx: Any, *derivatives: Any) -> NoReturn:
    raise NotImplementedError(
        "headwise's fused kernels have no second derivative and no forward mode; "
        "backend='reference' has both"
    )


class Transformable(torch.autograd.Function):
    """The op for torch.func. On the bare op, grad raises and jvp silently gives zeros."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)
    backward = staticmethod(_differentiate)
    jvp = staticmethod(_refuse)

    @staticmethod
    def forward(*flat: Any) -> tuple[Tensor, Tensor, Tensor]:
        return forward_op(*gather(flat))


class _Gradients(torch.autograd.Function):
    """Backward as a Function of its own, so that differentiating it raises."""

    generate_vmap_rule = True
    backward = jvp = staticmethod(_refuse)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return _backward_op(*arguments[:5], *gather(arguments[5:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass


forward_op.register_autograd(_differentiate_op, setup_context=_save_for_op)
forward_op.register_vmap(partial(batching.forward_rule, forward_op))
_backward_op.register_vmap(partial(batching.backward_rule, _backward_op))
