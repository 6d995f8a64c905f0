"""Ordinary training: the kernels under one autograd node, without the cost of a custom op."""

from typing import Any

import torch
from torch import Tensor

from headwise.autograd import gradients, ops
from headwise.autograd.gradients import N_INPUTS, Inputs, Upstream, inputs_of
from headwise.autograd.schema import flatten, spread
from headwise.core.expression.graph import Traced
from headwise.core.mask import Mask
from headwise.core.options import Options
from headwise.core.torch_internals import is_legacy_batched, why_unreadable


def attention(
    q: Tensor, k: Tensor, v: Tensor, options: Options, backend: str
) -> tuple[Tensor, Tensor]:
    # NumPy arrays and lists stay among the options, where autograd need not see them.
    bias, sinks = (x if isinstance(x, Tensor) else None for x in (options.bias, options.sinks))
    return _Attention.apply(options, backend, *Inputs(q, k, v, bias, sinks), *captured(options))


def captured(options: Options) -> tuple[Any, ...]:
    """The tensors and numbers of a traced score_mod."""
    return () if options.score_mod is None else options.score_mod.captured


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, backend: str, *given: Any) -> tuple[Tensor, Tensor]:
        """`given` has the Inputs, and then the score_mod's slots."""
        q, k, v, _bias, _sinks, *slots = given
        out, lse, stats = gradients.forward(q, k, v, options, backend)
        # Tensors are held only as saved ones, which checkpointing can drop and autograd can watch.
        held = {name: x for name, x in options._asdict().items() if isinstance(x, Tensor)}
        tensors = [x if isinstance(x, Tensor) else None for x in slots]
        watched = _callers_tensors(options.mask)
        ctx.save_for_backward(out, stats, q, k, v, *held.values(), *tensors, *watched)
        if slots:
            numbers = tuple(None if isinstance(x, Tensor) else x for x in slots)
            options = options._replace(score_mod=options.score_mod._replace(captured=numbers))
        ctx.options, ctx.held = options._replace(**dict.fromkeys(held)), list(held)
        ctx.backend = backend
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        out, stats, q, k, v, *held = ctx.saved_tensors
        _options, _backend, *needs = ctx.needs_input_grad
        options = ctx.options._replace(**dict(zip(ctx.held, held, strict=False)))
        if (function := options.score_mod) is not None:
            pairs = zip(function.captured, held[len(ctx.held) :], strict=False)
            values = tuple(tensor if number is None else number for number, tensor in pairs)
            slots = tuple(slot for slot, need in enumerate(needs[N_INPUTS:]) if need)
            options = options._replace(score_mod=Traced(function.text, values, slots))
        d_out = torch.zeros_like(out) if d_out is None else d_out
        upstream = Upstream(out, stats, d_out, d_lse, with_bias=inputs_of(needs).bias)
        if _is_watched(d_out, d_lse):
            grads = ops.backward(upstream, spread(flatten(q, k, v, options, ctx.backend)))
        else:
            of_inputs, of_slots = gradients.backward(upstream, q, k, v, options, ctx.backend)
            grads = [*of_inputs, *of_slots]
        return None, None, *ops.wanted(needs, grads, range(N_INPUTS, len(needs)))


def _is_watched(d_out: Tensor, d_lse: Tensor | None) -> bool:
    """Whether backward is itself differentiated, mapped or traced, although forward was not."""
    if torch.is_grad_enabled() or why_unreadable(d_out, d_lse):
        return True
    return is_legacy_batched(d_out) or is_legacy_batched(d_lse)


def _callers_tensors(mask: Any) -> list[Tensor]:
    """Those that a mask holds without a copy. Saved, they raise if they change before backward."""
    given = mask._arrays(only_callers=True) if isinstance(mask, Mask) else []
    return [array for array in given if isinstance(array, Tensor)]
