"""Combines the partial results of split-K. A job is one query row of one head."""

from math import exp, inf, log

from ..abi import ForwardArgs
from ..jit.pointers import at
from ..jit.structs import draw_jobs
from .operands import fill, locate

ARGS = ForwardArgs


def kernel(args: ForwardArgs) -> None:
    params, reals = args.params, args.rows.scalars
    d_v, step = params.d_v, args.split_step // reals.row_bytes
    row = draw_jobs(args, 1)
    while row < args.n_jobs:
        partials = at(reals, args.partials.address) + row * (d_v + 2)
        batch_head, query = divmod(row, params.n_q)
        entry, head = divmod(batch_head, params.heads)
        row_max, row_sum = -inf, 0.0
        for split in range(args.splits):
            row_max = max(row_max, partials[split * step + d_v])
        shift = 0.0 if row_max == -inf else row_max
        for split in range(args.splits):
            stats = partials + split * step + d_v
            row_sum += exp(stats[0] - shift + stats[1])

        out = at(reals, locate(params, args.out, entry, head) + query * args.out.row_step)
        # Adding to -0 changes no bit, so a row with one split is as it would be unsplit.
        fill(out, d_v, -0.0 if row_sum != 0 else 0.0)
        for split in range(args.splits if row_sum != 0 else 0):
            part = partials + split * step
            if part[d_v] == -inf and part[d_v + 1] == 0:
                continue
            share = exp(part[d_v] - shift + part[d_v + 1]) / row_sum
            whole = d_v // out.registers.lanes
            for i in range(whole):
                out.registers[i] += part.registers[i] * share
            for i in range(whole * out.registers.lanes, d_v):
                out[i] += part[i] * share
        if args.stats.address:
            stats = at(reals, locate(params, args.stats, entry, head) + query * args.stats.row_step)
            stats[0], stats[1] = row_max, log(row_sum) if row_sum != 0 else 0.0
        row = draw_jobs(args, 1)
