"""Finds the visible range of each row of a boolean mask or a bias, so that tiles can be skipped.

A row of a dense causal, window or padding mask is described by that range, and is not read again.
"""

from math import inf

from ..abi import GAPS, MIXED, RUN_KEYS, ZEROS, Operand, ScanArgs
from ..jit.pointers import Rows, Scalars, at, on_stack
from ..jit.routines import routine
from ..jit.simd import any_lane
from ..jit.structs import draw_jobs
from .operands import locate, read_rows

ARGS = ScanArgs
_CHUNK_ROWS = 16


@routine
def _find(
    x: Operand, row: int, start: int, stop: int, value: float, equal: bool, chunk: Rows
) -> int:
    """The first column in [start, stop) that equals `value`, or that does not; or else `stop`."""
    n = chunk.lanes  # most rows of a bias differ at once, so start small
    while start < stop:
        n = min(2 * n, _CHUNK_ROWS * chunk.lanes, stop - start)
        read_rows(chunk, 0, x, row + start * x.column_step, 0, 1, n)
        alike = 0
        while (alike + 1) * chunk.lanes <= n and not any_lane(
            chunk[alike] == value if equal else chunk[alike] != value
        ):
            alike += 1
        for i in range(alike * chunk.lanes, n):
            if (chunk.scalars[i] == value) == equal:
                return start + i
        start += n
    return stop


@routine
def _last_visible(x: Operand, row: int, start: int, stop: int, chunk: Rows) -> int:
    """One past the last visible column. Column `start` is known to be visible."""
    while True:
        first = max(start, stop - 2 * chunk.lanes)  # what `_find` reads at once
        if _find(x, row, first, stop, -inf, False, chunk) < stop:
            while chunk.scalars[stop - 1 - first] == -inf:
                stop -= 1
            return stop
        stop = first


@routine
def _write_runs(x: Operand, row: int, n: int, runs: Scalars, n_runs: int, chunk: Rows) -> None:
    visible = nonzero = -1
    for run in range(n_runs):
        if visible < run * RUN_KEYS:
            visible = _find(x, row, run * RUN_KEYS, n, -inf, False, chunk)
        if nonzero < run * RUN_KEYS:
            nonzero = _find(x, row, run * RUN_KEYS, n, 0.0, False, chunk)
        runs[2 * run], runs[2 * run + 1] = visible, nonzero


def kernel(args: ScanArgs) -> None:
    x, n, chunk = args.array, args.n_columns, on_stack(args.rows, _CHUNK_ROWS)
    job = draw_jobs(args, 1)
    while job < args.n_jobs:
        for index in range(job * args.job_rows, min((job + 1) * args.job_rows, args.total_rows)):
            batch_head, query = divmod(index, args.n_rows)
            entry, head = divmod(batch_head, args.heads)
            row = locate(args, x, entry, head) + query * x.row_step
            start = _find(x, row, 0, n, -inf, False, chunk)
            stop = zeros_end = _find(x, row, start, n, 0.0, False, chunk)
            if _find(x, row, stop, n, -inf, False, chunk) < n:
                stop = _last_visible(x, row, start, n, chunk)
            spread = args.n_k if n == 1 else 1  # one column stands for every key
            extent = at(chunk.scalars.int32, args.extents.address) + (3 + 2 * args.n_runs) * index
            extent[0], extent[1] = start * spread, stop * spread
            extent[2] = ZEROS if stop == zeros_end else MIXED
            if args.n_runs and _find(x, row, zeros_end, stop, -inf, True, chunk) < stop:
                extent[2] = GAPS
                _write_runs(x, row, n, extent + 3, args.n_runs, chunk)
        job = draw_jobs(args, 1)
