"""The one bridge to torch, for both devices: autograd, autocast, vmap and torch.compile.

A tracked call crosses into a custom op with its mask still as rules. It is validated and lowered
inside, where tensors have values even under torch.compile.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from headwise import arrays, backends, masks, problem
from headwise.problem import Options, Problem
from headwise.spans import Rule

_PLAIN = (Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def prepare(q: Tensor, k: Any, v: Any, options: Options) -> tuple[Tensor, Tensor, Tensor, Options]:
    """Apply autocast, check types and devices, and draw dropout's seed from torch's generator."""
    device = "cpu" if q.is_cpu else q.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        q, k, v = _autocast(q, dtype), _autocast(k, dtype), _autocast(v, dtype)
    if not (
        isinstance(k, Tensor)
        and isinstance(v, Tensor)
        and q.dtype == k.dtype == v.dtype
        and q.dtype in _FLOATS
        and q.device == k.device == v.device
    ):
        q, k, v = problem.take_inputs(q=q, k=k, v=v)
    if options.dropout and options.seed is None:
        options = options._replace(seed=torch.randint(2**63 - 1, (), device="cpu"))
    for name in "scale", "softcap", "alibi":
        value = getattr(options, name)
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"{name} requires grad, but only q, k, v, bias and sinks get gradients; "
                "detach it, or fold it into q or bias"
            )
    return readable("q", q), readable("k", k), readable("v", v), options


def readable(name: str, x: Tensor) -> Tensor:
    """`x` with its values at its address and strides, which is how kernels read it."""
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; give a dense one, with a mask")
    return x if torch.compiler.is_compiling() or not x.is_neg() else x.resolve_neg()


def is_tracked(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    """Whether torch must see the call. If not, it goes straight to the kernel, which is cheaper."""
    if (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or q.is_meta
    ):
        return True
    recording = torch.is_grad_enabled()
    for x in q, k, v, options.bias, options.sinks:
        if isinstance(x, Tensor) and (type(x) not in _PLAIN or (recording and x.requires_grad)):
            return True
    return False


def attention(
    q: Tensor, k: Tensor, v: Tensor, options: Options, backend: str
) -> tuple[Tensor, Tensor]:
    """(out, lse) of a call that torch tracks."""
    outline, numbers, tensors = _flatten(options.mask)
    offset, seed = options.offset, options.seed
    if isinstance(offset, int):
        numbers, offset = [*numbers, offset], None
    if seed is not None and not isinstance(seed, Tensor):
        seed = torch.tensor((arrays.whole_number("seed", seed) + 2**63) % 2**64 - 2**63)
    extras = [_optional_tensor(x) for x in (options.bias, options.sinks, options.alibi, offset)]
    floats = [x if x is None else float(x) for x in (options.scale, options.softcap)]
    call = [q, k, v, *extras, seed, *floats, float(options.dropout), backend, outline]
    call += [*numbers, *tensors]
    if torch.compiler.is_compiling():  # Dynamo refuses a Function that gets one tensor twice
        call = [x.view_as(x) if isinstance(x, Tensor) else x for x in call]
    out, lse, _stats = _Attention.apply(*call)
    return out.to(q.dtype), lse


def _autocast(x: Any, dtype: torch.dtype) -> Any:
    eligible = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(dtype) if eligible else x


def _optional_tensor(x: Any) -> Tensor | None:
    return None if x is None else arrays.to_tensor(x)


def _flatten(mask: Any) -> tuple[str, list[int], list[Tensor]]:
    """A mask as an op can take it: an outline such as "window:2:0&padding:0:1", and its data."""
    terms: list[str] = []
    numbers: list[int] = []
    tensors: list[Tensor] = []
    for term in () if mask is None else masks._as_mask(mask)._rules:
        terms.append("&".join([f"{r.kind}:{len(r.numbers)}:{len(r.arrays)}" for r in term]))
        for rule in term:
            numbers.extend(rule.numbers)
            tensors.extend([arrays.to_tensor(array) for array in rule.arrays])
    return "|".join(terms), numbers, tensors


def _rebuild(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    alibi: Tensor | None,
    offset: Any,
    seed: Tensor | None,
    scale: float | None,
    softcap: float | None,
    dropout: float,
    backend: str,
    outline: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
) -> tuple[backends.Backend, Problem]:
    next_numbers, next_tensors = iter(numbers), iter(tensors)

    def rule(text: str) -> Rule:
        kind, n_numbers, n_arrays = text.split(":")
        return Rule(
            kind,
            tuple(next(next_numbers) for _ in range(int(n_numbers))),
            tuple(next(next_tensors) for _ in range(int(n_arrays))),
        )

    rules = tuple(tuple(map(rule, term.split("&"))) for term in outline.split("|") if term)
    mask = masks.Mask(rules) if rules else None
    offset = next(next_numbers, offset)  # a plain number follows the mask's own
    options = Options(mask, offset, bias, scale, softcap, alibi, sinks, dropout, seed)
    kernels, space = backends.choose(backend, q)
    return kernels, problem.build(q, k, v, options, space)


def _keeps_wide_output(q: Tensor, backend: str) -> bool:
    """On the CPU backward gets the output unrounded. On a GPU memory is too dear for that."""
    return q.is_cpu and backend != "triton"


_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? alibi, Tensor? offset, "
    "Tensor? seed, float? scale, float? softcap, float dropout, str backend, str outline, "
    "SymInt[] numbers, Tensor[] tensors"
)
_N_TENSORS = 8  # the call's leading arguments, q to seed
_BACKEND, _OUTLINE = 11, 12


@torch.library.custom_op(
    "headwise::attention", mutates_args=(), schema=f"({_CALL}) -> (Tensor, Tensor, Tensor)"
)
def _forward_op(*call: Any) -> tuple[Tensor, Tensor, Tensor]:
    kernels, lowered = _rebuild(*call)
    out, stats = kernels.forward(lowered, wide=_keeps_wide_output(call[0], call[_BACKEND]))
    assert stats is not None
    return out, stats[..., 0] + stats[..., 1], stats


@_forward_op.register_fake
def _(*call: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = call[:3]
    sizes, wide = problem.measure(q.shape, k.shape, v.shape), arrays.accumulation_type(q)
    dtype = wide if _keeps_wide_output(q, call[_BACKEND]) else q.dtype
    out = arrays.empty_heads(q if q.ndim > 2 else q[None], sizes.out, dtype)
    return out, q.new_empty(sizes.rows, dtype=wide), q.new_empty((*sizes.rows, 2), dtype=wide)


@torch.library.custom_op(
    "headwise::attention_backward",
    mutates_args=(),
    schema=f"(Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, bool with_bias, {_CALL})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _backward_op(
    out: Tensor, stats: Tensor, d_out: Tensor, d_lse: Tensor | None, with_bias: bool, *call: Any
) -> tuple[Tensor, ...]:
    """The gradients of q, k, v, bias and sinks. An empty tensor stands for none."""
    kernels, lowered = _rebuild(*call)
    *grads, delta = kernels.backward(lowered, out, stats, d_out, d_lse, with_bias=with_bias)
    grads.append(None if lowered.sinks is None else sink_gradient(lowered.sinks, stats, delta))
    results = _empty_gradients(with_bias, *call)
    return tuple(map(_fit_gradient, grads, results))


@_backward_op.register_fake
def _(out: Tensor, stats: Tensor, d_out: Tensor, d_lse: Any, with_bias: bool, *call: Any) -> Any:
    return _empty_gradients(with_bias, *call)


def sink_gradient(sinks: Tensor, stats: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key whose value is 0. Gives (..., heads) for `sinks` as a Problem holds them."""
    weight = torch.exp(sinks[..., 0] - stats[..., 0] - stats[..., 1])
    return -torch.where(sinks[..., 0] == -torch.inf, 0, weight * delta).sum(-1)


