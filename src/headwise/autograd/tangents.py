"""Forward mode: the CPU's fused kernel as torch.ops.headwise.attention_jvp, or else in blocks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise import backends
from headwise.autograd import batching, gradients, higher, schema
from headwise.autograd.gradients import N_INPUTS, Inputs
from headwise.autograd.higher import Derivative
from headwise.autograd.schema import OpArgs
from headwise.core import arrays, spans

_SCHEMA = (
    "Tensor out, Tensor stats, Tensor? dq, Tensor? dk, Tensor? dv, Tensor? d_bias, "
    "Tensor? d_sinks, Tensor?[] d_captured, " + schema.SCHEMA.replace("Tensor[]", "Tensor?[]")
)


class _JvpArgs(NamedTuple):
    out: Tensor
    stats: Tensor
    tangents: Inputs
    d_captured: list[Tensor | None]
    call: OpArgs


def _named(out: Tensor, stats: Tensor, *rest: Any) -> _JvpArgs:
    d_captured, *call = rest[N_INPUTS:]
    return _JvpArgs(out, stats, gradients.inputs_of(rest), d_captured, OpArgs(*call))


def jvp(out: Tensor, stats: Tensor, flat: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The tangents of out and lse, from those of a call's spread arguments."""
    call = Derivative.attention(flat)
    args = schema.gather(flat)
    if not gradients.keeps_wide_output(args.q, args.backend):
        return higher.push_forward(call, flat, tangents)
    by = call.chosen(tangents)
    return _Tangents.apply(
        out.detach(), stats.detach(), call.jvp(by), *flat, *[tangents[i] for i in by]
    )


@torch.library.custom_op(
    "headwise::attention_jvp", mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor)"
)
def _jvp_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, stats, (*given, d_sinks), d_captured, op_args = _named(*arguments)
    q, k, v, options, name = schema.unflatten(op_args)
    _, call = backends.prepare(name, q, k, v, options)
    scores = call.sizes.scores
    given = [
        x if x is None else spans.fit_rank(gradients.readable("a tangent", x), scores)
        for x in given
    ]
    captured = {slot: x for slot, x in enumerate(d_captured) if x is not None}
    d_out, d_lse = backends.host.jvp(call, stats.contiguous(), given, captured)
    if call.options.sinks is not None:  # a sink draws the mean toward its own tangent
        own = 0 if d_sinks is None else spans.fit_rank(d_sinks[..., None, None], scores)[..., 0]
        shift = gradients.sink_weights(call.options.sinks, stats) * (d_lse - own)
        d_out.addcmul_(shift[..., None], out)
        d_lse -= shift
    return d_out, d_lse


@_jvp_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    args = _named(*arguments)
    out, q = args.out, args.call.q
    d_out = arrays.empty_heads(q if q.ndim > 2 else q[None], out.shape, out.dtype)
    return d_out, out.new_empty(out.shape[:-1])


@_jvp_op.register_vmap
def _(info: Any, axes: Any, *arguments: Any) -> batching.Results:
    return batching.one_by_one(_jvp_op, info.batch_size, axes, arguments)


class _Tangents(torch.autograd.Function):
    """The op, with derivatives of its own. It takes out, stats, a jvp and the jvp's operands."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        out, stats, derivative, *operands = arguments
        flat = operands[: len(derivative.of.operands)]
        tangents = dict(zip(derivative.by, operands[len(flat) :], strict=True))
        captured = [tangents.get(place) for place in schema.captured_places(flat)]
        return _jvp_op(
            out, stats, *map(tangents.get, range(N_INPUTS)), captured, *schema.gather(flat)
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        higher.save(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        _, _, derivative, *operands = higher.saved(ctx)
        grads = higher.pull_back(derivative, operands, ctx.needs_input_grad[3:], upstream)
        return None, None, None, *grads

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Sequence[Tensor]:
        _, _, derivative, *operands = higher.saved(ctx)
        return higher.push_forward(derivative, operands, tangents[3:])
