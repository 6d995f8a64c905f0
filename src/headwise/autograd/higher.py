"""Derivatives of any order, a block of queries at a time, in linear memory.

Attention is a sum over blocks of queries, and so is each of its derivatives. `_Blockwise` computes
one such sum, and keeps only its operands. Its own derivatives are again `_Blockwise`.

The operands are a call's spread arguments, then the gradients and tangents that each derivative
adds. Nothing is taken from the saved output or logsumexp, so their derivatives are included.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headwise import backends
from headwise.autograd import batching, blockwise, gradients, schema
from headwise.core import arrays, torch_internals
from headwise.core.errors import Unsupported
from headwise.core.problem import Problem

Axes = tuple[int | None, int | None]  # a tensor's axis of queries and of keys, from the end

_WHOLE, _QUERIES, _KEYS = (None, None), (-2, None), (None, -2)
_OF_CALL = gradients.Inputs(q=_QUERIES, k=_KEYS, v=_KEYS, bias=(-2, -1), sinks=_WHOLE)


@dataclass(frozen=True)
class Derivative:
    """Attention itself, or a vjp or a jvp of another `Derivative`."""

    operands: tuple[Axes | None, ...]  # None for one that has no derivative
    results: tuple[Axes, ...]
    of: "Derivative | None" = None
    by: tuple[int, ...] = ()  # operands of `of`
    given: tuple[int, ...] | None = None  # in a vjp, the results of `of` that have a gradient

    @classmethod
    def attention(cls, flat: Sequence[Any]) -> "Derivative":
        axes: list[Axes | None] = [*_OF_CALL, *[None] * (len(flat) - len(_OF_CALL))]
        for place in schema.captured_places(flat):
            axes[place] = _WHOLE
        floats = [isinstance(x, Tensor) and x.is_floating_point() for x in flat]
        kept = (x if is_float else None for x, is_float in zip(axes, floats, strict=True))
        return cls(tuple(kept), (_QUERIES, (-1, None)))

    def vjp(self, by: Sequence[int], given: Sequence[int]) -> "Derivative":
        operands = *self.operands, *[self.results[i] for i in given]
        results = tuple(self.operands[i] or _WHOLE for i in by)
        return Derivative(operands, results, self, tuple(by), tuple(given))

    def jvp(self, by: Sequence[int]) -> "Derivative":
        operands = *self.operands, *[self.operands[i] for i in by]
        return Derivative(operands, self.results, self, tuple(by))

    def chosen(self, flags: Sequence[Any]) -> list[int]:
        """The operands that have a derivative, and a flag that is neither None nor False."""
        pairs = enumerate(zip(self.operands, flags, strict=True))
        return [i for i, (axes, flag) in pairs if axes and flag is not None and flag is not False]


def compute(derivative: Derivative, operands: Sequence[Any]) -> Sequence[Tensor]:
    return batching.under_legacy_vmap(_Blockwise.apply, derivative, *operands)


def pull_back(
    derivative: Derivative, operands: Sequence[Any], needs: Sequence[bool], upstream: Sequence[Any]
) -> list[Tensor | None]:
    """The gradient of each operand that needs one."""
    by, given = derivative.chosen(needs), [i for i, x in enumerate(upstream) if x is not None]
    found: dict[int, Tensor] = {}
    if by and given:
        grads = compute(derivative.vjp(by, given), [*operands, *[upstream[i] for i in given]])
        found = dict(zip(by, grads, strict=True))
    return [found.get(i) for i in range(len(operands))]


def push_forward(
    derivative: Derivative, operands: Sequence[Any], tangents: Sequence[Any]
) -> Sequence[Tensor]:
    """The tangent of each result."""
    by = derivative.chosen(tangents)
    return compute(derivative.jvp(by), [*operands, *[tangents[i] for i in by]])


def save(ctx: Any, values: Sequence[Any]) -> None:
    """For both modes. Only tensors are saved as such, which autograd can watch."""
    ctx.constants = [None if isinstance(x, Tensor) else x for x in values]
    tensors = [x if isinstance(x, Tensor) else None for x in values]
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)


def saved(ctx: Any) -> list[Any]:
    return [ctx.constants[i] if x is None else x for i, x in enumerate(ctx.saved_tensors)]


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(derivative: Derivative, *operands: Any) -> tuple[Tensor, ...]:
        _refuse_tracing(operands[0])
        operands = tuple(x.detach() if isinstance(x, Tensor) else x for x in operands)
        call = derivative
        while call.of is not None:
            call = call.of
        q, k, v, options, backend = schema.unflatten(schema.gather(operands[: len(call.operands)]))
        problem, wide = backends.prepare(backend, q, k, v, options)[1], arrays.accumulation_dtype(q)
        out_dtype = wide if gradients.keeps_wide_output(q, backend) else q.dtype
        layouts = _layouts(derivative, operands, problem, (out_dtype, wide))
        totals = [q.new_zeros(shape, dtype=wide) for shape, _, _ in layouts]
        for queries, keys in blockwise.blocks(problem):
            parts = [
                _part(x, axes, queries, keys).to(q.device, wide).detach() if axes else x
                for x, axes in zip(operands, derivative.operands, strict=True)
            ]
            for place in schema.captured_places(operands[: len(call.operands)]):
                if operands[place].dtype == torch.float64:  # which the function may rely on
                    parts[place] = operands[place].detach()
            with _plain_autograd(q):
                results = _run(derivative, problem.block(queries, keys), parts, False)
            for total, axes, x in zip(totals, derivative.results, results, strict=True):
                _part(total, axes, queries, keys).add_(x.detach())
        return tuple(x.to(*layout[1:]) for x, layout in zip(totals, layouts, strict=True))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        save(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        derivative, *operands = saved(ctx)
        return None, *pull_back(derivative, operands, ctx.needs_input_grad[1:], upstream)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Sequence[Tensor]:
        derivative, *operands = saved(ctx)
        return push_forward(derivative, operands, tangents[1:])

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> batching.Results:
        return batching.one_by_one(_Blockwise.apply, info.batch_size, axes, arguments)


def _run(derivative: Derivative, block: Problem, parts: list[Any], nested: bool) -> list[Tensor]:
    """One block's share of the results. If `nested`, they will be differentiated."""
    if (inner := derivative.of) is None:
        captured = [parts[place] for place in schema.captured_places(parts)]
        return list(blockwise.attention(block, *parts[: len(_OF_CALL)], *captured))
    own, added = parts[: len(inner.operands)], parts[len(inner.operands) :]
    leaves = [own[i].requires_grad_() for i in derivative.by]
    results = _run(inner, block, own, True)
    if derivative.given is not None:
        return _gradients([results[i] for i in derivative.given], leaves, added, nested)
    # A vjp is linear in its upstream gradients, and its vjp by them is the jvp. torch's own
    # forward mode cannot be entered here, since the caller may be inside it.
    upstream = [torch.zeros_like(x).requires_grad_() for x in results]
    return _gradients(_gradients(results, leaves, upstream, True), upstream, added, nested)


