"""Forward for sequences that differ in their numbers of queries and keys, read where they lie.

Each sequence has tiles and key positions of its own, so it gets the bits that it would get alone.
"""

from typing import Any

import numpy as np

from headwise.backends.cpu import forward_pass, isa, packing, schedule
from headwise.backends.cpu.abi import ForwardArgs
from headwise.backends.cpu.operands import address, operand
from headwise.core import arrays, spans
from headwise.core.arrays import HOST, Array
from headwise.core.options import Options, validate
from headwise.core.pages import Pages, ranges
from headwise.core.problem import Problem
from headwise.core.sizes import measure


def forward(
    q: Array,
    k: Array,
    v: Array,
    cu_q: np.ndarray,
    pages: Pages,
    window: tuple[int, int],
    options: Options,
) -> tuple[Array, Array]:
    """(out, stats), as `Backend.forward` gives them for q of (heads, total queries, d_k).

    Args:
        k, v: (pages, kv_heads, page size, head size). Or without the first axis, and then each
            sequence has one page, numbered by its first key.
        cu_q: The sequences' checked boundaries in q. Queries past the last see no key.
        window: How far a query sees to each side, aligned bottom-right in its sequence.
        options: Those that take a batch axis have one entry for each sequence.
    """
    sizes = measure(q.shape, k.shape[-3:], v.shape[-3:])
    counts, dtype = np.diff(cu_q), arrays.accumulation_dtype(q)
    options = validate(options, spans.Frame((len(counts), sizes.heads, 1, 1), 0, HOST), q)
    problem = Problem(sizes, q, k, v, (), options)
    out = arrays.empty_tokens_first(q, sizes.out, dtype)
    stats = arrays.empty(q, (*sizes.rows, 2), dtype)
    if (end := int(cu_q[-1])) < sizes.n_q:
        out[:, end:], stats[:, end:, 0], stats[:, end:, 1] = 0, -np.inf, 0
    # Sequences that alone would take another kernel, or split-K, get a launch of their own.
    kinds = np.searchsorted(schedule.row_limits(isa.current()), counts * sizes.group)
    present = set(kinds[counts > 0].tolist()) if sizes.heads else ()
    for kind in present:
        if len(present) == 1 and end == sizes.n_q:
            _launch(problem, counts, pages, window, out, stats)
            break
        own = np.where(kinds == kind, counts, 0)
        queries = arrays.like(ranges(cu_q[:-1], cu_q[:-1] + own)[1], q)
        part = problem._replace(sizes=sizes._replace(n_q=len(queries)), q=q[:, queries])
        results = [arrays.empty(q, (*part.sizes.rows, n), dtype) for n in (sizes.d_v, 2)]
        _launch(part, own, pages, window, *results)
        out[:, queries], stats[:, queries] = results
    return arrays.cast(out, q.dtype), stats


def _launch(
    problem: Problem,
    counts: np.ndarray,
    pages: Pages,
    window: tuple[int, int],
    out: Array,
    stats: Array,
) -> None:
    """The sequences are batch entries that share the axis of the queries."""
    sizes = problem.sizes._replace(n_k=int(pages.stops[counts > 0].max()))
    cu_q = np.concatenate([[0], counts.cumsum()])
    frame = spans.Frame(sizes.scores, 0, HOST)
    term = spans.intersect(
        [spans.in_sequences(cu_q, pages.starts, pages.stops, window, frame)], frame
    )
    offsets, row_bounds = (pages.stops - cu_q[1:]).reshape(-1, 1, 1, 1), cu_q * sizes.group
    args, alive = ForwardArgs(out=operand(out), stats=operand(stats)), list[Any]()
    params = args.params
    packing.pack(
        params, problem._replace(sizes=sizes, terms=(term,)).with_options(offset=offsets), alive
    )
    params.page_size, params.pages = pages.size, operand(pages.table[:, None, None])
    params.row_stops = address(row_bounds[1:])
    if problem.k.ndim == 3:
        params.k.lead_steps[0], params.v.lead_steps[0] = params.k.row_step, params.v.row_step
    launch = forward_pass.plan_jobs(args, sizes, (term,), problem.q, alive, row_bounds=row_bounds)
    launch.start(args, problem.q)
