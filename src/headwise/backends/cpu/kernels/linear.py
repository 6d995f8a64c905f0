"""The layer's projections, out = x Wᵀ + b, with the weights read in place.

A tile has a token in each lane, and the micro-kernel broadcasts the weights, so a row-major
(out, in) matrix needs no packing. Too few tokens to fill the lanes take dot products instead, which
stream the weights once at the speed of memory.
"""

from ctypes import sizeof
from typing import Any

from ..abi import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    PANEL_FEATURES,
    LinearArgs,
    Operand,
    Projection,
    Struct,
    struct,
)
from ..jit.pointers import Rows, Scalars, at, load_many, malloc, prefetch, stored_as, zeros
from ..jit.routines import inlined, routine, separate
from ..jit.simd import add_outer, sum_fours
from ..jit.structs import RowsField, struct_at
from .jobs import worker
from .operands import (
    CACHE_LINE,
    fill,
    is_native,
    prefetch_rows,
    read_rows,
    round_up,
    transpose,
    write_row,
)

ARGS = LinearArgs

_ALIGN = 16  # scalars: the widest register, and the side of the largest transposed square
_HEIGHT = 6  # features to a register tile
_CHUNK = 384  # terms to a sum: one long sum would round more than the libraries' GEMMs do
_STAGED = 256  # columns of x at a time


@struct
class LinearWorkspace(Struct):
    memory: int
    job_counter: int
    following_job: int
    packed_block: int  # the block of tokens that `x` holds
    x: RowsField  # for each tile, a row for each of the depth; when streaming, the tokens in turn
    sums: RowsField  # for each tile, a row for each feature of a panel
    bias: RowsField
    staging: RowsField
    panel: RowsField  # weights that cannot be read in place


_workspace_at, _WORKSPACE_BYTES = struct_at(LinearWorkspace), sizeof(LinearWorkspace)


@inlined
def _allocate(args: LinearArgs) -> Any:
    rows = args.rows
    n_tiles = (args.block_tokens + rows.lanes - 1) // rows.lanes
    depth, front = round_up(args.depth, _ALIGN), round_up(_WORKSPACE_BYTES, CACHE_LINE)
    n_rows = n_tiles * (depth + PANEL_FEATURES) + PANEL_FEATURES + _STAGED
    panel_bytes = PANEL_FEATURES * (depth + _ALIGN) * rows.scalars.row_bytes
    memory = malloc(CACHE_LINE + front + n_rows * rows.row_bytes + panel_bytes)
    work = _workspace_at(rows, round_up(memory, CACHE_LINE))
    if memory:
        work.memory, work.packed_block = memory, -1
        work.x = at(rows, work.address + front)
        work.sums = work.x + n_tiles * depth
        work.bias = work.sums + n_tiles * PANEL_FEATURES
        work.staging = work.bias + PANEL_FEATURES
        work.panel = work.staging + _STAGED
    return work


