"""What a block does to each row on its own: a norm, RoPE, a residual, and a change of dtype.

Its output may have any strides between rows, so it also writes keys and values into a KV cache.
"""

from ctypes import sizeof
from math import sqrt
from typing import Any

from ..abi import BFLOAT16, FLOAT16, Operand, Struct, struct
from ..blocks.abi import LAYER_NORM, RowwiseArgs
from ..jit.pointers import Rows, at, full, malloc, stored_as
from ..jit.routines import inlined
from ..jit.simd import fma, maximum, sum_lanes, where
from ..jit.structs import RowsField, struct_at
from .jobs import worker
from .operands import CACHE_LINE, read_rows, round_up

ARGS = RowwiseArgs


@struct
class RowwiseWorkspace(Struct):
    """Each array is one row, padded with zeros to whole registers."""

    memory: int
    job_counter: int
    following_job: int
    row: RowsField
    residual: RowsField
    weight: RowsField
    bias: RowsField
    cos: RowsField
    sin: RowsField


_workspace_at, _WORKSPACE_BYTES = struct_at(RowwiseWorkspace), sizeof(RowwiseWorkspace)


@inlined
def _allocate(args: RowwiseArgs) -> Any:
    rows, front = args.rows, round_up(_WORKSPACE_BYTES, CACHE_LINE)
    n = (args.size + rows.lanes - 1) // rows.lanes
    memory = malloc(CACHE_LINE + front + 6 * n * rows.row_bytes)
    work = _workspace_at(rows, round_up(memory, CACHE_LINE))
    if memory:
        row = at(rows, work.address + front)
        work.memory, work.row, work.residual, work.weight = memory, row, row + n, row + 2 * n
        work.bias, work.cos, work.sin = row + 3 * n, row + 4 * n, row + 5 * n
        if args.weight.address:
            read_rows(work.weight, 0, args.weight, args.weight.address, 0, 1, args.size)
        if args.bias.address:
            read_rows(work.bias, 0, args.bias, args.bias.address, 0, 1, args.size)
    return work


@inlined
def _locate(x: Operand, entry: int, head: int, token: int) -> int:
    return x.address + entry * x.lead_steps[0] + head * x.head_step + token * x.row_step


@inlined
def _normalize(args: RowwiseArgs, row: Rows, n: int) -> None:
    if args.norm == LAYER_NORM:
        total = full(row, 0)
        for i in range(n):
            total += row[i]
        mean = full(row, sum_lanes(total) / args.size)
        for i in range(n):
            row[i] = row[i] - mean
        for i in range(args.size, n * row.lanes):
            row.scalars[i] = 0
    squares = full(row, 0)
    for i in range(n):
        squares = fma(row[i], row[i], squares)
    factor = full(row, 1 / sqrt(sum_lanes(squares) / args.size + args.eps))
    for i in range(n):
        row[i] = row[i] * factor


@inlined
def _rotate(row: Rows, cos: Rows, sin: Rows, half: int, start: int, stop: int) -> None:
    """RoPE, where feature i is paired with feature i + half."""
    upper, upper_cos = at(row, row.scalars + half), at(row, cos.scalars + half)
    upper_sin = at(row, sin.scalars + half)
    for i in range(start, stop):
        first, second = row[i], upper[i]
        row[i] = first * cos[i] - second * sin[i]
        upper[i] = second * upper_cos[i] + first * upper_sin[i]


@inlined
def _write(out: Rows, row: Rows, size: int) -> None:
    whole = size // row.lanes
    for i in range(whole):
        out[i] = row[i]
    for i in range(whole * row.lanes, size):
        out.scalars[i] = row.scalars[i]


@inlined
def _run_row(args: RowwiseArgs, work: RowwiseWorkspace, entry: int, head: int, token: int) -> None:
    row, size, half = work.row.registers, args.size, args.rotary_size // 2
    n = (size + row.lanes - 1) // row.lanes
    read_rows(work.row, 0, args.x, _locate(args.x, entry, head, token), 0, 1, size)
    if args.norm:
        _normalize(args, row, n)
    if args.weight.address:
        weight, offset = work.weight.registers, full(row, args.weight_offset)
        for i in range(n):
            row[i] = row[i] * (weight[i] + offset)
    if args.bias.address:
        bias = work.bias.registers
        for i in range(n):
            row[i] += bias[i]
    if half:
        whole = half // row.lanes
        _rotate(row, work.cos.registers, work.sin.registers, half, 0, whole)
        _rotate(row.scalars, work.cos.scalars, work.sin.scalars, half, whole * row.lanes, half)
    if args.residual.address:
        address, residual = _locate(args.residual, entry, head, token), work.residual.registers
        read_rows(work.residual, 0, args.residual, address, 0, 1, size)
        for i in range(n):
            row[i] += residual[i]
    if args.limit:
        limit = full(row, args.limit)
        for i in range(n):
            row[i] = maximum(0 - limit, where(row[i] > limit, limit, row[i]))
    out = at(row, _locate(args.out, entry, head, token))
    if args.out.dtype == BFLOAT16:
        _write(stored_as(out, "bfloat16"), row, size)
    elif args.out.dtype == FLOAT16:
        _write(stored_as(out, "float16"), row, size)
    else:
        _write(out, row, size)


@inlined
def _run_job(args: RowwiseArgs, work: RowwiseWorkspace, job: int) -> None:
    listed = at(args.rows.scalars.int64, args.token_list)
    for index in range(job * args.job_tokens, min((job + 1) * args.job_tokens, args.tokens)):
        entry, token = divmod(listed[index] if listed.address else index, args.entry_tokens)
        if args.rotary_size:
            n = args.rotary_size
            read_rows(work.cos, 0, args.cos, _locate(args.cos, entry, 0, token), 0, 1, n)
            read_rows(work.sin, 0, args.sin, _locate(args.sin, entry, 0, token), 0, 1, n)
        for head in range(args.heads):
            _run_row(args, work, entry, head, token)


kernel = worker(_allocate, _run_job)
