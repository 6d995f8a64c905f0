"""Calling the routine that a user's function was compiled to, once for each tile."""

from typing import Any

from ..abi import BLOCK_KEYS, BLOCK_QUERIES, Closure, Operand, Params
from ..jit.pointers import Rows, at, call_address
from ..jit.routines import inlined, separate
from ..jit.structs import struct_at
from .operands import locate
from .tiles import Tile, Workspace

closure_at = struct_at(Closure)

_QUERY_BITS, _KEY_BITS = BLOCK_QUERIES.bit_length() - 1, BLOCK_KEYS.bit_length() - 1
_EACH_BLOCK = 0x55555555  # the lower of each block's two bits


@separate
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


@separate
def next_flagged(
    params: Params, tile: Tile, blocks: Operand, flag: int, key: int, stop: int
) -> int:
    """The first key from `key` on whose block of a custom mask SHOWS, or HIDES, a key for some
    lane; or else `stop`."""
    heads, queries = tile.heads.scalars.int32, tile.queries.scalars.int32
    base, last_row = locate(params, blocks, tile.entry, 0), -1
    for lane in range(tile.size):
        row = heads[lane] * blocks.head_step + (queries[lane] >> _QUERY_BITS) * blocks.row_step
        block = key >> _KEY_BITS
        while row != last_row and block << _KEY_BITS < stop:
            flags = (at(heads, base + row)[block >> 4] & flag * _EACH_BLOCK) >> 2 * (block & 15)
            if flags & flag:
                stop = max(key, block << _KEY_BITS)
                break
            block = block + 1 if flags else (block | 15) + 1
        last_row = row
    return stop
