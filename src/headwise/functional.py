"""attention, weights, summarize and merge: validate, lower, dispatch."""

import sys
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from headwise import backends, reference
from headwise.backends import BackendName
from headwise.core import arrays, problem, torch_internals, tracing
from headwise.core.arrays import Array, ArrayT, is_tensor
from headwise.core.errors import DENSE_LIMIT, ShapeError, check_dense
from headwise.core.expression import binding
from headwise.core.options import Options
from headwise.core.problem import Problem
from headwise.core.summary import Summary
from headwise.masks import Mask


class AttentionOptions(TypedDict, total=False):
    """The keywords of `attention` that leave the type of its result alone."""

    mask: Mask | Array | None
    offset: int | Array | None
    bias: Array | None
    scale: float | None
    softcap: float | None
    alibi: Array | None
    sinks: Array | None
    dropout: float
    seed: int | None
    score_mod: Callable[..., Any] | None
    backend: BackendName


@overload  # spelt out, since Jedi does not complete the keywords of an Unpack
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    mask: Mask | Array | None = None,
    offset: int | Array | None = None,
    bias: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    score_mod: Callable[..., Any] | None = None,
    return_lse: Literal[False] = False,
    backend: BackendName = "auto",
) -> ArrayT: ...
@overload
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    return_lse: Literal[True],
    **options: Unpack[AttentionOptions],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: bool = False,
    **options: Unpack[AttentionOptions],
) -> Any: ...
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Mask | Array | None = None,
    offset: int | Array | None = None,
    bias: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    score_mod: Callable[..., Any] | None = None,
    return_lse: bool = False,
    backend: BackendName = "auto",
) -> Any:
    """softmax(q kᵀ * scale) v for every head, exactly, in memory linear in the tokens.

    NumPy in, NumPy out; torch in, torch out, with autograd. A query that sees no key gives 0.

    >>> attention([[0.0]], [[0.0], [0.0]], [[1.0], [3.0]])
    array([[2.]])

    Args:
        q: (..., heads, n_q, d_k). Leading axes broadcast, and 2-D inputs are one head.
        k: (..., kv_heads, n_k, d_k). With GQA, query head h reads KV head h // (heads // kv_heads).
        v: (..., kv_heads, n_k, d_v).
        mask: From `headwise.masks`, or a boolean array. True means visible.
        offset: Query i is at position i + offset. A number, or one per batch entry. The default,
            n_k - n_q, is bottom-right causal alignment.
        bias: Added to the scores, after softcap. -inf hides a key.
        scale: 1 / sqrt(d_k) by default.
        softcap: Scores become softcap * tanh(score / softcap).
        alibi: A slope per head; adds -slope * abs(position - key).
        sinks: A logit per head that joins the softmax's denominator and has no value.
        dropout: The probability of dropping a weight.
        seed: Fixes dropout's pattern. For tensors, None draws from torch's generator.
        score_mod: score_mod(score, b, h, q_idx, kv_idx), written with torch operations, replaces
            each scaled score, before softcap. Tensors that it captures get gradients.
        return_lse: Also return the logsumexp of the scores, (..., heads, n_q).
        backend: "auto", "cpu", "triton", or "reference" for the float64 textbook computation.

    Returns:
        (..., heads, n_q, d_v), or that and the lse.
    """
    options = Options(mask, offset, bias, scale, softcap, alibi, sinks, dropout, seed, score_mod)
    tracked = False
    if is_tensor(q):
        import headwise.autograd as autograd  # quicker than `from`, which a tiny call notices

        if not autograd.is_direct(q, k, v, options):
            q, k, v, options = autograd.prepare(q, k, v, options)
            tracked = autograd.is_tracked(q, k, v, options)
    else:
        q, k, v = problem.check_inputs(q=q, k=k, v=v)
        _refuse_lost_gradients(q, options)

    if backend == "reference":
        _refuse_recorded_reference(q, options)
        out, lse = _by_reference(problem.build(q, k, v, options))
    elif tracked:
        out, lse = autograd.attention(q, k, v, options, backend)
    elif return_lse:
        kernels, call = backends.prepare(backend, q, k, v, options)
        out, stats = kernels.forward(call)
        lse = stats[..., 0] + stats[..., 1]
    else:
        out, lse = backends.choose(backend, q)[0].attention(q, k, v, options), None

    if q.ndim == k.ndim == v.ndim == 2:
        out, lse = out[0], lse if lse is None else lse[0]
    return (out, lse) if return_lse else out


