"""What the prefill and decode kernels share: their jobs, their softmax and their results."""

from math import inf

from ..abi import ForwardArgs, Operand, Params, split_start
from ..jit.pointers import at
from ..jit.routines import inlined, routine
from ..jit.simd import any_lane
from .dropout import write_dropout_mask
from .keys import read_keys
from .operands import fill
from .scores import init_block
from .softmax import online_softmax, write_stats
from .tiles import Tile, Workspace

first_key_of = inlined(split_start)


@routine
def locate_job(args: ForwardArgs, job: int) -> tuple[int, int, int, int]:
    """Its batch entry, first head, first row and split.

    Later rows come first. Under a causal mask they are the long jobs, and short ones then fill
    the gaps at the end.
    """
    params = args.params
    job_group = params.job_heads * params.group
    rest, split = divmod(job, args.splits)
    block, head = divmod(rest, params.heads // job_group)
    if args.blocks:
        listed = at(args.rows.scalars.int64, args.blocks) + 2 * block
        return listed[0], head * job_group, listed[1], split
    per_entry = (params.n_rows + params.block_rows - 1) // params.block_rows
    from_end, entry = divmod(block, args.n_blocks // per_entry)
    return entry, head * job_group, (per_entry - 1 - from_end) * params.block_rows, split


@routine
def init_job(args: ForwardArgs, work: Workspace, job: int) -> tuple[int, int, int, int]:
    """Returns the job's split, its number of tiles, and its keys, from the start of a key block."""
    params = args.params
    entry, first_head, first_row, split = locate_job(args, job)
    n_tiles, start, stop = init_block(params, work, entry, first_head, first_row)
    start -= start % params.key_block
    if args.splits > 1:
        start, stop = max(start, first_key_of(split)), min(stop, first_key_of(split + 1))
    return split, n_tiles, start, stop


@routine
def zero_hidden_values(params: Params, work: Workspace, tile: Tile, key: int, n: int) -> None:
    """Copy these values to work.cleaned, as 0 where no lane sees the key: 0 * NaN would be NaN."""
    read_keys(params, tile, work.cleaned, work.value_pitch, params.v, key, n, params.d_v)
    for j in range(n):
        if not any_lane(work.scores[j] != -inf):
            fill(work.cleaned.scalars + j * work.value_pitch, work.value_pitch, 0.0)


@routine
def softmax_and_dropout(params: Params, work: Workspace, tile: Tile, key: int, n: int) -> None:
    """Turn the scores into the unnormalised weights that multiply the values."""
    scores, drop_mask = work.scores, work.temp
    online_softmax(tile, scores, n, work.rescale)
    if params.dropout.threshold >= 0:
        write_dropout_mask(params, tile, drop_mask, key, n)
        for j in range(n):
            scores[j] = scores[j] * drop_mask[j]


@inlined
def output_of(args: ForwardArgs) -> Operand:
    return args.partials if args.splits > 1 else args.out


@routine
def save_stats(args: ForwardArgs, tile: Tile, split: int) -> None:
    if args.splits > 1:
        skip = split * args.split_step + args.params.d_v * args.partials.column_step
        write_stats(args.params, tile, args.partials, skip)
    elif args.stats.address:
        write_stats(args.params, tile, args.stats, 0)
