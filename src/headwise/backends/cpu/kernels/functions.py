"""Calling the routine that a user's function was compiled to, once for each tile."""

from typing import Any

from ..abi import BLOCK_KEYS, BLOCK_QUERIES, Closure, Operand, Params
from ..jit.pointers import Rows, at, call_address
from ..jit.routines import inlined, routine
from ..jit.structs import struct_at
from .operands import locate
from .tiles import Tile, Workspace

closure_at = struct_at(Closure)


@routine
def run_function(
    params: Params,
    work: Workspace,
    tile: Tile,
    closure: Any,
    address: int,
    key: int,
    n: int,
    rows: Rows,
) -> None:
    """The words are `expressions.PARAMETERS`. A score_mod keeps the raw scores in work.term."""
    call_address(
        address,
        (
            closure.address,
            rows.lanes,
            params.group,
            tile.entry,
            tile.offset,
            tile.size,
            tile.heads.address,
            tile.queries.address,
            key,
            n,
            rows.address,
            work.additive.address,
            work.term.address,
            work.buffers,
            work.job,
        ),
    )


@inlined
def differentiate_score_mod(
    params: Params, work: Workspace, tile: Tile, key: int, n: int, rows: Rows
) -> None:
    """Take gradients, or tangents, through the score_mod of the tile that was scored last."""
    if params.score_mod:
        closure = closure_at(rows, params.score_mod)
        run_function(params, work, tile, closure, closure.derivative, key, n, rows)


@routine
def block_flags(params: Params, tile: Tile, blocks: Operand, key: int, n: int) -> int:
    """SHOWS and HIDES, as a custom mask's table has them for any block that the tile meets."""
    base, heads, flags = locate(params, blocks, tile.entry, 0), tile.heads.scalars.int32, 0
    last_row = 0
    for lane in range(tile.size):
        query_block = tile.queries.scalars.int32[lane] // BLOCK_QUERIES
        row = base + heads[lane] * blocks.head_step + query_block * blocks.row_step
        if row != last_row:
            for block in range(key // BLOCK_KEYS, (key + n - 1) // BLOCK_KEYS + 1):
                flags |= at(heads, row)[block // 16] >> block % 16 * 2 & 3
        last_row = row
    return flags
