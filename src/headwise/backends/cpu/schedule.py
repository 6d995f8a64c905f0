"""How a call is cut into jobs. Each job owns its outputs, so the order they run in is free."""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from headwise.backends.cpu.abi import split_start
from headwise.backends.cpu.isa import DECODE_KEY_BLOCK, DECODE_LANES, Isa
from headwise.core.pages import ranges
from headwise.core.sizes import Sizes
from headwise.core.spans import Term

_BLOCK_BYTES = 2**20  # a block's queries and sums may pass the L2 cache: they are read in order
_MAX_BLOCK_ROWS = 512
_JOBS_PER_THREAD = 8  # so that uneven jobs even out
_MAX_BATCH = 12
_MAX_JOB_HEADS = 8
_SPLIT_ROWS = 64  # up to this many rows for a KV head, split-K cuts the keys
_MAX_BLOCK_TOKENS = 128  # a chunk of their depth stays in the L2 cache beside the weights
_ALWAYS_STREAMED_TOKENS, _MAX_STREAMED_TOKENS = 12, 64
_PARTS_PER_THREAD, _STREAMED_PARTS = 4, 2  # a streamed job starts with no weights on their way
_MIN_JOB_FEATURES = 48
SLOW_WORK = 2**33  # multiply-adds in float32 that take one core about a quarter of a second


class ForwardPlan(NamedTuple):
    kernel: str
    block_rows: int
    key_block: int
    job_heads: int
    splits: int
    n_blocks: int  # of rows. Each has a job for every split and every `job_heads` KV heads


class PartsPlan(NamedTuple):
    block_rows: int
    parts: int


class LinearPlan(NamedTuple):
    block_tokens: int
    whole_blocks: int  # the first blocks are one job each
    parts: int  # the jobs of each later block
    blocks: int

    @property
    def n_jobs(self) -> int:
        return self.whole_blocks + (self.blocks - self.whole_blocks) * self.parts


def work(sizes: Sizes) -> int:
    """Roughly the multiply-adds of a forward pass; reading a key counts as four rows."""
    rows = sizes.heads * sizes.n_q + 4 * sizes.kv_heads
    return math.prod(sizes.lead) * rows * sizes.n_k * (sizes.d_k + sizes.d_v + 16)


def is_slow(
    passes: int, sizes: Sizes, terms: tuple[Term, ...], itemsize: int, threads: int
) -> bool:
    """Whether a launch may keep Ctrl-C waiting. Unlike `work`, this errs on the slow side.

    It counts whole tiles, a score's options as 64 multiply-adds, and a tile's set-up as 32 keys.
    """
    rows = math.prod(sizes.lead) * sizes.kv_heads * (sizes.group * sizes.n_q + 15 & -16)
    per_key = passes * rows * (sizes.d_k + sizes.d_v + 64) * itemsize // 4
    keys, limit = float(sizes.n_k), threads * SLOW_WORK
    if terms and per_key * (keys + 32) > limit:
        keys = min(keys, sum(float((term.stop - term.start).clip(0).mean()) for term in terms))
    return per_key * (keys + 32) > limit


@lru_cache(maxsize=256)
def plan_forward(
    sizes: Sizes,
    isa: Isa,
    itemsize: int,
    threads: int,
    training: bool = False,
    interleaved: bool = False,
) -> ForwardPlan:
    """The kernel and the splits decide the output's bits, so only the rows may choose them.

    `interleaved` says that a token's KV heads lie side by side.
    """
    batch_heads, rows = math.prod(sizes.lead) * sizes.kv_heads, sizes.group * sizes.n_q
    splits, job_heads = count_splits(sizes.n_k) if rows <= _SPLIT_ROWS else 1, 1
    # Backward must get the same scores to the last bit, and decode sums them in another order.
    if rows <= isa.few_rows and not training:
        kernel, block_rows, key_block = "decode", _round_up(rows, DECODE_LANES), DECODE_KEY_BLOCK
        if interleaved:
            most = batch_heads * splits // (2 * threads if threads > 1 else 1)
            choices = range(2, min(most, _MAX_JOB_HEADS) + 1)
            job_heads = max((n for n in choices if sizes.kv_heads % n == 0), default=1)
    else:
        wanted = _ceil(threads * _JOBS_PER_THREAD, batch_heads * splits) if threads > 1 else 1
        row_bytes = (sizes.d_k + sizes.d_v) * itemsize
        block_rows = _block_rows(rows, row_bytes, isa.lanes(itemsize), wanted)
        kernel, key_block = "prefill", isa.key_block
    blocks = math.prod(sizes.lead) * _ceil(rows, block_rows)
    return ForwardPlan(kernel, block_rows, key_block, job_heads, splits, blocks)


def row_limits(isa: Isa) -> tuple[int, int]:
    """The numbers of rows past which `plan_forward` sums in another order."""
    return isa.few_rows, _SPLIT_ROWS