def _empty_gradients(with_bias: bool, *call: Any) -> tuple[Tensor, ...]:
    """The shapes, types and strides that the backward op promises. Untouched, they cost nothing."""
    q, k, v, bias, sinks = call[:5]
    heads = [
        arrays.empty_heads(x, x.shape, x.dtype) if x.ndim > 2 else x.new_empty(x.shape)
        for x in (q, k, v)
    ]
    extras = bias if with_bias else None, sinks
    return *heads, *(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in extras)


def _fit_gradient(gradient: Tensor | None, promised: Tensor) -> Tensor:
    if gradient is None:
        return promised
    gradient = gradient[(None,) * (promised.ndim - gradient.ndim)].sum_to_size(promised.shape)
    if (gradient.dtype, gradient.stride()) == (promised.dtype, promised.stride()):
        return gradient
    return promised.copy_(gradient)


def _map_one_by_one(op: Callable[..., Any]) -> Callable[..., Any]:
    """A vmap rule that is right for any mapped argument: masks, offsets and seeds too."""

    def pick(argument: Any, axis: Any, index: int) -> Any:
        if isinstance(axis, list | tuple):
            return [pick(item, a, index) for item, a in zip(argument, axis, strict=True)]
        return argument if axis is None else argument.select(axis, index)

    def rule(info: Any, axes: Any, *arguments: Any) -> Any:
        results = [op(*pick(arguments, axes, index)) for index in range(info.batch_size)]
        stacked = tuple(torch.stack(parts) for parts in zip(*results, strict=True))
        return stacked, (0,) * len(stacked)

    return rule


