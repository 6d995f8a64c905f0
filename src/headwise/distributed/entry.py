"""The public call: check it on every rank, lower it for the whole sequence, and start the ring."""

import hashlib
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np
import torch
from torch import Tensor

from headwise import autograd, backends, functional
from headwise.autograd.gradients import keeps_wide_output
from headwise.core import arrays, problem
from headwise.core.mask import as_mask
from headwise.core.options import Options
from headwise.core.problem import Problem
from headwise.core.sizes import measure
from headwise.core.tracing import needs_grad
from headwise.distributed import agreement, layout, sharding
from headwise.distributed.agreement import Facts, Group
from headwise.distributed.ring import Ring

_SAME_CALL = "Every rank must make the same call; only the number of tokens may differ"
_SAME_OPTIONS = "Options describe the whole sequence, so they must be equal on every rank"


RingBackend = Literal["auto", "cpu", "triton"]


class RingOptions(TypedDict, total=False):
    """The keywords of `attention` that leave the type of its result alone."""

    group: Group
    zigzag: bool | None
    mask: Any
    offset: Any
    scale: float | None
    softcap: float | None
    alibi: Any
    sinks: Any
    dropout: float
    seed: int | None
    backend: RingBackend


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[RingOptions],
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[RingOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **options: Unpack[RingOptions]
) -> Any: ...
@torch.compiler.disable  # the ranks wait for each other, and what they do depends on values
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    zigzag: bool | None = None,
    mask: Any = None,
    offset: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: int | None = None,
    return_lse: bool = False,
    backend: RingBackend = "auto",
    **unsupported: Any,
) -> Any:
    """`headwise.attention` of the whole sequence, for the queries that this rank holds.

    Every rank of the group must make the call, and its backward pass.

    Args:
        q: This rank's slice, (..., heads, its queries, d_k). Slices may be uneven, or empty.
        k: Likewise, (..., kv_heads, its keys, d_k).
        v: Likewise, (..., kv_heads, its keys, d_v).
        group: The ranks that share the sequence; all of them by default.
        zigzag: Whether the slices are those of `shard(x, zigzag=True)`, or follow in rank order.
            By default, as this group's `shard` made them.

    The other options are those of `headwise.attention`, stated over the whole sequence and the
    same on every rank. `bias` and n x n masks are refused. With `seed=None`, the first rank draws
    dropout's seed. The gradient of `sinks` is that of this rank's queries: sum it over the ranks.
    """
    options = Options.among(locals())
    with agreement.raising_on_all_ranks(group, q) as slices:
        _refuse_unsupported(q, mask, backend, unsupported)
        q, k, v, options = autograd.prepare(q, k, v, options)
        measure(q.shape, k.shape, v.shape)
        kernels, space = backends.choose(backend, q)
        agreement.check_transport(q, group)
        zigzag = sharding.is_zigzag(group, zigzag)
        shared = _describe_call(q, k, v, sinks) | {"zigzag": zigzag}
        drawn = int(options.seed) if seed is None and options.seed is not None else None
        slices.append({**shared, "n_q": q.shape[-2], "n_k": k.shape[-2], "drawn seed": drawn})
    for name in shared:
        agreement.require_same(slices, name, _SAME_CALL)

    n_q, n_k = ([facts[name] for facts in slices] for name in ("n_q", "n_k"))
    if seed is None:
        options = options._replace(seed=slices[0]["drawn seed"])
    with agreement.raising_on_all_ranks(group, q) as lowered:
        placeholders = (
            _placeholder(q, sum(n_q)),
            _placeholder(k, sum(n_k)),
            _placeholder(v, sum(n_k)),
        )
        whole = problem.build(*placeholders, options, space)
        lowered.append(_describe_options(whole))
    for name in lowered[0]:
        agreement.require_same(lowered, name, _SAME_OPTIONS)

    if len(slices) == 1:
        settings = options._asdict()
        return functional.attention(q, k, v, return_lse=return_lse, backend=backend, **settings)
    if sinks is not None:
        whole = whole.with_options(sinks=arrays.like(whole.options.sinks, q))
    agreement.join_first_collective(q, group)
    ring = Ring(
        whole,
        kernels,
        layout.segments_by_rank(n_q, zigzag),
        layout.segments_by_rank(n_k, zigzag),
        group,
    )
    saved_dtype = arrays.accumulation_dtype(q) if keeps_wide_output(q, backend) else q.dtype
    heads = [x if x.ndim > 2 else x[None] for x in (q, k, v)]
    out, lse = _RingAttention.apply(*heads, whole.options.sinks, ring, saved_dtype)
    if q.ndim == k.ndim == v.ndim == 2:
        out, lse = out[0], lse[0]
    return (out.to(q.dtype), lse) if return_lse else out.to(q.dtype)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        ring: Ring,
        saved_dtype: Any,
    ) -> tuple[Tensor, Tensor]:
        out, stats = ring.forward(q, k, v)
        out = out.to(saved_dtype)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, sinks, out, stats)
        return out, stats[..., 0] + stats[..., 1]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "attention across ranks has no second derivative; leave out create_graph=True"
            )
        q, k, v, sinks, out, stats = ctx.saved_tensors
        *grads, d_sinks = ctx.ring.backward(q, k, v, out, stats, d_out, d_lse)
        if sinks is not None:
            d_sinks = d_sinks[..., None, None].sum_to_size(sinks.shape)
        return *grads, d_sinks, None, None


