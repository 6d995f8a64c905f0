"""Prefetching that is spread over the products.

A core can wait for only a few cache lines at once, so a burst of prefetches stalls it as loads do.
Routines queue the lines that they will soon need, and the GEMM issues a few at each register tile.

Decoding reads too much for a queue. It fetches its coming keys as `Streams`.
"""

from ..abi import Operand, Struct, struct
from ..jit.pointers import at, prefetch
from ..jit.routines import inlined, routine
from ..jit.structs import RowsField
from .operands import CACHE_LINE

CAPACITY = 2048  # a power of two
_MIN_RATE = 4
N_STREAMS = 4  # a CPU's own prefetcher follows each, and four measure faster than two or sixteen


@struct
class PrefetchQueue(Struct):
    """A ring buffer of addresses. Those that do not fit are dropped."""

    fetched: int
    queued: int
    rate: int  # lines per register tile
    lines: RowsField  # int64


@struct
class Streams(Struct):
    """Rows of memory that are fetched N_STREAMS at a time, each from its start to its end."""

    table: int  # the address of the current ones' addresses
    table_end: int
    offset: int
    row_bytes: int


@inlined
def advance(streams: Streams, owed: int) -> int:
    """Fetch about as many bytes as are owed. Returns how many still are."""
    while owed >= N_STREAMS * CACHE_LINE:
        rows, offset = at(streams.rows.scalars.int64, streams.table), streams.offset
        if rows.address >= streams.table_end:
            return 0
        for stream in range(N_STREAMS):
            prefetch(rows[stream] + offset)
        offset, owed = offset + CACHE_LINE, owed - N_STREAMS * CACHE_LINE
        if offset >= streams.row_bytes:
            streams.table, offset = (rows + N_STREAMS).address, 0
        streams.offset = offset
    return owed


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
