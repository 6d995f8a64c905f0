"""Where the rows of K and V lie: evenly spaced, or in pages that a table lists."""

from ..abi import Operand, Params
from ..isa import ISAS
from ..jit.pointers import Rows, Scalars, at
from ..jit.routines import inlined, routine
from .operands import locate, read_rows
from .prefetch import enqueue_rows
from .tiles import Tile, Workspace, tile_at

LIST_SIZE = max(isa.key_block for isa in ISAS.values()) + 3  # `list_keys` writes four at a time


@routine
def locate_keys(
    params: Params, x: Operand, entry: int, head: int, key: int, n: int
) -> tuple[int, int]:
    """The address of a query head's key, and how many of `n` follow it `x.row_step` apart."""
    if not params.page_size:
        return locate(params, x, entry, head // params.kv_group) + key * x.row_step, n
    index = key // params.page_size
    page = at(params.rows.scalars.int64, locate(params, params.pages, entry, 0))[index]
    slot = key - index * params.page_size
    first = x.address + page * x.lead_steps[0] + head // params.kv_group * x.head_step
    return first + slot * x.row_step, min(n, params.page_size - slot)


@inlined
def key_run(params: Params, tile: Tile, x: Operand, key: int, n: int) -> tuple[int, int]:
    return locate_keys(params, x, tile.entry, tile.first_head, key, n)


@routine
def list_keys(
    params: Params, to: Scalars, x: Operand, entry: int, head: int, key: int, n: int
) -> None:
    """Write the address of each of `n` rows."""
    for j in range(4):
        to[j] = j * x.row_step
    done, step, steps = 0, x.row_step, to.fours[0]
    while done < n:
        address, count = locate_keys(params, x, entry, head, key + done, n - done)
        addresses = steps + address
        for j in range((count + 3) >> 2):
            (to + done).fours[j] = addresses
            addresses += 4 * step
        done += count


@routine
def read_keys(
    params: Params, tile: Tile, to: Rows, pitch: int, x: Operand, key: int, n: int, d: int
) -> None:
    """Copy `n` rows of K or V, from `key` on."""
    done = 0
    while done < n:
        address, count = key_run(params, tile, x, key + done, n - done)
        read_rows(at(to, to.scalars + done * pitch), pitch, x, address, x.row_step, count, d)
        done += count


@routine
def enqueue_keys(
    params: Params, work: Workspace, x: Operand, entry: int, head: int, key: int, n: int, d: int
) -> None:
    stop = min(key + n, params.n_k)
    while key < stop:
        address, count = locate_keys(params, x, entry, head, key, stop - key)
        enqueue_rows(work.prefetches, x, address, count, d)
        key += count


@routine
def prefetch_keys(
    params: Params, work: Workspace, k: Operand, v: Operand, first: int, share: int, shares: int
) -> None:
    """Queue one share of a block of keys and values, or of their gradients."""
    each, tile = (params.key_block + shares - 1) // shares, tile_at(work, 0)
    key = first + share * each
    n = min(each, first + params.key_block - key)
    enqueue_keys(params, work, k, tile.entry, tile.first_head, key, n, params.d_k)
    enqueue_keys(params, work, v, tile.entry, tile.first_head, key, n, params.d_v)
