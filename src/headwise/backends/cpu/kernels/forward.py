"""What the prefill and decode kernels share: their jobs, their softmax and their results."""

from math import inf
from typing import Any

from ..abi import ForwardArgs, Operand, Params, split_start
from ..jit.pointers import at, full
from ..jit.routines import inlined, routine
from ..jit.simd import Vec, any_lane, where
from .dropout import write_dropout_mask
from .scores import FULL, init_block
from .softmax import finalize_softmax, online_softmax, write_stats
from .tiles import Tile, Workspace

first_key_of = inlined(split_start)

_PLAIN, _SEPARATED, _SCALED = range(3)  # a job's attempts
_SUM_SCALE = 2.0**-32  # exact, and less than one over any number of keys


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


def with_retries(attempt_job: Any) -> Any:
    """A job that is run again, with more care, while its output is not finite.

    The first attempt takes no care, and so costs nothing more. The second keeps non-finite values
    from the queries that hide them. If a query's output is still not finite, its sum may have
    overflowed before it was normalised, so the third scales its weights down. A query whose output
    was finite gets the same bits from every attempt.
    """

    @inlined
    def run_job(args: ForwardArgs, work: Workspace, job: int) -> None:
        work.attempt, work.needs_retry = _PLAIN, 1
        while work.needs_retry and work.attempt <= _SCALED:
            work.needs_retry = 0
            attempt_job(args, work, job)
            work.attempt += 1

    return run_job


@inlined
def separates_non_finite(work: Workspace, kind: int) -> bool:
    """Whether this tile's product with the values goes through non_finite.py."""
    return work.attempt != _PLAIN and kind != FULL


@routine
def softmax_and_dropout(params: Params, work: Workspace, tile: Tile, key: int, n: int) -> None:
    """Turn the scores into the unnormalised weights that multiply the values.

    In a retry, work.additive becomes 1 for each visible pair and 0 for the others.
    """
    scores, drop_mask = work.scores, work.temp
    if work.attempt != _PLAIN:
        for j in range(n):
            work.additive[j] = where(scores[j] == -inf, 0, full(scores, 1))
    online_softmax(tile, scores, n, work.rescale)
    if params.dropout.threshold >= 0:
        write_dropout_mask(params, tile, drop_mask, key, n)
        for j in range(n):
            scores[j] = scores[j] * drop_mask[j]
    if work.attempt == _SCALED:
        for j in range(n):
            scores[j] = scores[j] * tile.sum_scale[0]


@inlined
def finalize_tile(params: Params, work: Workspace, tile: Tile, split: int) -> None:
    """work.rescale gets the factor that turns the tile's sums into its output."""
    finalize_softmax(params, work, tile, split == 0)
    if work.attempt == _SCALED:
        work.rescale[0] = work.rescale[0] / tile.sum_scale[0]


@inlined
def check_output(work: Workspace, tile: Tile, zeros: Vec) -> None:
    """`zeros` is 0 times each query's output, summed: NaN unless that output is finite."""
    failed = (zeros != 0) & (tile.row_sum[0] > 0)  # no retry would mend a NaN among the scores
    tile.sum_scale[0] = where(failed, full(tile.sum_scale, _SUM_SCALE), 1)
    if any_lane(failed):
        work.needs_retry = 1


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
