"""torch.ops.headwise.attention and attention_backward, for whatever traces or transforms a call."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from headwise.autograd import batching, flops, gradients, higher, onnx, schema, tangents
from headwise.autograd.higher import Derivative
from headwise.autograd.schema import SCHEMA, OpArgs, flatten, gather, spread, unflatten
from headwise.core import arrays, sizes, torch_internals
from headwise.core.errors import Unsupported

# `tensors` holds no None, but jacobian(vectorize=True) maps no op that declares a Tensor[].
_BACKWARD_SCHEMA = (
    "Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, bool with_bias, "
    + SCHEMA.replace("Tensor[]", "Tensor?[]")
)
# Told of each run of the op, and when it began. A compiled graph's calls are seen nowhere else.
observers: list[Callable[[float, OpArgs], None]] = []


def backward(*arguments: Any) -> Sequence[Tensor]:
    """`gradients.backward`, where torch can see it."""
    return _backward(arguments[:5], spread(flatten(*arguments[5:])))


def wanted(needs: Sequence[bool], grads: Sequence[Any], captured: range) -> tuple[Any, ...]:
    """The gradients that autograd asks for, and None for every other input.

    `captured` says which inputs are the score_mod's slots.
    """
    places = [*range(5), *[place for place in captured if needs[place]]]
    chosen: list[Any] = [None] * len(needs)
    # Not zip(strict=), which torch 2.9's compiled autograd cannot carry across a graph break.
    for index, place in enumerate(places):
        chosen[place] = grads[index] if needs[place] else None
    return tuple(chosen)


@torch.library.custom_op(
    "headwise::attention", mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor, Tensor)"
)
def forward_op(*call: Any) -> tuple[Tensor, Tensor, Tensor]:
    """(out, lse, stats)."""
    if torch_internals.is_in_forward_mode():
        raise Unsupported(  # it calls the bare op, which would drop the tangents
            "an exported or traced program has no forward mode; use the model that it came from"
        )
    start, args = perf_counter(), OpArgs(*call)
    results = gradients.forward(*unflatten(args))
    for observer in observers:
        observer(start, args)
    return results


@forward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = OpArgs(*arguments)
    q = call.q
    size, wide = sizes.measure(q.shape, call.k.shape, call.v.shape), arrays.accumulation_dtype(q)
    dtype = wide if gradients.keeps_wide_output(q, call.backend) else q.dtype
    out = arrays.empty_heads(q if q.ndim > 2 else q[None], size.out, dtype)
    return out, q.new_empty(size.rows, dtype=wide), q.new_empty((*size.rows, 2), dtype=wide)


@forward_op.register_torch_dispatch(torch_internals.functional_tensor_mode())
def _(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The ONNX exporter may be given a program that was exported earlier, with the op in it."""
    if not ("torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()):
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        out, lse = onnx.attention(*unflatten(OpArgs(*args))[:4])
        return out.to(lse.dtype if args[0].is_cpu else out.dtype), lse, torch.stack([lse] * 2, -1)


@torch.library.custom_op(
    "headwise::attention_backward",
    mutates_args=(),
    schema=f"({_BACKWARD_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _backward_op(*arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of q, k, v, bias and sinks, and those of captured tensors, end to end.

    An empty tensor stands for none.
    """
    call, with_bias = OpArgs(*arguments[5:]), arguments[4]
    out, stats, d_out, d_lse = arguments[:4]
    grads = gradients.backward(out, stats, d_out, d_lse, with_bias, *unflatten(call))
    joined = [x.reshape(-1).double() for x in grads[5:]]
    grads[5:] = [torch.cat(joined) if joined else None]
    for index, grad in enumerate(grads):
        promised = _empty_gradient(call, with_bias, index)
        if grad is None or grad.stride() != promised.stride():
            grads[index] = promised if grad is None else promised.copy_(grad)
    return tuple(grads)


@_backward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_empty_gradient(OpArgs(*arguments[5:]), arguments[4], i) for i in range(6))


def _empty_gradient(call: OpArgs, with_bias: bool, index: int) -> Tensor:
    """The shape, dtype and strides that the backward op promises."""
    if index == 5:
        return call.q.new_empty(
            sum([x.numel() for x in _differentiated(call)]), dtype=torch.float64
        )
    x = (call.q, call.k, call.v, call.bias if with_bias else None, call.sinks)[index]
    if x is None:
        return call.q.new_empty(0)
    heads = index < 3 and x.ndim > 2
    return arrays.empty_heads(x, x.shape, x.dtype) if heads else x.new_empty(x.shape)


def _differentiated(call: OpArgs) -> list[Tensor]:
    first = len(call.tensors) - schema.n_captured(call.score_mod)
    return [call.tensors[first + slot] for slot in schema.differentiated(call)]


def _run_backward(upstream: Sequence[Any], flat: Sequence[Any]) -> tuple[Tensor, ...]:
    """The op, with a gradient of its own for each captured tensor."""
    call = gather(flat)
    *grads, joined = _backward_op(*upstream, *call)
    for counter in torch_internals.flop_counters():
        flops.count(counter, call.q, call.k, call.v, backward=True)
    start = 0
    for x in _differentiated(call):
        grads.append(joined[start : start + x.numel()].reshape(x.shape).to(x.dtype, copy=True))
        start += x.numel()
    return tuple(grads)


def _backward(upstream: Sequence[Any], flat: Sequence[Any]) -> Sequence[Tensor]:
    if torch.compiler.is_dynamo_compiling():  # compiled autograd, which cannot trace _Gradients
        return _run_backward(upstream, flat)
    return _Gradients.apply(upstream[0].detach(), upstream[1].detach(), *upstream[2:], *flat)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    out, _lse, stats = output
    higher.save(ctx, [out, stats, *inputs])


def _differentiate(ctx: Any, needs: Sequence[bool], d_out: Any, d_lse: Any) -> tuple[Any, ...]:
    out, stats, *flat = higher.saved(ctx)
    upstream = out, stats, torch.zeros_like(out) if d_out is None else d_out, d_lse, needs[3]
    grads = _backward(upstream, schema.differentiating(flat, needs))
    return wanted(needs, grads, schema.captured_places(flat))


def _save_for_op(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(output[2])
    _save(ctx, spread(OpArgs(*inputs)), output)


def _differentiate_op(ctx: Any, d_out: Any, d_lse: Any, _d_stats: Any) -> tuple[Any, ...]:
    # torch wants a list for each argument that it took for a list of tensors.
    given = ctx.needs_input_grad
    of_tensors = list(OpArgs(*given).tensors)
    between = [False] * (len(ctx.constants) - 2 - 5 - len(of_tensors))
    grads = _differentiate(ctx, [*given[:5], *between, *of_tensors], d_out, d_lse)
    nothing = OpArgs(*grads[:5], *[[] if isinstance(x, list) else None for x in given[5:]])
    return tuple(nothing._replace(tensors=list(grads[5 + len(between) :])))[: len(given)]


class Transformable(torch.autograd.Function):
    """The op for torch.func. On the bare op, grad raises and jvp silently gives zeros."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)

    @staticmethod
    def forward(*flat: Any) -> tuple[Tensor, Tensor, Tensor]:
        return forward_op(*gather(flat))

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Any, _d_stats: Any) -> tuple[Any, ...]:
        return _differentiate(ctx, ctx.needs_input_grad, d_out, d_lse)

    @staticmethod
    def jvp(ctx: Any, *given: Any) -> tuple[Any, ...]:
        out, stats, *flat = higher.saved(ctx)
        # Under vmap an output cannot be marked as having no derivative, so stats get zeros.
        return *tangents.jvp(out, stats, flat, given), torch.zeros_like(stats)


class _Gradients(torch.autograd.Function):
    """Backward as a Function of its own, whose derivatives are computed in blocks."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return _run_backward(arguments[:5], arguments[5:])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
        higher.save(ctx, inputs)
        call = gather(inputs[5:])
        places = schema.captured_places(inputs[5:])
        by = [0, 1, 2, 3 if inputs[4] else None, None if call.sinks is None else 4]
        by += [places[slot] for slot in schema.differentiated(call)]
        ctx.present = [index for index, place in enumerate(by) if place is not None]
        given = [0] if inputs[3] is None else [0, 1]
        ctx.vjp_of_call = Derivative.attention(inputs[5:]).vjp(
            [i for i in by if i is not None], given
        )
        ctx.places = [*range(5, len(inputs)), *[2 + i for i in given]]  # of its operands

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        inputs, given = higher.saved(ctx), [upstream[i] for i in ctx.present]
        operands, needs = ([x[i] for i in ctx.places] for x in (inputs, ctx.needs_input_grad))
        grads = higher.pull_back(ctx.vjp_of_call, operands, needs, given)
        return tuple(map(dict(zip(ctx.places, grads, strict=True)).get, range(len(inputs))))

    @staticmethod
    def jvp(ctx: Any, *given: Any) -> tuple[Any, ...]:
        inputs = higher.saved(ctx)
        operands, own = ([x[i] for i in ctx.places] for x in (inputs, given))
        results = higher.push_forward(ctx.vjp_of_call, operands, own)
        found = dict(zip(ctx.present, results, strict=True))
        count = max(5, ctx.present[-1] + 1)
        return tuple(found[i] if i in found else operands[0].new_empty(0) for i in range(count))


forward_op.register_autograd(_differentiate_op, setup_context=_save_for_op)
forward_op.register_vmap(partial(batching.forward_rule, forward_op))
_backward_op.register_vmap(partial(batching.backward_rule, _backward_op))
