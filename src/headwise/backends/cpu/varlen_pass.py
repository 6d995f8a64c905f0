"""Forward for sequences that differ in their numbers of queries and keys, read where they lie.

Each sequence has tiles and key positions of its own, so it gets the bits that it would get alone.
"""

from typing import Any

import numpy as np

from headwise.backends.cpu import forward_pass, isa, launch_cache, packing, schedule, threads
from headwise.backends.cpu.abi import ForwardArgs
from headwise.backends.cpu.forward_pass import Launch
from headwise.backends.cpu.operands import address, operand
from headwise.core import arrays, spans
from headwise.core.arrays import HOST, Array
from headwise.core.options import Options, validate
from headwise.core.pages import Pages, ranges
from headwise.core.problem import Problem
from headwise.core.sizes import measure

_MAX_LAUNCHES = 4

# A model's layers make the same call on other arrays, so a step's first layer plans for the rest.
_launches: dict[Any, Launch] = {}


def attention(
    q: Array,
    k: Array,
    v: Array,
    cu_q: np.ndarray,
    pages: Pages,
    window: tuple[int, int],
    options: Options,
) -> Array:
    """The output of `forward` alone."""
    if (plain := launch_cache.options_key(options)) is None:
        return forward(q, k, v, cu_q, pages, window, options)[0]
    layouts = [(x.shape, x.stride()) for x in (q, k, v)]
    tables = [x.tobytes() for x in (cu_q, pages.table, pages.starts, pages.stops)]
    kernels = q.dtype, isa.current().name, isa.bfloat16_mode(), threads.available()
    launch = _launches.get(key := (*layouts, *tables, *kernels, window, plain))
    if launch is None:
        problem, counts = _validated(q, k, v, cu_q, options), np.diff(cu_q)
        if len(_by_kernel(problem, counts)) != 1 or cu_q[-1] < problem.sizes.n_q:
            return forward(q, k, v, cu_q, pages, window, options)[0]
    sizes = problem.sizes if launch is None else launch.sizes
    out = arrays.empty_tokens_first(q, sizes.out, arrays.accumulation_dtype(q))
    if launch is None:
        if len(_launches) >= _MAX_LAUNCHES:
            _launches.clear()
        launch = _launches[key] = _plan(problem, counts, pages, window, out, None)
    launch.run(q, k, v, out)
    return arrays.cast(out, q.dtype)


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
    problem, dtype = _validated(q, k, v, cu_q, options), arrays.accumulation_dtype(q)
    sizes, end = problem.sizes, int(cu_q[-1])
    out = arrays.empty_tokens_first(q, sizes.out, dtype)
    stats = arrays.empty(q, (*sizes.rows, 2), dtype)
    out[:, end:], stats[:, end:, 0], stats[:, end:, 1] = 0, -np.inf, 0
    for counts in _by_kernel(problem, np.diff(cu_q)):
        queries = arrays.like(ranges(cu_q[:-1], cu_q[:-1] + counts)[1], q)
        part = problem._replace(sizes=sizes._replace(n_q=len(queries)), q=q[:, queries])
        results = [arrays.empty(q, (*part.sizes.rows, n), dtype) for n in (sizes.d_v, 2)]
        _plan(part, counts, pages, window, *results).run(part.q, k, v, results[0])
        out[:, queries], stats[:, queries] = results
    return arrays.cast(out, q.dtype), stats


def _validated(q: Array, k: Array, v: Array, cu_q: np.ndarray, options: Options) -> Problem:
    sizes = measure(q.shape, k.shape[-3:], v.shape[-3:])
    frame = spans.Frame((len(cu_q) - 1, sizes.heads, 1, 1), 0, HOST)
    return Problem(sizes, q, k, v, (), validate(options, frame, q))


def _by_kernel(problem: Problem, counts: np.ndarray) -> list[np.ndarray]:
    """Each launch's number of queries in every sequence: a sequence is run as it would be alone."""
    kinds = np.searchsorted(schedule.row_limits(isa.current()), counts * problem.sizes.group)
    present = set(kinds[counts > 0].tolist()) if problem.sizes.heads else ()
    return [np.where(kinds == kind, counts, 0) for kind in present]


def _plan(
    problem: Problem,
    counts: np.ndarray,
    pages: Pages,
    window: tuple[int, int],
    out: Array,
    stats: Array | None,
) -> Launch:
    """The sequences are batch entries that share the axis of the queries."""
    sizes = problem.sizes._replace(n_k=int(pages.stops[counts > 0].max()))
    cu_q = np.concatenate([[0], counts.cumsum()])
    frame = spans.Frame(sizes.scores, 0, HOST)
    term = spans.intersect(
        [spans.in_sequences(cu_q, pages.starts, pages.stops, window, frame)], frame
    )
    offsets, row_bounds = (pages.stops - cu_q[1:]).reshape(-1, 1, 1, 1), cu_q * sizes.group
    args = ForwardArgs(out=operand(out), stats=operand(stats))
    alive: list[Any] = [offsets, row_bounds, pages.table]
    params = args.params
    packing.pack(
        params, problem._replace(sizes=sizes, terms=(term,)).with_options(offset=offsets), alive
    )
    params.page_size, params.pages = pages.size, operand(pages.table[:, None, None])
    params.row_stops = address(row_bounds[1:])
    if problem.k.ndim == 3:
        params.k.lead_steps[0], params.v.lead_steps[0] = params.k.row_step, params.v.row_step
    return forward_pass.plan_jobs(args, sizes, (term,), problem.q, alive, row_bounds=row_bounds)
