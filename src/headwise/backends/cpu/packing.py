"""A Problem as the `Params` that kernels read. What they point to is added to `alive`."""

import ctypes
import math
from typing import Any

import numpy as np

from headwise.backends.cpu import threads
from headwise.backends.cpu.abi import (
    ARRAY,
    IDS,
    RUN_KEYS,
    SPAN,
    DropoutParams,
    MaskTest,
    Params,
    ScanArgs,
)
from headwise.backends.cpu.jit import disk_cache
from headwise.backends.cpu.operands import operand
from headwise.backends.cpu.user_functions import closures, custom_masks
from headwise.core import dropout
from headwise.core.arrays import Array, dtype_name, strides
from headwise.core.options import SCORE_OPTIONS
from headwise.core.problem import Problem
from headwise.core.spans import Term

_NO_MASK = (MaskTest * 1)(MaskTest(SPAN))
_MIN_SCANNED_KEYS = 32  # with fewer, there is no tile to skip
_SCAN_JOB_ELEMENTS = 2**16
_SLOW_SCAN = 2**28  # elements


def pack(params: Params, problem: Problem, alive: list[Any], chosen: Any = None) -> None:
    """The query heads of a GQA group share tiles, unless the rows are `chosen` queries."""
    sizes, options = problem.sizes, problem.options
    params.lead, params.n_lead, params.heads = sizes.lead[::-1], len(sizes.lead), sizes.heads
    params.n_q, params.n_k, params.d_k, params.d_v = sizes.n_q, sizes.n_k, sizes.d_k, sizes.d_v
    params.kv_group = params.group = sizes.group
    params.n_rows, params.job_heads = sizes.group * sizes.n_q, 1
    if chosen is not None:
        params.group, params.n_rows, params.chosen = 1, len(chosen), operand(chosen)
    params.q, params.k, params.v = operand(problem.q), operand(problem.k), operand(problem.v)
    if isinstance(options.offset, np.ndarray):
        params.offsets = operand(options.offset)
    else:
        params.offset = options.offset
    for name, option in SCORE_OPTIONS.items():
        if (value := getattr(options, name)) is not None:
            setattr(params.options, name, operand(value) if option.is_array else value)
    params.dropout.threshold = -1
    if rate := options.dropout:
        seeds = dropout.seed_words(options.seed)
        params.dropout = DropoutParams(
            dropout.threshold(rate), dropout.keep_scale(rate), *seeds, *problem.origin
        )
    if options.bias is not None:
        params.bias_extents = operand(scan(options.bias, sizes.n_k, problem.q, alive))
    if options.score_mod is not None:
        closures.pack_score_mod(params, options.score_mod, problem.q, alive)
    pack_mask(params, problem.terms, problem.q, alive)


def pack_mask(params: Params, terms: tuple[Term, ...], q: Array, alive: list[Any]) -> None:
    tests = []
    for term in terms:
        tests.append(MaskTest(SPAN, operand(term.start), operand(term.stop)))
        for x in term.arrays:
            tests.append(MaskTest(ARRAY, operand(x), operand(scan(x, params.n_k, q, alive))))
        for ours, theirs in term.ids:
            alive.append(np.sort(theirs.astype(np.int64) * params.n_k + np.arange(params.n_k)))
            tests.append(MaskTest(IDS, operand(ours), operand(theirs), operand(alive[-1])))
        tests += [custom_masks.pack(params, function, q, alive) for function in term.functions]
    packed = (MaskTest * len(tests))(*tests) if tests else _NO_MASK
    for term in terms:
        term.map(alive.append)
    alive.append(packed)
    params.n_terms, params.n_tests = len(terms) or 1, len(packed)
    params.tests = ctypes.addressof(packed)


def scan(array: Array, n_k: int, q: Array, alive: list[Any]) -> np.ndarray | None:
    """Find each row's range of visible keys once, for all the heads that share the row."""
    # bfloat16 products pair the keys from the first visible one, however many follow it.
    if n_k < _MIN_SCANNED_KEYS and dtype_name(q) != "bfloat16":
        return None
    stored = [size if step else 1 for size, step in zip(array.shape, strides(array), strict=True)]
    *lead, heads, n_rows, n_columns = [1] * (3 - len(stored)) + stored
    n_runs = math.ceil(n_k / RUN_KEYS) if n_rows == 1 and n_columns > 1 else 0
    extents = np.empty((*lead, heads, n_rows, 3 + 2 * n_runs), np.int32)
    alive.append(extents)
    total, job_rows = math.prod(extents.shape[:-1]), max(1, _SCAN_JOB_ELEMENTS // n_columns)
    args = ScanArgs(array=operand(array), extents=operand(extents), n_k=n_k, n_columns=n_columns)
    args.lead, args.n_lead, args.heads, args.n_rows = tuple(lead[::-1]), len(lead), heads, n_rows
    args.n_jobs, args.job_rows, args.total_rows = math.ceil(total / job_rows), job_rows, total
    args.n_runs, elements = n_runs, total * n_columns
    n_threads = threads.worth(4 * elements)
    threads.run(disk_cache.load("scan", q), args, n_threads, elements > n_threads * _SLOW_SCAN)
    return extents
