"""A forward call, planned and packed, with the addresses of q, k, v and the output left open."""

import math
from array import array
from typing import Any, NamedTuple

import numpy as np

from headwise.backends.cpu import abi, isa, packing, schedule, threads
from headwise.backends.cpu.abi import Call, Forward, Merge, address, operand, word_of
from headwise.backends.cpu.jit import disk_cache
from headwise.core.arrays import Array
from headwise.core.problem import Problem

_Q, _K, _V = (word_of(Forward, "call") + word_of(Call, name) for name in "qkv")
_OUT, _STATS = word_of(Forward, "out"), word_of(Forward, "stats")
_MERGED, _PARTS, _PART_STATS = (word_of(Merge, name) for name in ("out", "parts", "part_stats"))


class _Merging(NamedTuple):
    """The second step of a call whose keys are split."""

    kernel: disk_cache.Kernel
    record: array
    parts_bytes: int
    stats_bytes: int


class Launch(NamedTuple):
    kernel: disk_cache.Kernel
    record: array
    work: int
    threads: int
    merging: _Merging | None
    alive: list[Any]  # what the records point to

    def run(self, q: Array, k: Array, v: Array, out: Array) -> None:
        """The arrays have the shapes, strides and types that it was planned for."""
        record, merging = self.record[:], self.merging
        record[_Q], record[_K], record[_V] = address(q), address(k), address(v)
        if merging is None:
            record[_OUT] = address(out)
            threads.run(self.kernel, record, self.threads)
            return
        scratch, merge = (
            np.empty(merging.parts_bytes + merging.stats_bytes, "u1"),
            merging.record[:],
        )
        record[_OUT] = merge[_PARTS] = address(scratch)
        record[_STATS] = merge[_PART_STATS] = record[_OUT] + merging.parts_bytes
        merge[_MERGED] = address(out)
        threads.run(self.kernel, record, self.threads)
        threads.run(merging.kernel, merge, threads.worth(merging.parts_bytes))


def plan(problem: Problem, out: Array, stats: Array | None, training: bool) -> Launch:
    sizes, double, alive = problem.sizes, out.itemsize == 8, list[Any]([problem.terms])
    work = schedule.work(sizes)
    n_threads = threads.worth(work)
    cut = schedule.plan_forward(sizes, isa.current(), out.itemsize, n_threads, training)
    steps, merging = (0, 0), None
    if cut.splits > 1:
        merge = Merge.pack(
            abi.queue(math.prod(sizes.rows)),
            abi.axes(sizes.lead),
            len(sizes.lead),
            sizes.heads,
            sizes.n_q,
            sizes.d_v,
            cut.splits,
            0,
            0,
            operand(out),
            operand(stats),
        )
        # The first kernel writes each split's results, laid out like these, one after another.
        out, stats = (np.empty((*sizes.rows, n), f"f{out.itemsize}") for n in (sizes.d_v, 2))
        steps = out.nbytes, stats.nbytes
        sizes_in_bytes = (cut.splits * step for step in steps)
        merging = _Merging(disk_cache.kernel("combine", double), array("q", merge), *sizes_in_bytes)
    call = packing.describe(problem, alive, cut.block_rows, cut.key_block)
    results = operand(out), operand(stats), *steps
    record = Forward.pack(abi.queue(cut.jobs), cut.splits, cut.split_keys, *results, call)
    kernel = disk_cache.kernel(cut.kernel, double)
    return Launch(kernel, array("q", record), work, n_threads, merging, alive)
