"""The steps of attention's forward pass: prefill or decode, and after split-K, combine."""

import math
from typing import Any

import numpy as np

from headwise.backends.cpu import isa, packing, schedule, threads
from headwise.backends.cpu.abi import ForwardArgs
from headwise.backends.cpu.operands import Buffer, address, operand
from headwise.backends.cpu.plan import Step, Workspace
from headwise.core import arrays
from headwise.core.problem import Problem


def attention_steps(
    problem: Problem, out: Any, stats: Any, workspace: Workspace, training: bool = False
) -> list[Step]:
    """The problem has rows. Any of its inputs and results may be a Buffer."""
    sizes, q = problem.sizes, problem.q
    args, referenced = ForwardArgs(), list[Any]([*problem.options])
    params = args.params
    packing.pack(params, problem, referenced)

    row_bounds = None if problem.sequences is None else problem.sequences.cu_q * sizes.group
    batch = sizes if row_bounds is None else schedule.as_padded(sizes, row_bounds)
    work, itemsize = schedule.work(batch), arrays.accumulation_bytes(q)
    n_threads = threads.worth(work)
    interleaved = 0 < params.k.head_step < params.k.row_step
    jobs = schedule.plan_forward(batch, isa.current(), itemsize, n_threads, training, interleaved)
    args.splits, params.job_heads, args.n_blocks = jobs.splits, jobs.job_heads, jobs.n_blocks
    params.block_rows, params.key_block = jobs.block_rows, jobs.key_block
    slow = schedule.is_slow(1, sizes, problem.terms, itemsize, n_threads)
    step = Step(jobs.kernel, arrays.dtype_name(q), args, work, slow)
    step.referenced = referenced
    for field, x in (params.q, q), (params.k, problem.k), (params.v, problem.v):
        if type(x) is Buffer:
            step.bind(field, x)
    if row_bounds is not None:
        _pack_sequences(step, problem, row_bounds, jobs.block_rows)
    args.n_jobs = args.n_blocks * (sizes.kv_heads // jobs.job_heads) * jobs.splits
    args.batch, args.batched_until = schedule.batch_jobs(args.n_jobs, n_threads)
    step.bind(args.out, out)
    step.bind(args.stats, stats)
    if jobs.splits == 1:
        return [step]

    partials = workspace.array((jobs.splits, *sizes.rows, sizes.d_v + 2), itemsize)
    args.split_step = partials.strides[0]
    step.bind(
        args.partials, partials._replace(shape=partials.shape[1:], strides=partials.strides[1:])
    )
    combined = ForwardArgs.from_buffer_copy(args)
    combined.n_jobs = math.prod(sizes.rows)
    combine = Step("combine", step.dtype, combined, jobs.splits * args.split_step)
    combine.places = step.places
    return [step, combine]


def _pack_sequences(step: Step, problem: Problem, row_bounds: np.ndarray, block_rows: int) -> None:
    """The sequences of a varlen call are batch entries that share the axis of the queries."""
    args: Any = step.args
    assert problem.sequences is not None
    params, pages = args.params, problem.sequences.pages
    blocks, table = schedule.varlen_blocks(row_bounds, block_rows), pages.table.copy()
    step.referenced += row_bounds, blocks, table
    args.blocks, args.n_blocks = address(blocks), len(blocks)
    params.row_stops = address(row_bounds[1:])
    params.page_size, params.pages = pages.size, operand(table[:, None, None])
    if problem.k.ndim == 3:  # a sequence's one page is numbered by its first key
        params.k.lead_steps[0], params.v.lead_steps[0] = params.k.row_step, params.v.row_step
