"""A Problem as the record that kernels read."""

import math
from typing import Any

import numpy as np

from headwise.backends.cpu import abi, threads
from headwise.backends.cpu.abi import ABSENT, ARRAY, IDS, SPAN, Call, Scan, Test, operand
from headwise.backends.cpu.jit import disk_cache
from headwise.core import dropout
from headwise.core.arrays import Array, strides
from headwise.core.problem import Problem

_NO_MASK = Test.pack(SPAN, ABSENT, ABSENT)
_MIN_SCANNED_KEYS = 32  # with fewer, there is no tile to skip
_SCAN_JOB_ELEMENTS = 2**16


def describe(
    problem: Problem,
    alive: list[Any],
    block_rows: int,
    key_block: int,
    chosen: np.ndarray | None = None,
) -> bytes:
    """The packed Call. It points into arrays that are added to `alive`.

    The query heads of a group share tiles, unless the rows are `chosen` queries.
    """
    sizes, offset = problem.sizes, problem.offset
    tests = []
    for term in problem.terms:
        tests.append(Test.pack(SPAN, operand(term.start), operand(term.stop)))
        tests += [Test.pack(ARRAY, operand(x), _scan(x, problem, alive)) for x in term.arrays]
        tests += [Test.pack(IDS, operand(ours), operand(theirs)) for ours, theirs in term.ids]
    rate, kv_group, per_entry = problem.dropout, sizes.group, isinstance(offset, np.ndarray)
    first_seed, second_seed = dropout.seed_words(problem.seed) if rate else (0, 0)
    return Call.pack(
        abi.axes(sizes.lead),
        len(sizes.lead),
        sizes.heads,
        kv_group if chosen is None else 1,
        kv_group,
        sizes.n_q,
        sizes.n_k,
        sizes.d_k,
        sizes.d_v,
        kv_group * sizes.n_q if chosen is None else len(chosen),
        block_rows,
        key_block,
        0 if per_entry else offset,
        problem.scale,
        problem.softcap,
        dropout.threshold(rate) if rate else -1,
        dropout.gain(rate) if rate else 1.0,
        first_seed,
        second_seed,
        problem.origin[0],
        problem.origin[1],
        operand(problem.q),
        operand(problem.k),
        operand(problem.v),
        operand(offset) if per_entry else ABSENT,
        operand(chosen),
        operand(problem.bias),
        ABSENT if problem.bias is None else _scan(problem.bias, problem, alive),
        operand(problem.alibi),
        operand(problem.sinks),
        len(problem.terms) or 1,
        len(tests) or 1,
        b"".join(tests) or _NO_MASK,
    )


def _scan(array: Array, problem: Problem, alive: list[Any]) -> bytes:
    """Find each row's visible stretch once, for all the heads that share the row."""
    n_k, double = problem.sizes.n_k, problem.q.itemsize == 8
    if n_k < _MIN_SCANNED_KEYS:
        return ABSENT
    steps = strides(array)
    stored = [size if step else 1 for size, step in zip(array.shape, steps, strict=True)]
    *lead, heads, n_rows, n_columns = [1] * (3 - len(stored)) + stored
    extents = np.empty((*lead, heads, n_rows, 3), np.int32)
    alive.append(extents)
    total, job_rows = extents.size // 3, max(1, _SCAN_JOB_ELEMENTS // n_columns)
    scan = Scan.pack(
        abi.queue(math.ceil(total / job_rows)),
        abi.axes(tuple(lead)),
        len(lead),
        heads,
        n_rows,
        total,
        job_rows,
        n_columns,
        n_k,
        operand(array),
        operand(extents),
    )
    threads.run(disk_cache.kernel("scan", double), scan, threads.worth(4 * total * n_columns))
    return operand(extents)
