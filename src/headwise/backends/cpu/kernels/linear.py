"""Projections of one input, with their bias, activation, gate and residual.

A job multiplies its tokens by a panel of features at a time, with one of the micro-kernels of
linear_products.py, and then finishes each token's row of the panel while that is in the L1 cache.
"""

from ctypes import sizeof
from typing import Any

from ..abi import BFLOAT16, FLOAT16, FLOAT32, Operand, Struct, struct
from ..blocks.abi import ADD, MULTIPLY, STORE, LinearArgs, Projection
from ..jit.pointers import Rows, Scalars, at, malloc, stored_as
from ..jit.routines import inlined, routine, separate
from ..jit.structs import RowsField, struct_at
from .activations import activate
from .jobs import worker
from .linear_products import (
    MAX_DISTANT_TOKENS,
    SUMS_STRIDE,
    TILE_FEATURES,
    multiply_columns,
    multiply_distant_rows,
    multiply_half_tile,
    multiply_rows,
    multiply_tile,
)
from .operands import CACHE_LINE, fill, is_native, prefetch_rows, read_rows, round_up, transpose

ARGS = LinearArgs

_ALIGN = 16  # scalars: the widest register, and the side of the largest transposed square
_PANEL = 96  # features: whole register tiles, and whole cache lines
_STREAMED_PANEL = SUMS_STRIDE - _ALIGN
_CHUNK = 384  # of the depth. Its tokens stay in the L2 cache, and short sums round less
_CHUNK_STRIDE = _CHUNK + _ALIGN


@struct
class LinearWorkspace(Struct):
    memory: int
    job_counter: int
    following_job: int
    first: int  # the tokens that `x` holds
    count: int
    x: RowsField  # for each tile, a row for each of the depth; when streaming, the tokens in turn
    sums: RowsField  # for each tile, a row for each feature; when streaming, the tokens in turn
    bias: RowsField
    staging: RowsField  # a tile's tokens on their way to or from the lanes
    panel: RowsField  # weights that cannot be read in place
    columns: Operand  # the weights, seen as (depth, features)


_workspace_at, _WORKSPACE_BYTES = struct_at(LinearWorkspace), sizeof(LinearWorkspace)


@inlined
def _padded_depth(args: LinearArgs) -> int:
    return round_up(args.depth, _ALIGN) + _ALIGN


@inlined
def _allocate(args: LinearArgs) -> Any:
    rows = args.rows
    tokens = args.block_tokens if args.streaming else round_up(args.block_tokens, rows.lanes)
    x, sums = tokens * _padded_depth(args), tokens * (SUMS_STRIDE if args.streaming else _PANEL)
    staging = rows.lanes * _CHUNK_STRIDE
    scalars = x + sums + SUMS_STRIDE + (0 if args.streaming else staging + _PANEL * _CHUNK_STRIDE)
    front = round_up(_WORKSPACE_BYTES, CACHE_LINE)
    memory = malloc(CACHE_LINE + front + scalars * rows.scalars.row_bytes)
    work = _workspace_at(rows, round_up(memory, CACHE_LINE))
    if memory:
        work.memory, work.first = memory, -1
        work.x = at(rows, work.address + front)
        work.sums = at(rows, work.x.scalars + x)
        work.bias = at(rows, work.sums.scalars + sums)
        work.staging = at(rows, work.bias.scalars + SUMS_STRIDE)
        work.panel = at(rows, work.staging.scalars + staging)
    return work


@inlined
def _row_of(args: LinearArgs, x: Operand, token: int) -> int:
    listed = at(args.rows.scalars.int64, args.token_list)
    return x.address + (listed[token] if listed.address else token) * x.row_step