def merge(parts: Iterable[tuple[ArrayT, ArrayT]]) -> tuple[ArrayT, ArrayT]:
    """Join `(out, lse)` pairs over disjoint sets of keys into the pair for all the keys.

    Pass `sinks` to one part only. An lse is one float, so beside a huge bias such as -1e9 it no
    longer tells how many keys a part had; hide keys with a mask or -inf instead.
    """
    pairs = list(parts)
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ValueError("merge takes one or more (out, lse) pairs, as return_lse=True gives")
    outs = [arrays.in_storage(arrays.as_floats("out", out)) for out, _ in pairs]
    lses = [arrays.in_storage(arrays.as_floats("lse", lse)) for _, lse in pairs]
    first = outs[0]
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        if out.dtype != first.dtype or is_tensor(lse) != is_tensor(first):
            raise TypeError(
                f"part {index} must have the same dtype and library as part 0 ({first.dtype})"
            )
        if out.shape != first.shape or lse.shape != first.shape[:-1]:
            raise ShapeError(
                f"part {index} has out {tuple(out.shape)} and lse {tuple(lse.shape)}; every part "
                f"needs out {tuple(first.shape)} and lse {tuple(first.shape[:-1])}"
            )
    xp, wide = arrays.library(first), arrays.accumulation_dtype(first)
    logits = arrays.cast(xp.stack(lses, -1), wide)  # (..., n_q, parts)
    no_sink = xp.full_like(logits[..., :1], -np.inf)
    with np.errstate(all="ignore"):
        shares, total = reference.softmax(logits, no_sink)
        merged: Array = sum(
            shares[..., i, None] * xp.where(lse[..., None] == -np.inf, 0, arrays.cast(out, wide))
            for i, (out, lse) in enumerate(zip(outs, lses, strict=True))
        )
    return arrays.cast(merged, first.dtype), total


def weights(
    q: ArrayT,
    k: ArrayT,
    *,
    rows: Any = None,
    mask: Mask | Array | None = None,
    offset: int | Array | None = None,
    bias: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    score_mod: Callable[..., Any] | None = None,
    max_bytes: int = DENSE_LIMIT,
) -> ArrayT:
    """The exact weights of the queries in `rows`: (..., heads, len(rows), n_k).

    The options are those of `attention`. The result is in the accumulation dtype and carries no
    gradient. One over `max_bytes` is refused before it is allocated.
    """
    options = Options.among(locals())
    return _inspect(backends.weights, q, k, options, rows=rows, max_bytes=max_bytes)


def summarize(
    q: Array,
    k: Array,
    *,
    rows: Any = None,
    top_k: int = 0,
    grid: tuple[int, int] | None = None,
    targets: Array | None = None,
    segments: Array | None = None,
    mask: Mask | Array | None = None,
    offset: int | Array | None = None,
    bias: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    score_mod: Callable[..., Any] | None = None,
    max_bytes: int = DENSE_LIMIT,
) -> Summary:
    """Exact statistics of the weights, in memory linear in the tokens. See `Summary`.

    Args:
        rows: Limits every statistic to these queries.
        top_k: How many of each query's largest weights to keep. Ties go to the lower key.
        grid: (rows, cols) pools weight (i, j) into cell (i * rows // n_q, j * cols // n_k).
        targets: (..., n_q, t) keys at which to read each query's weights; -1 gives 0.
        segments: (n_k,) or (batch, n_k) integers, each key's segment, over which each query's
            weights are added up. -1 is none, and so is a key past the end.

    The other options are those of `attention`.
    """
    wanted = {"rows": rows, "top_k": top_k, "grid": grid, "targets": targets, "segments": segments}
    options = Options.among(locals())
    return _inspect(backends.summarize, q, k, options, **wanted, max_bytes=max_bytes)


def _inspect(
    compute: Callable[..., Any], q: Array, k: Array, options: Options, **wanted: Any
) -> Any:
    def run() -> Any:
        queries, keys = problem.check_inputs(q=q, k=k)
        if is_tensor(queries):
            from headwise import autograd

            tracing.refuse_example_tracing(f"headwise.{compute.__name__}")
            queries, keys = autograd.readable("q", queries), autograd.readable("k", keys)
        result = compute(backends.prepare("auto", queries, keys, keys, options)[1], **wanted)
        if queries.ndim > 2 or keys.ndim > 2:
            return result
        return result._map(itemgetter(0)) if isinstance(result, Summary) else result[0]

    # This is not a custom op, so torch.compile cannot follow it into the kernels.
    if torch_internals.is_dynamo_imported():
        return sys.modules["torch"].compiler.disable(run)()
    return run()


def _by_reference(call: Problem) -> tuple[Array, Array]:
    fix = "backend='reference' builds the dense matrix; use backend='auto'."
    check_dense("the weights", call.sizes.scores, 8, DENSE_LIMIT, fix)
    for x in call.q, call.k, call.v, *call.options:
        arrays.in_storage(x)
    steps = reference.attention(call)
    wide = arrays.accumulation_dtype(call.q)
    return arrays.cast(steps.out, call.q.dtype), arrays.cast(steps.lse, wide)


def _refuse_recorded_reference(q: Array, options: Options) -> None:
    """The reference computes masks, positions and dropout in NumPy, where no trace follows."""
    if not (is_tensor(q) and tracing.is_example_tracing()):
        return
    mask = options.mask
    read = [options.offset, options.seed, *(mask._arrays() if isinstance(mask, Mask) else [mask])]
    if any(x is not None for x in (mask, options.alibi, options.score_mod)) or options.dropout:
        read += q.shape  # tensors, under torch.jit.trace
    if any(map(is_tensor, read)):
        tracing.refuse_example_tracing(
            "backend='reference' with these options", "use backend='auto'"
        )


def _refuse_lost_gradients(q: Array, options: Options) -> None:
    captured: tuple[Any, ...] = ()
    if options.score_mod is not None:
        captured = binding.score_mod(options.score_mod, q.dtype.itemsize).captured
    for value in *options, *captured:
        if getattr(value, "requires_grad", False):
            raise TypeError("an option requires grad, so q, k and v must be torch tensors too")
