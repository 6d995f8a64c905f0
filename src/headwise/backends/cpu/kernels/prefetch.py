"""Prefetching that is spread over the products.

A core can wait for only a few cache lines at once, so a burst of prefetches stalls it as loads do.
Routines queue the lines that they will soon need, and the GEMM issues a few at each register tile.
"""

from ..abi import Operand, Struct, struct
from ..jit.pointers import prefetch
from ..jit.routines import inlined, routine
from ..jit.structs import RowsField
from .operands import CACHE_LINE

CAPACITY = 2048  # a power of two
_MIN_RATE = 4


@struct
class PrefetchQueue(Struct):
    """A ring buffer of addresses. Those that do not fit are dropped."""

    fetched: int
    queued: int
    rate: int  # lines per register tile
    lines: RowsField  # int64


@routine
def enqueue_rows(
    prefetches: PrefetchQueue, x: Operand, address: int, rows: int, columns: int
) -> None:
    """Queue that many rows of `x`, from `address` on."""
    if not 0 < x.column_step <= 8:
        return
    span = columns * x.column_step + (CACHE_LINE - 1 if (address | x.row_step) % CACHE_LINE else 0)
    per_row, queued = (span + CACHE_LINE - 1) // CACHE_LINE, prefetches.queued
    lines = prefetches.lines.scalars.int64
    for row in range(rows if x.row_step else min(rows, 1)):
        if queued + per_row - prefetches.fetched <= CAPACITY:
            for line in range(per_row):
                lines[(queued + line) & (CAPACITY - 1)] = (
                    address + row * x.row_step + line * CACHE_LINE
                )
            queued += per_row
    prefetches.queued, prefetches.rate = queued, _MIN_RATE + (queued - prefetches.fetched) // 32


@inlined
def issue_prefetches(prefetches: PrefetchQueue) -> None:
    first, lines = prefetches.fetched, prefetches.lines.scalars.int64
    prefetches.fetched = last = min(first + prefetches.rate, prefetches.queued)
    for i in range(first, last):
        prefetch(lines[i & (CAPACITY - 1)])