@routine
def _pack_tokens(args: LinearArgs, work: LinearWorkspace, first: int, count: int) -> None:
    x, lanes, depth = args.x, args.rows.lanes, round_up(args.depth, _ALIGN)
    if args.streaming:
        read_rows(work.x, depth, x, x.address + first * x.row_step, x.row_step, count, args.depth)
        return
    for tile in range((count + lanes - 1) // lanes):
        size, row = (
            min(lanes, count - tile * lanes),
            x.address + (first + tile * lanes) * x.row_step,
        )
        to, done = work.x + tile * depth, 0
        if size == lanes and is_native(x, to):
            done = args.depth - args.depth % to.squares.lanes
            transpose(to, lanes, at(to, row), x.row_step // x.column_step, lanes, done)
        while done < args.depth:
            n = min(_STAGED, args.depth - done)
            fill(work.staging, _STAGED if size < lanes else 0, 0.0)
            read_rows(work.staging, _STAGED, x, row + done * x.column_step, x.row_step, size, n)
            transpose(to + done, lanes, work.staging, _STAGED, lanes, n)
            done += n


@routine
def _weights(
    args: LinearArgs, work: LinearWorkspace, w: Operand, feature: int, m: int
) -> tuple[Scalars, int]:
    """`m` rows of the weights in the kernel's dtype, and their pitch."""
    panel, size, depth = work.panel, work.x.scalars.row_bytes, args.depth
    first, pitch = at(panel, w.address + feature * w.row_step), round_up(depth, _ALIGN) + _ALIGN
    if is_native(w, first):
        return first.scalars, w.row_step // size
    whole_squares = m % panel.squares.lanes == 0 and depth % panel.squares.lanes == 0
    if whole_squares and w.dtype == FLOAT32 and w.row_step == size and w.column_step % size == 0:
        transpose(panel, pitch, first, w.column_step // size, depth, m)  # stored as (in, out)
    else:
        read_rows(panel, pitch, w, first.address, w.row_step, m, depth)
    return panel.scalars, pitch


@routine
def _is_needed(p: Projection, first: int, count: int) -> bool:
    flags = stored_as(at(p.rows.scalars, p.needed), "bool")
    for token in range(first, first + count if p.needed else first):
        if flags[token] == 0:  # True loads as 0
            return True
    return p.needed == 0


def _register_tile(spacing: int) -> Any:
    """With a spacing of 2, only the first half of the lanes. See gemm.py."""

    @separate
    def multiply(
        out: Rows, w: Scalars, pitch: int, m: int, depth: int, x: Rows, ahead: int, step: int
    ) -> None:
        """out[r] += w[r] · x for r < min(m, 6). Prefetches from `ahead` on, in `step`s."""
        row_step = pitch * w.row_bytes
        while depth > 0:
            sums, n = zeros(x, _HEIGHT), min(depth, _CHUNK)
            for _ in range(n // 4):
                prefetch(ahead)
                for i in range(4):
                    sums = add_outer(
                        sums, load_many(w + i, row_step, _HEIGHT, m), (x[i * spacing],)
                    )
                w, x, ahead = w + 4, x + 4 * spacing, ahead + step
            for i in range(n % 4):
                sums = add_outer(sums, load_many(w + i, row_step, _HEIGHT, m), (x[i * spacing],))
            for r in range(_HEIGHT):
                out[r * spacing] += sums[r]
            depth -= n

    return multiply


_whole_tile, _half_tile = _register_tile(1), _register_tile(2)


@inlined
def _multiply_panel(
    args: LinearArgs,
    work: LinearWorkspace,
    p: Projection,
    first: int,
    count: int,
    feature: int,
    m: int,
) -> None:
    lanes, depth, w, out = args.rows.lanes, round_up(args.depth, _ALIGN), p.weight, p.out
    n_tiles, needed = (count + lanes - 1) // lanes, 0
    for tile in range(n_tiles):
        needed |= _is_needed(p, first + tile * lanes, min(lanes, count - tile * lanes)) << tile
    fill(work.sums, n_tiles * PANEL_FEATURES, 0.0)
    weights, pitch = _weights(args, work, w, feature, m if needed else 0)
    # While one strip of weights is in use the next is prefetched, and so is the panel's output.
    step = 4 * _HEIGHT * w.column_step // n_tiles if w.column_step <= 8 else 0
    share, size = lanes * _HEIGHT // PANEL_FEATURES, weights.row_bytes
    for strip in range((m + _HEIGHT - 1) // _HEIGHT):
        row = strip * _HEIGHT
        ahead = weights.address + (row + _HEIGHT) * pitch * size
        if weights.address == work.panel.address:
            ahead = w.address + (feature + row + PANEL_FEATURES) * w.row_step
        a, n = weights + row * pitch, args.depth
        for tile in range(n_tiles):
            sums, x = work.sums + tile * PANEL_FEATURES + row, work.x + tile * depth
            token = first + tile * lanes + strip * share
            prefetch_rows(
                out.address + token * out.row_step + feature * size, out.row_step, share, m * size
            )
            if needed >> tile & 1 and 2 * (count - tile * lanes) > lanes:
                _whole_tile(sums, a, pitch, m - row, n, x, ahead, step)
            elif needed >> tile & 1:
                _half_tile(sums.halves, a, pitch, m - row, n, x.halves, ahead, step)
            ahead += n // 4 * step


@inlined
def _write_panel(
    work: LinearWorkspace, p: Projection, first: int, count: int, feature: int, m: int
) -> None:
    lanes, out, bias = work.x.lanes, p.out, work.bias.scalars
    for tile in range((count + lanes - 1) // lanes):
        sums, size = work.sums + tile * PANEL_FEATURES, min(lanes, count - tile * lanes)
        for j in range(m if p.bias.address else 0):
            sums[j] = sums[j] + bias[j]
        row = out.address + (first + tile * lanes) * out.row_step + feature * bias.row_bytes
        if size == lanes and m % sums.squares.lanes == 0:
            transpose(at(sums, row), out.row_step // bias.row_bytes, sums, lanes, m, lanes)
        else:
            transpose(work.staging, PANEL_FEATURES, sums, lanes, m, size)
            for lane in range(size):
                staged = at(sums, work.staging.scalars + lane * PANEL_FEATURES)
                write_row(out, row + lane * out.row_step, staged, m, False)


def _dot_products(tokens: int) -> Any:
    n_sums = 4 * tokens

    @inlined
    def multiply(to: Rows, x: Rows, x_step: int, w: Rows, w_step: int, m: int, n: int) -> None:
        """to[token][j] = x[token] · w[j] for j < 4, of which `m` exist."""
        sums = zeros(x, n_sums)
        for i in range(n // x.lanes):
            prefetch(w.address + 4 * w_step + 4 * i * w.row_bytes)
            prefetch(w.address + 4 * w_step + 4 * i * w.row_bytes + 2 * w.row_bytes)
            sums = add_outer(
                sums, load_many(x + i, x_step, tokens, tokens), load_many(w + i, w_step, 4, m)
            )
        totals = sum_fours(sums)
        for token in range(tokens):
            at(to.fours, to.scalars + token * PANEL_FEATURES)[0] = totals[token]

    return multiply


_one_token, _two_tokens = _dot_products(1), _dot_products(2)


@separate
def _stream(work: LinearWorkspace, count: int, w: Rows, w_step: int, m: int, depth: int) -> None:
    x, x_step = work.x.registers, depth * work.x.scalars.row_bytes
    for group in range((m + 3) // 4):
        rows, to = at(w, w.address + 4 * group * w_step), work.sums.scalars + 4 * group
        for pair in range(count // 2):
            tokens = at(x, x.address + 2 * pair * x_step)
            _two_tokens(
                to + 2 * pair * PANEL_FEATURES, tokens, x_step, rows, w_step, m - 4 * group, depth
            )
        if count % 2:
            last = at(x, x.address + (count - 1) * x_step)
            _one_token(
                to + (count - 1) * PANEL_FEATURES, last, x_step, rows, w_step, m - 4 * group, depth
            )


@inlined
def _stream_panel(
    args: LinearArgs, work: LinearWorkspace, p: Projection, feature: int, m: int
) -> None:
    """The rows of the weights are contiguous, and whole registers."""
    w, out, count = p.weight, p.out, args.tokens
    rows = at(work.x.registers, w.address + feature * w.row_step)
    if w.dtype == BFLOAT16:
        _stream(work, count, stored_as(rows, "bfloat16"), w.row_step, m, args.depth)
    elif w.dtype == FLOAT16:
        _stream(work, count, stored_as(rows, "float16"), w.row_step, m, args.depth)
    else:
        _stream(work, count, rows, w.row_step, m, args.depth)
    bias = work.bias.scalars
    for token in range(count):
        sums, row = (
            work.sums.scalars + token * PANEL_FEATURES,
            at(bias, out.address + token * out.row_step),
        )
        for j in range(m):
            row[feature + j] = sums[j] + bias[j] if p.bias.address else sums[j]


@inlined
def _run_part(args: LinearArgs, work: LinearWorkspace, block: int, part: int) -> None:
    p, feature = args.first, part * args.job_features
    while feature >= p.features:
        feature -= round_up(p.features, args.job_features)
        p = p + 1
    first = block * args.block_tokens
    count, stop = (
        min(args.block_tokens, args.tokens - first),
        min(feature + args.job_features, p.features),
    )
    if work.packed_block != block:
        work.packed_block = block
        _pack_tokens(args, work, first, count)
    while feature < stop:
        m = min(PANEL_FEATURES, stop - feature)
        if p.bias.address:
            read_rows(work.bias, 0, p.bias, p.bias.address + feature * p.bias.column_step, 0, 1, m)
        if args.streaming:
            _stream_panel(args, work, p, feature, m)
        else:
            _multiply_panel(args, work, p, first, count, feature, m)
            _write_panel(work, p, first, count, feature, m)
        feature += m


@inlined
def _run_job(args: LinearArgs, work: LinearWorkspace, job: int) -> None:
    block, first, count = job, 0, args.block_jobs
    if job >= args.whole_blocks:
        block, first = divmod(job - args.whole_blocks, args.block_jobs)
        block, count = block + args.whole_blocks, 1
    for part in range(first, first + count):
        _run_part(args, work, block, part)


kernel = worker(_allocate, _run_job)