def as_padded(sizes: Sizes, row_bounds: np.ndarray) -> Sizes:
    """A varlen call's sequences, as if each had as many queries as the longest."""
    rows = np.diff(row_bounds)
    return sizes._replace(lead=(int(np.count_nonzero(rows)),), n_q=int(rows.max()) // sizes.group)


def varlen_blocks(row_bounds: np.ndarray, block_rows: int) -> np.ndarray:
    """The entry and the first row of every block. As in a batch, later rows come first."""
    counts = -(-np.diff(row_bounds) // block_rows)
    entries, blocks = ranges(0 * counts, counts)
    listed = np.stack([entries, row_bounds[entries] + blocks * block_rows], 1)
    return listed[np.argsort(-blocks, kind="stable")]


def count_splits(n_k: int) -> int:
    return next(n for n in itertools.count(1) if split_start(n) >= n_k)


def batch_jobs(n_jobs: int, threads: int) -> tuple[int, int]:
    """How many to draw at once, and until when. The last are drawn singly, to end together."""
    batch = max(1, min(_MAX_BATCH, n_jobs // (4 * threads)))
    return batch, n_jobs - 3 * batch * threads


def plan_backward(sizes: Sizes, groups: int, isa: Isa, itemsize: int, threads: int) -> PartsPlan:
    """Row blocks and key blocks are each partitioned round-robin into `parts`.

    In round r, job p takes the rows of part p against the keys of part p + r. No two jobs of a
    round share a query or a key, so gradients add up in place, in a fixed order.
    """
    rows, lanes = sizes.group * sizes.n_q, isa.lanes(itemsize)
    most = max(1, min(_ceil(rows, lanes), _ceil(sizes.n_k, isa.key_block)))
    parts = _fewest_parts(groups, threads, most)
    row_bytes = (3 * sizes.d_k + 2 * sizes.d_v) * itemsize
    return PartsPlan(_block_rows(rows, row_bytes, lanes, 4 * parts if parts > 1 else 1), parts)


def plan_jvp(sizes: Sizes, isa: Isa, itemsize: int, threads: int) -> int:
    """The rows of a job."""
    batch_heads, rows = math.prod(sizes.lead) * sizes.kv_heads, sizes.group * sizes.n_q
    wanted = _ceil(threads * _JOBS_PER_THREAD, batch_heads) if threads > 1 else 1
    return _block_rows(rows, (2 * sizes.d_k + sizes.d_v) * itemsize, isa.lanes(itemsize), wanted)


def plan_summary(sizes: Sizes, isa: Isa, itemsize: int, threads: int) -> PartsPlan:
    """A head's row blocks go round-robin into `parts`, each with its own sums over the rows."""
    rows, lanes = sizes.n_q, isa.lanes(itemsize)
    parts = _fewest_parts(math.prod(sizes.lead) * sizes.heads, threads, _ceil(rows, lanes))
    wanted = 8 * parts if parts > 1 else 1
    return PartsPlan(_block_rows(rows, 2 * sizes.d_k * itemsize, lanes, wanted), parts)


def streams_faster(tokens: int, isa: Isa, by_rows: bool, widened: bool) -> bool:
    """Whether the micro-kernels for few tokens beat tiles, some of whose lanes would be empty.

    The factors are the speed of dot products over that of a full tile. Reading the weights by
    columns, or widening them in 256-bit registers, pays only for the fewest tokens.
    """
    lanes = isa.lanes(4)
    if tokens <= _ALWAYS_STREAMED_TOKENS:
        return True
    if tokens > _MAX_STREAMED_TOKENS or not by_rows:
        return False
    if isa.register_bytes == 64:  # half a tile is wide enough to run at full speed
        return tokens <= (0.9 if widened else 0.75) * _round_up(tokens, lanes // 2)
    return not widened and (tokens <= lanes or tokens < 0.9 * _round_up(tokens, lanes))


def plan_linear(tokens: int, features: int, isa: Isa, threads: int, streaming: bool) -> LinearPlan:
    """Equal blocks of tokens, the last of which are cut by features to even the threads out."""
    lanes, most = isa.lanes(4), _ceil(features, _MIN_JOB_FEATURES)
    if streaming:
        return LinearPlan(tokens, 0, min(_STREAMED_PARTS * threads, most) if threads > 1 else 1, 1)
    block_tokens = _round_up(_ceil(tokens, _ceil(tokens, _MAX_BLOCK_TOKENS)), lanes)
    blocks = _ceil(tokens, block_tokens)
    if threads == 1:
        return LinearPlan(block_tokens, blocks, 1, blocks)
    whole = max(0, blocks - threads) // threads * threads
    parts = min(max(_ceil(_PARTS_PER_THREAD * threads, blocks - whole), _PARTS_PER_THREAD), most)
    return LinearPlan(block_tokens, whole, parts, blocks)


def _fewest_parts(batch_heads: int, threads: int, most: int) -> int:
    """The fewest parts for which equal jobs keep the threads busy 90% of the time."""
    for parts in range(1, min(threads, most)):
        if batch_heads * parts >= max(threads, 0.9 * _round_up(batch_heads * parts, threads)):
            return parts
    return min(threads, most)


def _block_rows(rows: int, row_bytes: int, lanes: int, wanted_blocks: int) -> int:
    """Equal blocks of whole tiles that fit the cache; more of them if wanted, down to 64 rows."""
    largest = max(lanes, min(_MAX_BLOCK_ROWS, _BLOCK_BYTES // max(row_bytes, 1)))
    blocks = max(_ceil(rows, largest), min(wanted_blocks, _ceil(rows, 64)))
    return _round_up(_ceil(rows, blocks), lanes)


def _ceil(n: int, unit: int) -> int:
    return -(-n // unit)


def _round_up(n: int, unit: int) -> int:
    return _ceil(n, unit) * unit