_forward_op.register_vmap(_map_one_by_one(_forward_op))
_backward_op.register_vmap(_map_one_by_one(_backward_op))


def _as_op_arguments(call: Sequence[Any]) -> tuple[Any, ...]:
    """A Function takes the mask's numbers and tensors one by one; the op takes two lists."""
    data = call[_OUTLINE + 1 :]
    numbers = [x for x in data if not isinstance(x, Tensor)]
    return *call[: _OUTLINE + 1], numbers, list(data[len(numbers) :])


def _without_context(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Where no gradient is recorded, Dynamo hands a variadic `forward` a context as well."""
    return arguments if isinstance(arguments[0], Tensor) else arguments[1:]


class _Attention(torch.autograd.Function):
    """The op's gradient. Registered on the bare op, torch.func.jvp would silently give zeros."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*call: Any) -> tuple[Tensor, Tensor, Tensor]:
        return _forward_op(*_as_op_arguments(_without_context(call)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        out, _lse, stats = output
        ctx.mark_non_differentiable(stats)
        rest = inputs[_N_TENSORS:]
        ctx.settings = [x for x in rest if not isinstance(x, Tensor)]
        ctx.save_for_backward(out, stats, *inputs[:_N_TENSORS], *rest[len(ctx.settings) :])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor, _d_stats: Tensor) -> tuple[Any, ...]:
        out, stats, *tensors = ctx.saved_tensors
        call = *tensors[:_N_TENSORS], *ctx.settings, *tensors[_N_TENSORS:]
        with_bias = ctx.needs_input_grad[3]
        grads = _Gradients.apply(out, stats, d_out, d_lse, with_bias, *call)
        wanted = [g if need else None for g, need in zip(grads, ctx.needs_input_grad, strict=False)]
        return *wanted, *[None] * (len(call) - len(wanted))


class _Gradients(torch.autograd.Function):
    """Backward as a Function of its own, so that differentiating it raises."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        arguments = _without_context(arguments)
        return _backward_op(*arguments[:5], *_as_op_arguments(arguments[5:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError(
            "headwise's fused kernels have no second derivative; backend='reference' has one"
        )
