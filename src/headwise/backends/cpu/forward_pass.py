"""Forward: allocate the results, and run the plan. A repeated call reuses an earlier one's."""

import sys
from typing import Any, NamedTuple

import numpy as np

from headwise.backends.cpu import plan, varlen_pass
from headwise.backends.cpu.attention_steps import attention_steps
from headwise.backends.cpu.operands import Buffer, address
from headwise.backends.cpu.plan import Plan, Workspace
from headwise.backends.cpu.user_functions import closures
from headwise.core import arrays
from headwise.core.arrays import Array, checked_address
from headwise.core.options import Options
from headwise.core.pages import Sequences
from headwise.core.problem import Problem, build, build_varlen


class _Call(NamedTuple):
    """A validated call whose output alone is wanted. Its slots are q, k, v and the output."""

    plan: Plan | None  # None if it takes none, or several
    extents: tuple[int, ...]  # of q, k and v
    out_shape: tuple[int, ...]
    out_is_like_q: bool
    referenced: list[Any]


def attention(
    q: Array, k: Array, v: Array, options: Options, sequences: Sequences | None = None
) -> Array:
    if (plain := plan.options_key(options)) is None:
        return forward(_validated(q, k, v, options, sequences), with_stats=False)[0]
    in_numpy = isinstance(q, np.ndarray)
    if in_numpy:
        strides = q.strides, k.strides, v.strides
    else:
        strides = q.stride(), k.stride(), v.stride()
    layouts = q.shape, k.shape, v.shape, strides, q.dtype, k.dtype, v.dtype
    key = plan.key(layouts, plain, sequences and sequences.key())
    call = plan.cached(key, _plan_call, q, k, v, options, sequences)
    if call.plan is None:
        return forward(_validated(q, k, v, options, sequences), with_stats=False)[0]
    if call.out_is_like_q:
        out = (np if in_numpy else sys.modules["torch"]).empty_like(q)
    else:
        out = _empty_output(q, call.out_shape, sequences)
    q_extent, k_extent, v_extent = call.extents
    find: Any = address if in_numpy else checked_address
    out_address = address(out) if in_numpy else out.data_ptr()
    call.plan.run(find(q, q_extent), find(k, k_extent), find(v, v_extent), out_address)
    return out if call.out_is_like_q else arrays.cast(out, q.dtype)


def forward(
    problem: Problem, *, wide: bool = False, with_stats: bool = True
) -> tuple[Array, Array]:
    sizes, q = problem.sizes, problem.q
    out = _empty_output(q, sizes.out, problem.sequences)
    stats = None
    if with_stats or problem.sequences:
        stats = arrays.empty(q, (*sizes.rows, 2), out.dtype)
    if problem.sequences:
        varlen_pass.forward(problem, out, stats)
    elif 0 not in sizes.rows:
        workspace = Workspace()
        steps: Any = attention_steps(problem, out, stats, workspace, training=wide)
        Plan(steps, workspace.size).run()
        closures.check_score_mod(steps[0].args.params, problem)
    return out if wide else arrays.cast(out, q.dtype), stats


def _validated(
    q: Array, k: Array, v: Array, options: Options, sequences: Sequences | None
) -> Problem:
    if sequences is None:
        return build(q, k, v, options)
    return build_varlen(q, k, v, options, sequences)


def _empty_output(q: Array, shape: tuple[int, ...], sequences: Sequences | None) -> Array:
    empty = arrays.empty_heads if sequences is None else arrays.empty_tokens_first
    return empty(q, shape, arrays.accumulation_dtype(q))


def _plan_call(
    q: Array, k: Array, v: Array, options: Options, sequences: Sequences | None
) -> _Call:
    problem = _validated(q, k, v, options, sequences)
    if 0 in problem.sizes.rows or (sequences and not varlen_pass.is_one_launch(problem)):
        return _Call(None, (), (), False, [])
    out, workspace = _empty_output(q, problem.sizes.out, sequences), Workspace()
    buffers = [
        Buffer.like(x, slot) for slot, x in enumerate((problem.q, problem.k, problem.v, out), 1)
    ]
    planned = problem._replace(q=buffers[0], k=buffers[1], v=buffers[2])
    steps = attention_steps(planned, buffers[3], None, workspace)
    extents = tuple([arrays.extent(x.shape, arrays.strides(x)) for x in (q, k, v)])
    like_q = (out.dtype, out.shape, arrays.strides(out)) == (q.dtype, q.shape, arrays.strides(q))
    made = Plan(steps, workspace.size)
    return _Call(made, extents, problem.sizes.out, like_q, made.referenced)
