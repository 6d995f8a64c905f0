"""Ring attention: real gloo processes, on loopback."""

import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import headwise
from benchmarks import processes, timing
from benchmarks.jobs import Job, Plan, Record
from benchmarks.rows import Row, Workload
from headwise import distributed, masks

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
SPEED = Row("ring-speed", 1, 2, 16_384, 16_384, 64, "causal")
MEMORY = Row("ring-memory", 1, 1, 65_536, 65_536, 32, "causal", backward=True)


def ring(plan: Plan) -> list[Job]:
    memory = [Job(MEMORY.name, partial(_memory, plan, size), str(size)) for size in (1, 2, 3, 4)]
    return [Job(SPEED.name, partial(_speed, plan)), *memory]


def _speed(plan: Plan) -> Record:
    row = SPEED.within(plan)
    times, _ = _on_ranks(2, _time_against_one_rank, row.n_k, plan.pairs)
    return {"inputs": row.describe(), **times}


def _memory(plan: Plan, size: int) -> Record:
    row, threads = MEMORY.within(plan), max(1, torch.get_num_threads() // size)
    peak = max(_on_ranks(size, _peak_of_rank, row.n_k, threads, **processes.EXACT_MEMORY))
    return {"inputs": row.describe(), "ranks": size, "value": peak / 2**20, "unit": "MiB"}


def _on_ranks(size: int, function: Callable[..., Any], *arguments: Any, **variables: str) -> list:
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        started = [
            processes.start(function, (store, rank, size), *arguments, **LOOPBACK, **variables)
            for rank in range(size)
        ]
        try:
            return [processes.result(process) for process in started]
        finally:
            for process in started:
                process.kill()


def _join(store: str, rank: int, size: int) -> None:
    dist.init_process_group("gloo", store, timedelta(minutes=5), world_size=size, rank=rank)


def _across_ranks(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return distributed.attention(q, k, v, zigzag=True, mask=masks.causal())


def _time_against_one_rank(place: tuple[str, int, int], tokens: int, pairs: int) -> Record:
    """One rank is plain `headwise.attention`, on rank 0, while rank 1 waits."""
    _join(*place)
    timing.use_threads(1)
    work = Workload(SPEED.resized(lambda _: tokens))
    slices = [distributed.shard(x, zigzag=True) for x in (work.q, work.k, work.v)]
    together = partial(_across_ranks, *slices)
    alone = partial(headwise.attention, work.q, work.k, work.v, mask=masks.causal())
    timing.check_agreement(distributed.unshard(together(), zigzag=True), alone())

    def until_all_finish(call: timing.Call) -> float:
        dist.barrier()
        start = time.perf_counter()
        call()
        dist.barrier()
        return time.perf_counter() - start

    on_first = alone if dist.get_rank() == 0 else lambda: None
    times = timing.summarize_pairs(
        (until_all_finish(together), until_all_finish(on_first)) for _ in range(pairs)
    )
    dist.destroy_process_group()
    return times


def _peak_of_rank(place: tuple[str, int, int], tokens: int, threads: int) -> int:
    def step(total: int) -> object:
        share = total // dist.get_world_size()
        share += dist.get_rank() < total % dist.get_world_size()
        return Workload(MEMORY.resized(lambda _: share)).call(_across_ranks)()

    _join(*place)
    timing.use_threads(threads)
    step(2048)  # loading the kernels and starting the threads are not counted
    peak = processes.peak_growth(partial(step, tokens))
    dist.destroy_process_group()
    return peak