def _gradients(
    results: list[Tensor], leaves: list[Tensor], upstream: list[Tensor], nested: bool
) -> list[Tensor]:
    pairs = [(x, g) for x, g in zip(results, upstream, strict=True) if x.requires_grad]
    grads: Sequence[Tensor | None] = [None] * len(leaves)
    if pairs and leaves:
        outputs, given = zip(*pairs, strict=True)
        grads = torch.autograd.grad(outputs, leaves, given, create_graph=nested, allow_unused=True)
    return [torch.zeros_like(x) if g is None else g for g, x in zip(grads, leaves, strict=True)]


def _layouts(
    derivative: Derivative, operands: Sequence[Any], problem: Problem, dtypes: tuple[Any, Any]
) -> list[tuple[Any, Any, Any]]:
    """The shape, device and dtype of each result. `dtypes` are those of out and lse."""
    if derivative.of is None:
        shapes = problem.sizes.out, problem.sizes.rows
        return [(x, problem.q.device, dtype) for x, dtype in zip(shapes, dtypes, strict=True)]
    if derivative.given is None:
        return _layouts(derivative.of, operands, problem, dtypes)
    return [(x.shape, x.device, x.dtype) for x in (operands[i] for i in derivative.by)]


def _part(x: Tensor, axes: Axes, queries: slice, keys: slice) -> Tensor:
    for axis, part in zip(axes, (queries, keys), strict=True):
        if axis is not None and x.ndim >= -axis and x.shape[axis] != 1:
            x = x[..., part] if axis == -1 else x[..., part, :]
    return x


@contextmanager
def _plain_autograd(q: Tensor) -> Iterator[None]:
    """Without the caller's autocast, and the hooks with which checkpointing drops saved tensors."""
    with ExitStack() as stack, torch.enable_grad(), torch.autocast(q.device.type, enabled=False):
        if torch_internals.may_set_saved_tensors_hooks():
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
            )
        yield


def _refuse_tracing(q: Tensor) -> None:
    if q.is_meta or torch_internals.is_in_fake_or_proxy_mode():
        raise Unsupported(
            "headwise's second derivatives, and its forward mode on a GPU, cannot be compiled or "
            "traced; take them outside torch.compile"
        )
