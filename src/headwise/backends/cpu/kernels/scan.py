"""Finds the visible range of each row of a boolean mask or a bias, so that tiles can be skipped.

A row of a dense causal, window or padding mask is described by that range, and is not read again.
"""

from math import inf

from ..abi import Operand, ScanArgs
from ..jit.pointers import Rows, at, on_stack
from ..jit.routines import routine
from ..jit.simd import any_lane
from ..jit.structs import draw_job
from .operands import locate, read_rows

ARGS = ScanArgs
_CHUNK_ROWS = 16


@routine
def _first_unlike(x: Operand, row: int, start: int, stop: int, value: float, chunk: Rows) -> int:
    """The first column in [start, stop) that does not hold `value`, or else `stop`."""
    n = chunk.lanes  # most rows of a bias differ at once, so start small
    while start < stop:
        n = min(2 * n, _CHUNK_ROWS * chunk.lanes, stop - start)
        read_rows(chunk, 0, x, row + start * x.column_step, 0, 1, n)
        alike = 0
        while (alike + 1) * chunk.lanes <= n and not any_lane(chunk[alike] != value):
            alike += 1
        for i in range(alike * chunk.lanes, n):
            if chunk.scalars[i] != value:
                return start + i
        start += n
    return stop


@routine
def _last_visible(x: Operand, row: int, start: int, stop: int, chunk: Rows) -> int:
    """One past the last visible column. Column `start` is known to be visible."""
    while True:
        first = max(start, stop - 2 * chunk.lanes)  # what `_first_unlike` reads at once
        if _first_unlike(x, row, first, stop, -inf, chunk) < stop:
            while chunk.scalars[stop - 1 - first] == -inf:
                stop -= 1
            return stop
        stop = first


def kernel(args: ScanArgs) -> None:
    x, n, chunk = args.array, args.n_columns, on_stack(args.rows, _CHUNK_ROWS)
    job = draw_job(args)
    while job < args.n_jobs:
        for index in range(job * args.job_rows, min((job + 1) * args.job_rows, args.total_rows)):
            batch_head, query = divmod(index, args.n_rows)
            entry, head = divmod(batch_head, args.heads)
            row = locate(args, x, entry, head) + query * x.row_step
            start = _first_unlike(x, row, 0, n, -inf, chunk)
            stop = zeros_end = _first_unlike(x, row, start, n, 0.0, chunk)
            if _first_unlike(x, row, stop, n, -inf, chunk) < n:
                stop = _last_visible(x, row, start, n, chunk)
            spread = args.n_k if n == 1 else 1  # one column stands for every key
            extent = at(chunk.scalars.int32, args.extents.address) + 3 * index
            extent[0], extent[1], extent[2] = start * spread, stop * spread, stop == zeros_end
        job = draw_job(args)
