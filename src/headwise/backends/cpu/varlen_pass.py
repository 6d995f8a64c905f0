"""Forward for sequences that differ in their numbers of queries and keys, read where they lie.

Each sequence has tiles and key positions of its own, so it gets the bits that it would get alone.
"""

import numpy as np

from headwise.backends.cpu import isa, schedule
from headwise.backends.cpu.abi import split_start
from headwise.backends.cpu.attention_steps import attention_steps
from headwise.backends.cpu.plan import Plan, Workspace
from headwise.core import arrays
from headwise.core.arrays import Array
from headwise.core.pages import ranges
from headwise.core.problem import Problem

# Split-K gives every sequence of a launch as many splits as the longest has. So sequences share
# one only if their numbers of keys lie between the same two of these.
_KEY_LIMITS = [split_start(splits) for splits in (8, 32, 128)]


def is_one_launch(problem: Problem) -> bool:
    assert problem.sequences is not None
    return len(_launches(problem)) == 1 and problem.sequences.cu_q[-1] == problem.sizes.n_q


def forward(problem: Problem, out: Array, stats: Array) -> None:
    sequences = problem.sequences
    assert sequences is not None
    starts, end = sequences.cu_q[:-1], int(sequences.cu_q[-1])
    out[:, end:], stats[:, end:, 0], stats[:, end:, 1] = 0, -np.inf, 0
    for counts in _launches(problem):
        queries = arrays.like(ranges(starts, starts + counts)[1], out)
        chosen = sequences._replace(cu_q=np.concatenate([[0], counts.cumsum()]))
        part, workspace = problem.of_sequences(problem.q[:, queries], chosen), Workspace()
        results = [arrays.empty(x, (*part.sizes.rows, x.shape[-1]), x.dtype) for x in (out, stats)]
        Plan(attention_steps(part, results[0], results[1], workspace), workspace.size).run()
        out[:, queries], stats[:, queries] = results


def _launches(problem: Problem) -> list[np.ndarray]:
    """Each launch's number of queries in every sequence: a sequence is run as it would be alone."""
    assert problem.sequences is not None
    counts, row_limits = np.diff(problem.sequences.cu_q), schedule.row_limits(isa.current())
    kernels = np.searchsorted(row_limits, counts * problem.sizes.group)
    lengths = np.searchsorted(_KEY_LIMITS, problem.sequences.pages.stops)
    kinds = kernels + 4 * np.where(kernels < len(row_limits), lengths, 0)
    present = set(kinds[counts > 0].tolist()) if problem.sizes.heads else ()
    return [np.where(kinds == kind, counts, 0) for kind in present]
