"""The score tile, which forward, decode, backward and the summaries share.

A kernel calls `prepare_scores`, takes its product of queries and keys into `work.scores` unless
the tile is EMPTY, and calls `finish_scores`. A hidden key then has a score of exactly -inf.
"""

from math import inf

from headwise.backends.cpu.abi import Call
from headwise.backends.cpu.jit.elementary import tanh
from headwise.backends.cpu.jit.pointers import Rows, at, full
from headwise.backends.cpu.jit.routines import routine
from headwise.backends.cpu.jit.simd import Vec, absolute, any_lane, fma, where
from headwise.backends.cpu.kernels import mask
from headwise.backends.cpu.kernels.dropout import seed_lanes
from headwise.backends.cpu.kernels.gemm import matmul
from headwise.backends.cpu.kernels.tiles import Tile, Work, gather, place_tile, tile_at

EMPTY = 0  # no lane sees any of the keys
FULL = 1  # every lane sees them all, with no bias
EDGED = 2  # one span for each lane says it all
SHADED = 3  # work.shade is to be added, and hides where it is -inf


@routine
def open_block(
    call: Call, work: Work, entry: int, first_head: int, first_row: int
) -> tuple[int, int, int]:
    """Set up the tiles of one block of rows. Gives their number, and the keys that they reach."""
    lanes = work.scores.lanes
    n_tiles = (min(call.block_rows, call.n_rows - first_row) + lanes - 1) // lanes
    start, stop = call.n_k, 0
    for index in range(n_tiles):
        tile = tile_at(work, index)
        place_tile(call, tile, entry, first_head, first_row + index * lanes)
        mask.load_mask(call, tile)
        if call.alibi.address:
            gather(call, work, tile, work.spare, call.alibi, 0, 1)
            tile.slopes[0] = work.spare[0]
        if call.drop_threshold >= 0:
            seed_lanes(call, tile)
        tile.top[0], tile.total[0] = -inf, 0
        start, stop = min(start, tile.start), max(stop, tile.stop)
    return n_tiles, start, stop


@routine
def block_keys(call: Call, work: Work, n_tiles: int, start: int, stop: int) -> tuple[int, int]:
    """The first key, and the number of keys, of the part of [start, stop) that any tile reaches."""
    first, last = stop, start
    for index in range(n_tiles):
        key, n = mask.visible_keys(call, tile_at(work, index), start, stop)
        if n:
            first, last = min(first, key), max(last, key + n)
        if last - first == stop - start:
            break
    return first, max(last - first, 0)


@routine
def measure_from(tile: Tile, key: int) -> Vec:
    """Each lane's position less `key`. Subtracted as integers, which a float could not hold."""
    for lane in range(tile.ahead.lanes):
        tile.ahead.scalars[lane] = tile.queries.scalars.int32[lane] + (tile.offset - key)
    return tile.ahead[0]


@routine
def prepare_scores(call: Call, work: Work, tile: Tile, key: int, n: int) -> int:
    """Says what kind of tile keys [key, key + n) make, before any product is spent on it."""
    if not n:
        return EMPTY
    covered = mask.covers(call, tile, key, n)
    if not tile.biased:
        if covered:
            return FULL
        if not mask.reach_of(tile, 0).elementwise and call.n_terms == 1:
            return EDGED
    shade, union = work.shade, work.union
    if tile.biased:
        gather(call, work, tile, shade, call.bias, key, n)
    if not covered:
        mask.write_mask(call, work, tile, key, n)
        for j in range(n):
            shade[j] = where(union[j] == 0, shade[j], -inf) if tile.biased else union[j]
    for j in range(n):
        if any_lane(shade[j] != -inf):
            return SHADED
    return EMPTY


@routine
def finish_scores(
    call: Call, work: Work, tile: Tile, key: int, n: int, kind: int, cap_slopes: Rows
) -> None:
    """Softcap, ALiBi, bias and mask. `cap_slopes`, unless null, gets softcap's derivative."""
    scores = work.scores
    if call.softcap:
        cap = full(scores, call.softcap)
        for j in range(n):
            squashed = tanh(scores[j] / cap)
            scores[j] = squashed * cap
            if cap_slopes.address:
                cap_slopes[j] = (1 - squashed) * (1 + squashed)
    if call.alibi.address:
        falls, ahead = 0 - tile.slopes[0], measure_from(tile, key)
        for j in range(n):
            scores[j] = fma(falls, absolute(ahead - j), scores[j])
    if kind == SHADED:
        shade = work.shade
        for j in range(n):
            scores[j] = where(shade[j] == -inf, -inf, scores[j] + shade[j])
    elif kind == EDGED:
        reach = mask.reach_of(tile, 0)
        left_edge = min(max(reach.core_start - key, 0), n)
        for j in range(left_edge):
            scores[j] = where(mask.in_span(tile, 0, key + j), scores[j], -inf)
        for j in range(max(reach.core_stop - key, left_edge), n):
            scores[j] = where(mask.in_span(tile, 0, key + j), scores[j], -inf)


@routine
def score_tile(
    call: Call, work: Work, tile: Tile, first: int, key: int, n: int, cap_slopes: Rows
) -> int:
    """The scores of keys [key, key + n), where work.keys starts at key `first`. Gives the kind."""
    kind = prepare_scores(call, work, tile, key, n)
    if kind != EMPTY:
        scores, keys = work.scores, work.keys.scalars + (key - first) * work.key_pitch
        matmul(
            scores, at(scores, 0), keys, work.key_pitch, n, call.d_k, tile.q, tile.size, work.wishes
        )
        finish_scores(call, work, tile, key, n, kind, cap_slopes)
    return kind
