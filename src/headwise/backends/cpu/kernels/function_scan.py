"""Evaluates a custom mask once, for each query's range of keys and the table of its blocks.

A job is one row of the table, which starts as zeros.
"""

from typing import Any

from ..abi import BLOCK_KEYS, BLOCK_QUERIES, HIDES, MIXED, SHOWS, ZEROS, FunctionScanArgs
from ..jit.pointers import at, full
from ..jit.routines import inlined
from ..jit.simd import any_lane, where
from .functions import closure_at, run_function
from .jobs import is_cancelled, worker
from .operands import fill, locate
from .tiles import Tile, Workspace, allocate_workspace, lane_offset, place_tile, tile_at

ARGS = FunctionScanArgs


@inlined
def _allocate(args: FunctionScanArgs) -> Any:
    return allocate_workspace(args.params, 3, 0)  # tile.extra: each lane's start, stop and count


@inlined
def _scan_tile(args: FunctionScanArgs, work: Workspace, tile: Tile, table_row: int) -> None:
    params, rows, found = args.params, work.union, tile.extra.int32
    closure, blocks = closure_at(rows, args.closure), at(found.scalars, table_row)
    start, stop, count = full(found, params.n_k), full(found, 0), full(found, 0)
    for chunk in range((params.n_k + params.key_block - 1) // params.key_block):
        first = chunk * params.key_block
        end = min(first + params.key_block, params.n_k)
        fill(rows, end - first, 0.0)
        run_function(params, work, tile, closure, closure.value, first, end - first, rows)
        for block in range(first // BLOCK_KEYS, (end - 1) // BLOCK_KEYS + 1):
            low, high, before = block * BLOCK_KEYS, min((block + 1) * BLOCK_KEYS, end), count
            for key in range(low, high):
                shown = rows[key - first] == 0
                start = where(shown & (count == 0), key, start)
                stop, count = where(shown, key + 1, stop), where(shown, count + 1, count)
            flags = SHOWS if any_lane(count != before) else 0
            flags |= HIDES if any_lane(count != before + (high - low)) else 0
            blocks[block // 16] |= flags << block % 16 * 2
    found[0], found[1], found[2] = start, stop, count
    base = locate(params, args.extents, tile.entry, 0)
    for lane in range(tile.size):
        extent = at(found.scalars, base + lane_offset(tile, args.extents, lane))
        extent[0], extent[1] = found.scalars[lane], (found + 1).scalars[lane]
        extent[2] = ZEROS if (found + 2).scalars[lane] >= extent[1] - extent[0] else MIXED


@inlined
def _run_job(args: FunctionScanArgs, work: Workspace, job: int) -> None:
    params, tile = args.params, tile_at(work, 0)
    batch_head, block = divmod(job, (params.n_q + BLOCK_QUERIES - 1) // BLOCK_QUERIES)
    entry, head = divmod(batch_head, params.heads)
    table_row = locate(params, args.blocks, entry, head) + block * args.blocks.row_step
    query = block * BLOCK_QUERIES
    while query < min((block + 1) * BLOCK_QUERIES, params.n_q) and not is_cancelled(work):
        place_tile(params, tile, entry, head, query)
        _scan_tile(args, work, tile, table_row)
        query += tile.q.lanes


kernel = worker(_allocate, _run_job)
