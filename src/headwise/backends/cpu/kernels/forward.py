"""What the prefill and decode kernels share: their jobs, and the step between their products."""

from math import inf

from headwise.backends.cpu.abi import Call, Forward
from headwise.backends.cpu.jit.routines import routine
from headwise.backends.cpu.jit.simd import any_lane
from headwise.backends.cpu.kernels.dropout import write_gains
from headwise.backends.cpu.kernels.operands import fill
from headwise.backends.cpu.kernels.scores import open_block
from headwise.backends.cpu.kernels.softmax import absorb
from headwise.backends.cpu.kernels.tiles import Tile, Work, read_keys


@routine
def open_job(args: Forward, work: Work, job: int) -> tuple[int, int, int, int]:
    """Gives the job's split, its number of tiles, and its keys, from the start of a key block.

    Later rows come first. Under a causal mask they are the long jobs, and short ones then fill
    the gaps at the end.
    """
    call = args.call
    blocks = (call.n_rows + call.block_rows - 1) // call.block_rows
    per_block = args.queue.n_jobs // blocks
    block, stream = blocks - 1 - job // per_block, job % per_block // args.splits
    split, kv_heads = job % args.splits, call.heads // call.group
    entry, first_head = stream // kv_heads, stream % kv_heads * call.group
    n_tiles, start, stop = open_block(call, work, entry, first_head, block * call.block_rows)
    start = max(start - start % call.key_block, split * args.split_keys)
    return split, n_tiles, start, min(stop, (split + 1) * args.split_keys)


@routine
def blank_hidden_values(call: Call, work: Work, tile: Tile, key: int, n: int) -> None:
    """Copy these values to work.blanked, as 0 where no lane sees the key: 0 * NaN would be NaN."""
    read_keys(call, tile, work.blanked, work.value_pitch, call.v, key, n, call.d_v)
    for j in range(n):
        if not any_lane(work.scores[j] != -inf):
            fill(work.blanked.scalars + j * work.value_pitch, work.value_pitch, 0.0)


@routine
def weigh(call: Call, work: Work, tile: Tile, key: int, n: int) -> None:
    """Turn the scores into what multiplies the values."""
    scores, gains = work.scores, work.spare
    absorb(tile, scores, n, work.keep)
    if call.drop_threshold >= 0:
        write_gains(call, tile, gains, key, n)
        for j in range(n):
            scores[j] = scores[j] * gains[j]
