"""Joins the results of a call whose keys were split. A job is one query row of one head."""

from math import exp, inf, log

from headwise.backends.cpu.abi import Merge
from headwise.backends.cpu.jit.pointers import at
from headwise.backends.cpu.jit.structs import draw_job
from headwise.backends.cpu.kernels.operands import fill, locate

RECORD = Merge


def kernel(args: Merge) -> None:
    reals, rows, d_v = args.rows.scalars, args.queue.n_jobs, args.d_v
    row = draw_job(args.queue)
    while row < rows:
        stats, parts = at(reals, args.part_stats) + 2 * row, at(reals, args.parts) + row * d_v
        stream, query = divmod(row, args.n_q)
        entry, head = divmod(stream, args.heads)
        top, total = -inf, 0.0
        for split in range(args.splits):
            top = max(top, stats[2 * split * rows])
        shift = 0.0 if top == -inf else top
        for split in range(args.splits):
            pair = stats + 2 * split * rows
            total += exp(pair[0] - shift + pair[1])

        out = at(reals, locate(args, args.out, entry, head) + query * args.out.row_step)
        fill(out, d_v, 0.0)
        for split in range(args.splits if total != 0 else 0):
            pair, part = stats + 2 * split * rows, parts + split * rows * d_v
            share = exp(pair[0] - shift + pair[1]) / total
            whole = d_v // out.registers.lanes
            for i in range(whole):
                out.registers[i] += part.registers[i] * share
            for i in range(whole * out.registers.lanes, d_v):
                out[i] += part[i] * share
        if args.stats.address:
            pair = at(reals, locate(args, args.stats, entry, head) + query * args.stats.row_step)
            pair[0], pair[1] = top, log(total) if total != 0 else 0.0
        row = draw_job(args.queue)
