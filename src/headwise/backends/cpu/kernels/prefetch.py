"""Prefetching that is spread over the products.

A core can wait for only a few cache lines at once, so a burst of prefetches stalls it as loads do.
Routines queue the lines that they will soon need, and the GEMM issues a few at each register tile.

Decoding reads too much for a queue. It fetches its coming keys as a `Stream`.
"""

from ..abi import Operand, Struct, struct
from ..jit.pointers import at, prefetch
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


@struct
class Stream(Struct):
    """Runs of memory, all of one length, that are fetched in order."""

    cursor: int
    end: int  # of the current run
    gap: int  # from there to the start of the next
    table: int  # the address of the next run's address
    table_end: int  # the last entry is only a run to lead into
    run_bytes: int
    lead: int  # bytes from the cursor to where a line is first asked for


@inlined
def next_run(stream: Stream) -> None:
    """`end` is 0 after the last run."""
    starts = at(stream.rows.scalars.int64, stream.table)
    if starts.address < stream.table_end:
        stream.cursor, stream.end = starts[0], starts[0] + stream.run_bytes
        stream.gap, stream.table = starts[1] - stream.end, (starts + 1).address
    else:
        stream.cursor = stream.end = 0


@inlined
def take(stream: Stream, size: int) -> tuple[int, int]:
    """Where the caller should `fetch` the next `size` bytes.

    Bytes that reach a run's end are fetched here, and the caller gets an address that is cached.
    """
    cursor = stream.cursor
    if cursor + size < stream.end:
        stream.cursor, lead = cursor + size, cursor + stream.lead
        return cursor, lead + (stream.gap if lead >= stream.end else 0)
    while size > 0 and stream.end:
        for _ in range(min(size, stream.end - stream.cursor + CACHE_LINE - 1) // CACHE_LINE):
            prefetch(stream.cursor)
            stream.cursor, size = stream.cursor + CACHE_LINE, size - CACHE_LINE
        if stream.cursor < stream.end:
            break
        next_run(stream)
    return stream.address, stream.address


@inlined
def fetch(places: tuple[int, int], offset: int, size: int) -> None:
    """Each line is asked for twice, some way apart, which measures faster than asking once."""
    for line in range((size + CACHE_LINE - 1) // CACHE_LINE):
        prefetch(places[1] + offset + line * CACHE_LINE)
        prefetch(places[0] + offset + line * CACHE_LINE)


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
