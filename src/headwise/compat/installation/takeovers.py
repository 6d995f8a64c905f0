"""What runs in place of torch's attention functions under `install`.

Each tries the kernels, leaves the call to torch if they cannot take it, and records which it was.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from headwise import block, masks
from headwise.compat import routing
from headwise.compat.installation import usage
from headwise.compat.installation.usage import CallKind
from headwise.compat.routing import SdpaCall, runs_while_compiling
from headwise.core import tracing
from headwise.core.blocks import Attention, Linear

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
# What validation raises, and what a user's function may when it is traced on symbols.
_REFUSALS = ValueError, TypeError, NotImplementedError, IndexError, AttributeError
_WEIGHTS = "need_weights=True asks for the n x n weights"


def sdpa(*args: Any, **kwargs: Any) -> Tensor:
    call = SdpaCall(*args, **kwargs)
    query, key, value, mask = call[:4]
    reason = _obstacle(query, key, value, *(() if mask is None else (mask,)))
    if not torch._C._get_flash_sdp_enabled() and torch._C._get_math_sdp_enabled():
        reason = "sdpa_kernel chose the math backend"
    kinds = ["causal"] * call.is_causal + ([] if mask is None else [_kind_of(mask)])
    theirs = partial(_SDPA._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    described = "SDPA", query, _length(key, -2), "+".join(kinds)
    return _either(partial(routing.run, call), theirs, reason, *described)


def native_multihead(original: Any, keyset: Any, *args: Any) -> Any:
    """The whole layer, for inference. The dispatcher leaves out the last arguments at default."""
    (query, key, value, _, heads), parameters = args[:5], list(args[5:9])
    mask, need_weights, _, mask_type = args[9:] + (None, True, True, None)[len(args) - 9 :]

    def ours() -> tuple[Tensor, None]:
        if query.is_nested:
            return _nested_layer(query, heads, parameters), None
        return _layer([query, key, value], heads, parameters, _visible(mask, mask_type)), None

    reason: str | None
    if need_weights:
        reason = _WEIGHTS
    elif query.is_nested:
        reason = None if query is key is value and mask is None else "nested tensors"
    else:
        reason = _obstacle(query, key, value)
    kind = "padding" if query.is_nested or mask_type == 1 else "" if mask is None else "boolean"
    theirs = partial(original.call_boxed, keyset, *args)
    return _either(ours, theirs, reason, "MultiheadAttention", query, _length(key, 1), kind)


def multihead_forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Off the fast path it calls SDPA, unless it returns weights. Those calls are only counted."""
    if tracing.is_intercepting():
        return original(*args, **kwargs)
    start = perf_counter()
    out, weights = original(*args, **kwargs)
    if weights is not None and type(out) is Tensor and out.is_cpu:
        masked = kwargs.get("attn_mask") is not None or kwargs.get("key_padding_mask") is not None
        _record(start, _WEIGHTS, "MultiheadAttention", out, weights.shape[-1], "given" * masked)
    return out, weights


