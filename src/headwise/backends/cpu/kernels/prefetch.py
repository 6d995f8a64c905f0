"""Prefetching that is spread over the products.

A core can wait for only a few cache lines at once, so a burst of prefetches stalls it as loads do.
Routines list the lines that they will soon need, and a product fetches a few at each register tile.
"""

from headwise.backends.cpu.abi import Operand, Record
from headwise.backends.cpu.jit.pointers import prefetch
from headwise.backends.cpu.jit.routines import inlined, routine
from headwise.backends.cpu.jit.structs import RowsField
from headwise.backends.cpu.kernels.operands import CACHE_LINE

CAPACITY = 2048  # a power of two
_LEAST_PACE = 4


class Wishes(Record):
    """A ring of addresses. Those that do not fit are dropped."""

    fetched: int
    listed: int
    pace: int  # lines to a register tile
    lines: RowsField  # int64


@routine
def wish(wishes: Wishes, x: Operand, address: int, rows: int, columns: int) -> None:
    """List that many rows of `x`, from `address` on."""
    if not 0 < x.column_step <= 8:
        return
    span = columns * x.column_step + (CACHE_LINE - 1 if (address | x.row_step) % CACHE_LINE else 0)
    per_row, listed = (span + CACHE_LINE - 1) // CACHE_LINE, wishes.listed
    lines = wishes.lines.scalars.int64
    for row in range(rows if x.row_step else min(rows, 1)):
        if listed + per_row - wishes.fetched <= CAPACITY:
            for line in range(per_row):
                lines[(listed + line) & (CAPACITY - 1)] = (
                    address + row * x.row_step + line * CACHE_LINE
                )
            listed += per_row
    wishes.listed, wishes.pace = listed, _LEAST_PACE + (listed - wishes.fetched) // 32


@inlined
def fetch_some(wishes: Wishes) -> None:
    first, lines = wishes.fetched, wishes.lines.scalars.int64
    wishes.fetched = last = min(first + wishes.pace, wishes.listed)
    for i in range(first, last):
        prefetch(lines[i & (CAPACITY - 1)])
