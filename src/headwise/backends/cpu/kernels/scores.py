"""The score tile, which forward, decode, backward and the summaries share.

A kernel calls `prepare_scores`, takes its product of queries and keys into `work.scores` unless
the tile is EMPTY, and calls `finish_scores`. A hidden key then has a score of exactly -inf.
"""

from math import inf

from ..abi import Params
from ..jit.bfloat16 import if_paired
from ..jit.elementary import tanh
from ..jit.pointers import Rows, full
from ..jit.routines import inlined, routine
from ..jit.simd import Vec, absolute, any_lane, fma, where
from . import mask, paired_scores
from .dropout import seed_lanes
from .functions import closure_at, run_function
from .gemm import gemm_in_chunks
from .jobs import is_cancelled
from .operands import fill, round_up
from .tiles import Tile, Workspace, gather, place_tile, row_stop, tile_at

EMPTY = 0  # no lane sees any of the keys
FULL = 1  # every lane sees them all, with no bias
PARTIAL = 2  # one span for each lane describes the mask
ADDITIVE = 3  # work.additive is an additive mask, with the bias in it

_FEW_KEYS, _SHORT_CHUNK = 96, 16

head_product = if_paired(paired_scores.head_product, gemm_in_chunks)
scale_product = if_paired(paired_scores.apply_scale)  # the other kernels scale q instead


@inlined
def _has_few_keys(tile: Tile) -> bool:
    """With few keys, rounding errors do not average out, and it is cheap to take more care."""
    return tile.stop - tile.start <= _FEW_KEYS


@routine
def init_block(
    params: Params, work: Workspace, entry: int, first_head: int, first_row: int
) -> tuple[int, int, int]:
    """Set up the tiles of one block of rows. Returns their number, and the keys that they reach."""
    lanes = work.scores.lanes
    per_head = (min(params.block_rows, row_stop(params, entry) - first_row) + lanes - 1) // lanes
    n_tiles, start, stop = params.job_heads * per_head, params.n_k, 0
    for index in range(n_tiles):
        tile = tile_at(work, index)
        kv_head = index // per_head
        row = first_row + (index - kv_head * per_head) * lanes
        place_tile(params, tile, entry, first_head + kv_head * params.group, row)
        mask.load_mask(params, tile)
        if params.options.alibi.address:
            gather(params, work, tile, work.temp, params.options.alibi, 0, 1)
            tile.slopes[0] = work.temp[0]
        if params.dropout.threshold >= 0:
            seed_lanes(params, tile)
        tile.row_max[0], tile.row_sum[0] = -inf, 0
        start, stop = min(start, tile.start), max(stop, tile.stop)
    return n_tiles, start, stop


@routine
def next_block(
    params: Params, work: Workspace, n_tiles: int, start: int, stop: int, step: int
) -> int:
    """The first of the key blocks at start, start + step... that a tile may see, or else `stop`.

    Every loop over keys comes through here, so this is also where a cancelled job ends.
    """
    if start >= stop or is_cancelled(work):
        return stop
    first = stop
    for index in range(n_tiles):
        first = min(first, mask.visible_keys(params, tile_at(work, index), start, stop)[0])
        if first < start + params.key_block:
            return start
    return (
        stop if first == stop else start + round_up(first - first % params.key_block - start, step)
    )


@routine
def block_keys(
    params: Params, work: Workspace, n_tiles: int, start: int, stop: int
) -> tuple[int, int]:
    """The first key, and the number of keys, of the part of [start, stop) that any tile reaches."""
    first, last = stop, start
    for index in range(n_tiles):
        key, n = mask.visible_keys(params, tile_at(work, index), start, stop)
        if n:
            first, last = min(first, key), max(last, key + n)
        if last - first == stop - start:
            break
    return first, max(last - first, 0)


@routine
def relative_positions(tile: Tile, key: int) -> Vec:
    """Each lane's position less `key`. Subtracted as integers, which a float could not hold."""
    for lane in range(tile.relative.lanes):
        tile.relative.scalars[lane] = tile.queries.scalars.int32[lane] + (tile.offset - key)
    return tile.relative[0]


@routine
def prepare_scores(params: Params, work: Workspace, tile: Tile, key: int, n: int) -> int:
    """Says what kind of tile keys [key, key + n) make, before any product is spent on it."""
    if not n:
        return EMPTY
    covered = mask.covers(params, tile, key, n)
    biased = tile.biased != 0 and not mask.are_zeros(tile, tile.bias_runs, key, n)
    if params.score_mod:  # it reads which pairs are visible, and may hide more
        fill(work.additive, n, 0.0)
    elif not biased:
        if covered:
            return FULL
        if not mask.key_range(tile, 0).elementwise and params.n_terms == 1:
            return PARTIAL
    additive, union = work.additive, work.union
    if biased:
        gather(params, work, tile, additive, params.options.bias, key, n)
    if not covered:
        mask.write_mask(params, work, tile, key, n)
        for j in range(n):
            additive[j] = where(union[j] == 0, additive[j], -inf) if biased else union[j]
    for j in range(n):
        if any_lane(additive[j] != -inf):
            return ADDITIVE
    return EMPTY


@routine
def finish_scores(
    params: Params, work: Workspace, tile: Tile, key: int, n: int, kind: int, d_softcap: Rows
) -> None:
    """score_mod, softcap, ALiBi, bias and mask. `d_softcap`, unless null, gets its derivative."""
    scores = work.scores
    if params.score_mod:
        closure = closure_at(scores, params.score_mod)
        run_function(params, work, tile, closure, closure.value, key, n, scores)
    if params.options.softcap:
        cap = full(scores, params.options.softcap)
        for j in range(n):
            squashed = tanh(scores[j] / cap)
            scores[j] = squashed * cap
            if d_softcap.address:
                d_softcap[j] = (1 - squashed) * (1 + squashed)
    if params.options.alibi.address:
        falls, relative = 0 - tile.slopes[0], relative_positions(tile, key)
        for j in range(n):
            scores[j] = fma(falls, absolute(relative - j), scores[j])
    if kind == ADDITIVE:
        additive = work.additive
        for j in range(n):
            scores[j] = where(additive[j] == -inf, -inf, scores[j] + additive[j])
    elif kind == PARTIAL:
        keys = mask.key_range(tile, 0)
        left_edge = min(max(keys.full_start - key, 0), n)
        for j in range(left_edge):
            scores[j] = where(mask.in_span(tile, 0, key + j), scores[j], -inf)
        for j in range(max(keys.full_stop - key, left_edge), n):
            scores[j] = where(mask.in_span(tile, 0, key + j), scores[j], -inf)


@routine
def score_tile(
    params: Params, work: Workspace, tile: Tile, first: int, key: int, n: int, d_softcap: Rows
) -> int:
    """Score keys [key, key + n), where work.keys starts at key `first`. Returns the kind."""
    kind = prepare_scores(params, work, tile, key, n)
    if kind != EMPTY:
        scores, keys = work.scores, work.keys.scalars + (key - first) * work.key_pitch
        d_k = params.d_k
        chunk = _SHORT_CHUNK if _has_few_keys(tile) else d_k + 1
        head_product(
            scores, keys, work.key_pitch, n, d_k, chunk, tile.q, tile.size, work.prefetches
        )
        scale_product(params, scores, n)
        finish_scores(params, work, tile, key, n, kind, d_softcap)
    return kind
