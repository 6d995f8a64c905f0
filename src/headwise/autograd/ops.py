"""torch.ops.headwise.attention and attention_backward, for whatever traces or transforms a call."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from headwise.autograd import batching, flops, gradients, higher, onnx, schema, tangents
from headwise.autograd.gradients import N_INPUTS, Inputs, Upstream, inputs_of, split_upstream
from headwise.autograd.higher import Derivative
from headwise.autograd.schema import SCHEMA, OpArgs, gather, spread, unflatten
from headwise.core import arrays, sizes, torch_internals
from headwise.core.errors import Unsupported

# `tensors` holds no None, but jacobian(vectorize=True) maps no op that declares a Tensor[].
_BACKWARD_SCHEMA = (
    "Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, bool with_bias, "
    + SCHEMA.replace("Tensor[]", "Tensor?[]")
)
# Told of each run of the op, and when it began. A compiled graph's calls are seen nowhere else.
observers: list[Callable[[float, OpArgs], None]] = []


def wanted(needs: Sequence[bool], grads: Sequence[Any], captured: range) -> tuple[Any, ...]:
    """The gradients that autograd asks for, and None for every other input.

    `captured` says which inputs are the score_mod's slots.
    """
    places = [*range(N_INPUTS), *[place for place in captured if needs[place]]]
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
        q, k, v, options, _backend = unflatten(OpArgs(*args))
        out, lse = onnx.attention(q, k, v, options)
        return out.to(lse.dtype if q.is_cpu else out.dtype), lse, torch.stack([lse] * 2, -1)


@torch.library.custom_op(
    "headwise::attention_backward",
    mutates_args=(),
    schema=f"({_BACKWARD_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _backward_op(*arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of q, k, v, bias and sinks, and those of captured tensors, end to end.

    An empty tensor stands for none.
    """
    upstream, rest = split_upstream(arguments)
    call = OpArgs(*rest)
    of_inputs, of_slots = gradients.backward(upstream, *unflatten(call))
    joined = torch.cat([x.reshape(-1).double() for x in of_slots]) if of_slots else None
    promised = _empty_gradients(*arguments)
    return tuple(map(_laid_out_as, promised, [*of_inputs, joined]))


@_backward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return _empty_gradients(*arguments)


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    """The shapes, dtypes and strides that the backward op promises."""
    upstream, rest = split_upstream(arguments)
    call = OpArgs(*rest)

    def like(x: Tensor | None, has_heads: bool = False) -> Tensor:
        if x is None:
            return call.q.new_empty(0)
        heads = has_heads and x.ndim > 2
        return arrays.empty_heads(x, x.shape, x.dtype) if heads else x.new_empty(x.shape)

    qkv = [like(x, has_heads=True) for x in (call.q, call.k, call.v)]
    n_joined = sum([x.numel() for x in _differentiated(call)])
    joined = call.q.new_empty(n_joined, dtype=torch.float64)
    return *qkv, like(call.bias if upstream.with_bias else None), like(call.sinks), joined


def _laid_out_as(promised: Tensor, grad: Tensor | None) -> Tensor:
    if grad is None:
        return promised
    return grad if grad.stride() == promised.stride() else promised.copy_(grad)


def _differentiated(call: OpArgs) -> list[Tensor]:
    first = len(call.tensors) - schema.n_captured(call.score_mod)
    return [call.tensors[first + slot] for slot in schema.differentiated(call)]


def _run_backward(upstream: Upstream, flat: Sequence[Any]) -> tuple[Tensor, ...]:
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


def backward(upstream: Upstream, flat: Sequence[Any]) -> Sequence[Tensor]:
    """`gradients.backward`, where torch can see it, for a call's spread arguments."""
    if torch.compiler.is_dynamo_compiling():  # compiled autograd, which cannot trace _Gradients
        return _run_backward(upstream, flat)
    detached = upstream._replace(out=upstream.out.detach(), stats=upstream.stats.detach())
    return _Gradients.apply(*detached, *flat)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    out, _lse, stats = output
    higher.save(ctx, [out, stats, *inputs])


def _differentiate(ctx: Any, needs: Sequence[bool], d_out: Any, d_lse: Any) -> tuple[Any, ...]:
    out, stats, *flat = higher.saved(ctx)
    d_out = torch.zeros_like(out) if d_out is None else d_out
    upstream = Upstream(out, stats, d_out, d_lse, with_bias=inputs_of(needs).bias)
    grads = backward(upstream, schema.differentiating(flat, needs))
    return wanted(needs, grads, schema.captured_places(flat))


def _save_for_op(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _out, _lse, stats = output
    ctx.mark_non_differentiable(stats)
    _save(ctx, spread(OpArgs(*inputs)), output)


def _differentiate_op(ctx: Any, d_out: Any, d_lse: Any, _d_stats: Any) -> tuple[Any, ...]:
    given = ctx.needs_input_grad
    of_tensors = list(OpArgs(*given).tensors)
    _out, _stats, *flat = ctx.constants
    first_tensor = len(flat) - len(of_tensors)
    needs = [*inputs_of(given), *[False] * (first_tensor - N_INPUTS), *of_tensors]
    grads = _differentiate(ctx, needs, d_out, d_lse)
    # torch wants a list for each argument that it took for a list of tensors.
    others: list[Any] = [[] if isinstance(x, list) else None for x in given[N_INPUTS:]]
    result = OpArgs(*inputs_of(grads), *others)._replace(tensors=list(grads[first_tensor:]))
    return tuple(result)[: len(given)]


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
        return _run_backward(*split_upstream(arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
        higher.save(ctx, inputs)
        upstream, flat = split_upstream(inputs)
        call, slots = gather(flat), schema.captured_places(flat)
        has_gradient = Inputs(True, True, True, upstream.with_bias, call.sinks is not None)
        by = [place if has_gradient[place] else None for place in range(N_INPUTS)]
        by += [slots[slot] for slot in schema.differentiated(call)]
        ctx.present = [index for index, place in enumerate(by) if place is not None]
        given = ["d_out"] if upstream.d_lse is None else ["d_out", "d_lse"]
        ctx.vjp_of_call = Derivative.attention(flat).vjp(
            [place for place in by if place is not None], range(len(given))
        )
        # Where the vjp's operands are among the inputs.
        ctx.places = [*range(len(upstream), len(inputs)), *map(Upstream._fields.index, given)]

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
        count = max(N_INPUTS, ctx.present[-1] + 1)
        return tuple(found[i] if i in found else operands[0].new_empty(0) for i in range(count))


forward_op.register_autograd(_differentiate_op, setup_context=_save_for_op)
forward_op.register_vmap(partial(batching.forward_rule, forward_op))
_backward_op.register_vmap(partial(batching.backward_rule, _backward_op))