def _refuse_unsupported(q: Any, mask: Any, backend: str, unsupported: dict[str, Any]) -> None:
    if not isinstance(q, Tensor):
        raise TypeError(f"attention across ranks takes torch tensors, but q is {type(q).__name__}")
    if unsupported.pop("bias", None) is not None:
        raise NotImplementedError(
            "attention across ranks takes no bias, which can hold n x n numbers; "
            "use alibi, or a mask from headwise.masks"
        )
    if unsupported.pop("score_mod", None) is not None:
        raise NotImplementedError("attention across ranks takes no score_mod; use alibi or softcap")
    if unsupported:
        raise TypeError(f"attention across ranks has no option {', '.join(unsupported)}")
    if backend == "reference":
        raise NotImplementedError(
            "backend='reference' does not run across ranks; "
            "unshard the inputs and call headwise.attention"
        )
    if mask is None:
        return
    if any(rule.function is not None for rule in as_mask(mask)._each_rule()):
        raise NotImplementedError(
            "attention across ranks takes no masks.custom; use the other masks"
        )
    for array in as_mask(mask)._arrays(only_callers=True):
        if array.ndim > 1 and min(array.shape[-2:]) > 1:
            raise NotImplementedError(
                f"attention across ranks takes no dense mask, but got {tuple(array.shape)}; "
                "describe it with headwise.masks, over the whole sequence"
            )


def _placeholder(x: Tensor, tokens: int) -> Tensor:
    """The whole sequence's shape and dtype, which is all that lowering reads, in no memory."""
    return x.new_empty(()).expand(*x.shape[:-2], tokens, x.shape[-1])


def _describe_call(q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> Facts:
    return {
        "q's shape": agreement.shape_without_tokens(q, -2),
        "k's shape": agreement.shape_without_tokens(k, -2),
        "v's shape": agreement.shape_without_tokens(v, -2),
        "the dtype": arrays.dtype_name(q),
        "the device": q.device.type,
        "whether a gradient is needed": needs_grad(q, k, v, sinks),
    }


def _describe_options(whole: Problem) -> Facts:
    facts = {name: _summary(x) for name, x in whole.options._asdict().items()}
    return facts | {"mask": _summary(whole.terms or None)}


def _summary(value: Any) -> Any:
    """A number as it is. An array, or nested tuples of them, as a checksum."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, tuple):
        data = repr([_summary(item) for item in value]).encode()
    else:
        array = arrays.to_numpy(value)
        data = repr(array.shape).encode() + np.asarray(array, np.float64).tobytes()
    return f"checksum {hashlib.blake2b(data, digest_size=6).hexdigest()}"
