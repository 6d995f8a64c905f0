"""What the prefill and decode kernels share: their jobs, their softmax and their results."""

from math import inf

from ..abi import ForwardArgs, Operand, Params
from ..jit.routines import inlined, routine
from ..jit.simd import any_lane
from .dropout import write_dropout_mask
from .operands import fill
from .scores import init_block
from .softmax import online_softmax, write_stats
from .tiles import Tile, Workspace, read_keys


@routine
def locate_job(args: ForwardArgs, job: int) -> tuple[int, int, int, int]:
    """Its batch entry, first head, first row and split.

    Later rows come first. Under a causal mask they are the long jobs, and short ones then fill
    the gaps at the end.
    """
    params = args.params
    blocks = (params.n_rows + params.block_rows - 1) // params.block_rows
    from_end, rest = divmod(job, args.n_jobs // blocks)
    batch_head, split = divmod(rest, args.splits)
    entry, kv_head = divmod(batch_head, params.heads // params.group)
    return entry, kv_head * params.group, (blocks - 1 - from_end) * params.block_rows, split


@routine
def init_job(args: ForwardArgs, work: Workspace, job: int) -> tuple[int, int, int, int]:
    """Returns the job's split, its number of tiles, and its keys, from the start of a key block."""
    params = args.params
    entry, first_head, first_row, split = locate_job(args, job)
    n_tiles, start, stop = init_block(params, work, entry, first_head, first_row)
    start = max(start - start % params.key_block, split * args.split_keys)
    return split, n_tiles, start, min(stop, (split + 1) * args.split_keys)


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