@routine
def _pack_tokens(args: LinearArgs, work: LinearWorkspace) -> None:
    x, lanes, depth = args.x, args.rows.lanes, _padded_depth(args)
    if args.streaming:
        for token in range(work.count):
            row = _row_of(args, x, work.first + token)
            read_rows(at(work.x, work.x.scalars + token * depth), 0, x, row, 0, 1, args.depth)
        return
    for tile in range((work.count + lanes - 1) // lanes):
        first, size = work.first + tile * lanes, min(lanes, work.count - tile * lanes)
        to, row, done = work.x + tile * depth, _row_of(args, x, first), 0
        evenly_spaced = _row_of(args, x, first + size - 1) == row + (lanes - 1) * x.row_step
        if size == lanes and evenly_spaced and is_native(x, to):
            done = args.depth - args.depth % to.squares.lanes
            transpose(to, lanes, at(to, row), x.row_step // x.column_step, lanes, done)
        while done < args.depth:
            n = min(_CHUNK, args.depth - done)
            for lane in range(lanes):  # unused lanes repeat the last token
                row = _row_of(args, x, first + min(lane, size - 1)) + done * x.column_step
                read_rows(at(to, work.staging.scalars + lane * _CHUNK_STRIDE), 0, x, row, 0, 1, n)
            transpose(to + done, lanes, work.staging, _CHUNK_STRIDE, lanes, n)
            done += n


@routine
def _weights(work: LinearWorkspace, w: Operand, first: int, m: int, n: int) -> tuple[Scalars, int]:
    """`m` rows of `n` weights from the address `first`, in the kernel's dtype; and their stride."""
    panel, size, side = work.panel, work.x.scalars.row_bytes, work.x.squares.lanes
    if is_native(w, panel):
        return at(panel.scalars, first), w.row_step
    stored_as_in_out = w.dtype == FLOAT32 and w.row_step == size and w.column_step % size == 0
    if stored_as_in_out and m % side == 0 and n % side == 0:
        transpose(panel, _CHUNK_STRIDE, at(panel, first), w.column_step // size, n, m)
    elif 0 < w.row_step < w.column_step:
        _transpose_narrow(work, w, first, m, n)
    else:
        read_rows(panel, _CHUNK_STRIDE, w, first, w.row_step, m, n)
    return panel.scalars, _CHUNK_STRIDE * size


@routine
def _transpose_narrow(work: LinearWorkspace, w: Operand, first: int, m: int, n: int) -> None:
    """Weights stored as (in, out) that must be widened, or padded, before they are transposed."""
    columns = work.columns
    columns.dtype, columns.column_step = w.dtype, w.row_step
    for done in range(0, n, _ALIGN):
        count, address = min(_ALIGN, n - done), first + done * w.column_step
        read_rows(work.staging, _PANEL, columns, address, w.column_step, count, m)
        to = at(work.panel, work.panel.scalars + done)
        transpose(to, _CHUNK_STRIDE, work.staging, _PANEL, count, m)


@inlined
def _prefetch_results(
    args: LinearArgs, work: LinearWorkspace, p: Projection, feature: int, m: int, strip: int
) -> None:
    """One strip's share of the rows that `_finish_row` is about to read and write."""
    size, strips = work.x.scalars.row_bytes, (m + TILE_FEATURES - 1) // TILE_FEATURES
    for token in range(work.count * strip // strips, work.count * (strip + 1) // strips):
        prefetch_rows(_row_of(args, p.out, work.first + token) + feature * size, 0, 1, m * size)
        if p.combine == ADD:
            row = _row_of(args, p.other, work.first + token)
            prefetch_rows(row + feature * size, 0, 1, m * size)


@inlined
def _multiply_tiles(
    args: LinearArgs, work: LinearWorkspace, p: Projection, feature: int, m: int
) -> None:
    lanes, depth, w = args.rows.lanes, args.depth, p.weight
    n_tiles, chunks = (work.count + lanes - 1) // lanes, (depth + _CHUNK - 1) // _CHUNK
    chunk, strips = round_up((depth + chunks - 1) // chunks, _ALIGN), _PANEL // TILE_FEATURES
    fill(work.sums, n_tiles * _PANEL, 0.0)
    for start in range(0, depth, chunk):
        n, first = min(chunk, depth - start), w.address + feature * w.row_step
        weights, stride = _weights(work, w, first + start * w.column_step, m, n)
        is_last = start + n == depth
        # While one chunk of weights is in use, the next is prefetched.
        following = first + (m * w.row_step if is_last else (start + n) * w.column_step)
        for strip in range((m + TILE_FEATURES - 1) // TILE_FEATURES):
            row = strip * TILE_FEATURES
            if w.row_step < w.column_step:  # six cache lines cover a panel's features
                coming, spacing = following + strip * n // strips * w.column_step, CACHE_LINE
                pace = w.column_step
            else:
                coming, spacing = following + row * w.row_step, w.row_step
                pace = (16 * w.column_step + n_tiles - 1) // n_tiles
            if is_last:
                _prefetch_results(args, work, p, feature, m, strip)
            a = at(weights, weights.address + row * stride)
            for tile in range(n_tiles):
                sums = work.sums + (tile * _PANEL + row)
                x, ahead = work.x + (tile * _padded_depth(args) + start), (coming, spacing, pace)
                if 2 * (work.count - tile * lanes) > lanes:
                    multiply_tile(sums, a, stride, m - row, n, x, ahead)
                else:
                    multiply_half_tile(sums.halves, a, stride, m - row, n, x.halves, ahead)
                if w.row_step >= w.column_step:
                    coming += n // 16 * pace


@inlined
def _stream(args: LinearArgs, work: LinearWorkspace, w: Operand, rows: Rows, m: int) -> None:
    sums, once = work.sums.scalars, args.read_once != 0
    xs = work.x.registers, _padded_depth(args) * sums.row_bytes, work.count
    if w.column_step != rows.scalars.row_bytes:
        multiply_columns(sums, xs, rows, w.column_step, m, args.depth, once)
    elif work.count <= MAX_DISTANT_TOKENS:
        multiply_distant_rows(sums, xs, rows, w.row_step, m, args.depth, once)
    else:
        multiply_rows(sums, xs, rows, w.row_step, m, args.depth, once)


@inlined
def _multiply_streaming(
    args: LinearArgs, work: LinearWorkspace, w: Operand, feature: int, m: int
) -> None:
    rows = at(work.x.registers, w.address + feature * w.row_step)
    for token in range(work.count):
        sums = at(rows, work.sums.scalars + token * SUMS_STRIDE)
        fill(sums, (m + rows.lanes - 1) // rows.lanes, 0.0)
    if w.dtype == BFLOAT16:
        _stream(args, work, w, stored_as(rows, "bfloat16"), m)
    elif w.dtype == FLOAT16:
        _stream(args, work, w, stored_as(rows, "float16"), m)
    else:
        _stream(args, work, w, rows, m)


@inlined
def _store(out: Rows, sums: Rows, other: Rows, combine: int, start: int, stop: int) -> None:
    if combine == STORE:
        for i in range(start, stop):
            out[i] = sums[i]
    elif combine == MULTIPLY:
        for i in range(start, stop):
            out[i] = sums[i] * other[i]
    else:
        for i in range(start, stop):
            out[i] = sums[i] + other[i]


@separate
def _finish_row(
    args: LinearArgs, p: Projection, sums: Rows, bias: Rows, token: int, feature: int, m: int
) -> None:
    """The epilogue, for one token's `m` sums."""
    vectors, whole = (m + sums.lanes - 1) // sums.lanes, m // sums.lanes
    for i in range(vectors if p.bias.address else 0):
        sums[i] += bias[i]
    if p.activation:
        activate(sums, vectors, p.activation)
    out = at(sums.scalars, _row_of(args, p.out, token)) + feature
    other = at(out, _row_of(args, p.other, token)) + feature
    _store(at(sums, out), sums, at(sums, other), p.combine, 0, whole)
    _store(out, sums.scalars, other, p.combine, whole * sums.lanes, m)


@inlined
def _run_panel(
    args: LinearArgs, work: LinearWorkspace, p: Projection, feature: int, m: int
) -> None:
    lanes, bias = args.rows.lanes, work.bias.registers
    if p.bias.address:
        read_rows(work.bias, 0, p.bias, p.bias.address + feature * p.bias.column_step, 0, 1, m)
    if args.streaming:
        _multiply_streaming(args, work, p.weight, feature, m)
    else:
        _multiply_tiles(args, work, p, feature, m)
    for token in range(work.count):
        sums, lane = work.sums.scalars + token * SUMS_STRIDE, token % lanes
        if not args.streaming:
            if lane == 0:
                tile, size = work.sums + token // lanes * _PANEL, min(lanes, work.count - token)
                transpose(work.staging, _PANEL, tile, lanes, m, size)
            sums = work.staging.scalars + lane * _PANEL
        _finish_row(args, p, at(bias, sums), bias, work.first + token, feature, m)


@inlined
def _share_start(args: LinearArgs, features: int, part: int, parts: int) -> int:
    units = (features + args.unit - 1) // args.unit
    if args.tapered:
        part, parts = part * (2 * parts - part), parts * parts
    return min((units * part + parts // 2) // parts * args.unit, features)


@inlined
def _own_features(args: LinearArgs, p: Projection) -> int:
    is_gated = p.combine == MULTIPLY and p.address != args.first.address
    return 0 if is_gated else round_up(p.features, args.unit)


@inlined
def _run_job(args: LinearArgs, work: LinearWorkspace, job: int) -> None:
    block, part, parts = job, 0, 1
    if job >= args.whole_blocks:
        block, part = divmod(job - args.whole_blocks, args.parts)
        block, parts = block + args.whole_blocks, args.parts
    if work.first != block * args.block_tokens:
        work.first = block * args.block_tokens
        work.count = min(args.block_tokens, args.tokens - work.first)
        _pack_tokens(args, work)
    panel = _STREAMED_PANEL if args.streaming else _PANEL
    # The projections are shared out end to end, except that a gated one lies beside its gate.
    total = end = 0
    for index in range(args.n_projections):
        total += _own_features(args, args.first + index)
    start, stop = _share_start(args, total, part, parts), _share_start(args, total, part + 1, parts)
    for index in range(args.n_projections):
        p = args.first + index
        end += _own_features(args, p)
        base = end - round_up(p.features, args.unit)
        last = min(stop - base, p.features)
        for feature in range(max(start - base, 0), last, panel):
            _run_panel(args, work, p, feature, min(panel, last - feature))


kernel = worker(_allocate, _run_job)