def flex_attention(
    original: Callable[..., Any], query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    if not _on_cpu(query, key, value):
        return original(query, key, value, *args, **kwargs)
    from headwise.compat.flex_attention import flex_attention

    kind = _kind_of_flex(*args, **kwargs)
    return _either(
        lambda: flex_attention(query, key, value, *args, **kwargs),
        lambda: original(query, key, value, *args, **kwargs),
        _obstacle(query, key, value),
        *("flex_attention", query, _length(key, -2), kind),
    )


def varlen_attn(
    original: Callable[..., Any], query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    if not _on_cpu(query, key, value):
        return original(query, key, value, *args, **kwargs)
    from headwise.compat.varlen import varlen_attn

    ours = partial(varlen_attn, query, key, value, *args, **kwargs)
    return counted(ours, "varlen_attn", query, _length(key, 0), "packed")  # torch has no kernel


def counted(run: Callable[[], Any], *described: Any) -> Any:
    """Run a call on the kernels. A traced one is counted by `observe_op`, each time it runs."""
    if tracing.is_intercepting():
        return run()
    start = perf_counter()
    result = run()
    _record(start, "", *described)
    return result


def observe_op(start: float, call: Any) -> None:
    kinds = [rule.split(":")[0].split("=")[0] for rule in call.outline.replace("|", "&").split("&")]
    if (
        call.outline == "window:2:0"
        and call.numbers[1] == 0
        and call.numbers[0] >= call.k.shape[-2]
    ):
        kinds = ["causal"]
    kinds += ["additive"] * (call.bias is not None) + ["score_mod"] * (call.score_mod is not None)
    mask = "+".join(filter(None, kinds)).replace("array", "boolean")
    _record(start, "", "compiled graph", call.q, call.k.shape[-2], mask)


def _either(
    ours: Callable[[], Any], theirs: Callable[[], Any], reason: str | None, *described: Any
) -> Any:
    if reason is None:
        try:
            return counted(ours, *described)
        except _REFUSALS as error:  # torch may take what we refuse, or else has its own message
            reason = "an unsupported call" if tracing.is_dynamo_tracing() else _first_clause(error)
    if tracing.is_dynamo_tracing():
        _record_while_compiling(described[0], reason)
        return theirs()
    start = perf_counter()
    result = theirs()
    _record(start, reason, *described)
    return result


def _obstacle(*tensors: Tensor) -> str | None:
    if tracing.is_intercepting():
        # In torch 2.9, Dynamo takes is_exporting() for True whatever it compiles.
        if torch.compiler._is_exporting_flag or tracing.is_jit_tracing():
            return "the program is being exported or traced"
        if not tracing.is_dynamo_tracing() and torch._C._are_functorch_transforms_active():
            return "a torch.func transform"
        if not tracing.is_dynamo_tracing() and _is_counting_flops():
            return "FlopCounterMode counts torch's operators"
    return routing.obstacle(*tensors)


def _is_counting_flops() -> bool:
    modes = _get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def _record(start: float, reason: str, function: str, query: Tensor, keys: int, mask: str) -> None:
    seconds = perf_counter() - start
    if query.is_nested:
        shape = tuple(_length(query, axis) for axis in range(query.ndim))
    elif reason:  # a symbolic size must get no guard
        shape = tuple(n if type(n) is int else 0 for n in query.shape)
    else:
        shape = query.shape
    kind = CallKind(function, shape, str(query.dtype), mask or "none", reason)
    usage.record(kind, keys if type(keys) is int else 0, seconds)


@runs_while_compiling
def _record_while_compiling(function: str, reason: str) -> None:
    usage.record(CallKind(function, (), "", "", reason), 0, 0.0)


def _length(x: Tensor, axis: int) -> int:
    """Of the longest, in a nested tensor."""
    if not x.is_nested:
        return x.shape[axis] if x.ndim > 1 else 0
    if axis == 0 or x.layout is not torch.strided:
        return x.size(0) if axis == 0 else 0
    return max(x._nested_tensor_size()[:, axis - (axis > 0)].tolist(), default=0)


def _on_cpu(*tensors: Any) -> bool:
    return all([isinstance(x, Tensor) and x.is_cpu for x in tensors])  # noqa: C419  for Dynamo


def _kind_of(mask: Tensor) -> str:
    return "boolean" if mask.dtype is torch.bool else "additive"


def _kind_of_flex(score_mod: Any = None, block_mask: Any = None, *_: Any, **__: Any) -> str:
    return "+".join(
        ["block_mask"] * (block_mask is not None) + ["score_mod"] * (score_mod is not None)
    )


def _first_clause(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(";")[0] or type(error).__name__


def _visible(blocked: Tensor | None, mask_type: int | None) -> Any:
    """The fast path hides a key wherever its mask is not 0, whatever the mask's dtype."""
    if blocked is None:
        return None
    return masks.padding(blocked == 0) if mask_type == 1 else routing.unexpanded(blocked) == 0


def _nested_layer(x: Tensor, heads: int, parameters: list[Tensor]) -> Tensor:
    sequences = x.unbind()
    lengths, tokens = [len(sequence) for sequence in sequences], torch.cat(sequences)[None]
    mask = masks.packed([0, *accumulate(lengths)])
    out = _layer([tokens] * 3, heads, parameters, mask)[0]
    return torch._nested_tensor_from_tensor_list(list(out.split(lengths)))


def _layer(inputs: list[Tensor], heads: int, parameters: list[Tensor], mask: Any) -> Tensor:
    packed, biases, weight, bias = parameters
    q, k, v = Linear(packed, biases).split(*[len(weight)] * 3)
    layer = Attention(q, k, v, Linear(weight, bias), heads, heads)
    return block.attention_layer(layer, inputs[0], inputs[1], inputs[2], {"mask": mask})
