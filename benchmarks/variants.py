"""Score and mask functions against FlexAttention, and derivatives against SDPA's math backend."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from shutil import copytree, ignore_patterns
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import headwise
from benchmarks import processes, timing
from benchmarks.jobs import Job, Plan, Record
from headwise.backends.cpu.jit import cache_folder

HEADS, SIZE = 8, 64
REACH = 3  # of a 7 x 7 neighbourhood
FIRST_RESULTS = 3
MEMORY_ROWS = {
    "score_mod": "a learned table as score_mod, forward and backward",
    "jvp": "jvp",
    "penalty": "a gradient penalty",
}


def variants(plan: Plan) -> list[Job]:
    tokens, side = plan.tokens(2_048), round(plan.tokens(64 * 64) ** 0.5)
    return [
        Job("flex-table", partial(_table, tokens, plan.pairs)),
        Job("flex-neighbourhood", partial(_neighbourhood, side, plan.pairs), "masks.custom"),
        Job("flex-neighbourhood", partial(_neighbourhood, side, plan.pairs, True), "drop-in"),
        Job("jvp", partial(_jvp, tokens, plan.pairs)),
        Job("new-function", partial(_new_function, tokens)),
        *(
            Job(f"{row}-memory", partial(_memory, row, plan.tokens(n)), str(n))
            for row in MEMORY_ROWS
            for n in (4_000, 40_000)
        ),
    ]


def _inputs(tokens: int, heads: int = HEADS, seed: int = 0) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(3, 1, tokens, heads, SIZE, generator=generator).transpose(2, 3).unbind()


def _relative_bias(table: Tensor) -> Callable[..., Tensor]:
    middle = table.shape[1] // 2
    return lambda score, b, h, q_idx, kv_idx: score + table[h, q_idx - kv_idx + middle]


@torch.no_grad()
def _against_flex(ours: Callable[..., Any], tokens: int, pairs: int, **options: Any) -> Record:
    from torch.nn.attention.flex_attention import flex_attention

    qkv, theirs = _inputs(tokens), torch.compile(flex_attention, dynamic=False)
    times = timing.compare(partial(ours, *qkv), partial(theirs, *qkv, **options), pairs)
    return {"peer": "Compiled FlexAttention", **times}


def _table(tokens: int, pairs: int) -> Record:
    score_mod = _relative_bias(torch.randn(HEADS, 2 * tokens))
    ours = partial(headwise.attention, score_mod=score_mod)
    inputs = f"A relative-position table as `score_mod`, {tokens:,} tokens"
    return {"inputs": inputs, **_against_flex(ours, tokens, pairs, score_mod=score_mod)}


def _neighbourhood(side: int, pairs: int, drop_in: bool = False) -> Record:
    from torch.nn.attention.flex_attention import create_block_mask

    def near(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        rows, columns = q_idx // side - kv_idx // side, q_idx % side - kv_idx % side
        return (rows.abs() <= REACH) & (columns.abs() <= REACH)

    block_mask = create_block_mask(near, None, None, side**2, side**2, "cpu")
    ours = partial(headwise.attention, mask=headwise.masks.custom(near))
    if drop_in:
        ours = partial(headwise.compat.flex_attention.flex_attention, block_mask=block_mask)
    how = "the drop-in" if drop_in else "`masks.custom`"
    inputs = f"A 7 x 7 neighbourhood on {side} x {side}, through {how}"
    return {"inputs": inputs, **_against_flex(ours, side**2, pairs, block_mask=block_mask)}


def _jvp(tokens: int, pairs: int) -> Record:
    at = _inputs(tokens), _inputs(tokens, seed=1)
    ours, theirs = (
        partial(torch.func.jvp, run, *at)
        for run in (headwise.attention, scaled_dot_product_attention)
    )
    with sdpa_kernel(SDPBackend.MATH):
        times = timing.compare(ours, theirs, pairs)
    return {
        "inputs": f"`torch.func.jvp`, {tokens:,} tokens",
        "peer": "SDPA's math backend",
        **times,
    }


def _new_function(tokens: int) -> Record:
    """Each process gets a cache that has the kernels and no function."""
    headwise.attention(*_inputs(tokens))
    samples = []
    for _ in range(FIRST_RESULTS):
        with tempfile.TemporaryDirectory() as folder:
            copytree(
                cache_folder.folder(),
                Path(folder, "headwise"),
                ignore=ignore_patterns("function-*"),
            )
            process = processes.start(first_result, tokens, NUMBA_CACHE_DIR=folder)
            samples.append(processes.result(process))
    inputs = "A process's first result, with a new `score_mod` and the kernels cached"
    return {"inputs": inputs, "value": statistics.median(samples), "unit": "s"}


def first_result(tokens: int) -> float:
    qkv, score_mod = _inputs(tokens), _relative_bias(torch.randn(HEADS, 2 * tokens))
    start = time.perf_counter()
    headwise.attention(*qkv, score_mod=score_mod)
    return time.perf_counter() - start


def _memory(row: str, tokens: int) -> Record:
    threads = torch.get_num_threads()
    process = processes.start(peak_memory, row, tokens, threads, **processes.EXACT_MEMORY)
    return {
        "inputs": f"Peak memory, {MEMORY_ROWS[row]}, one causal head on {tokens:,} tokens",
        "value": processes.result(process) / 2**20,
        "unit": "MiB",
        "dense_mebibytes": 4 * tokens**2 / 2**20,
    }


def peak_memory(row: str, tokens: int, threads: int) -> int:
    attend = partial(headwise.attention, mask=headwise.masks.causal())

    def step(n: int) -> object:
        qkv = tuple(x.requires_grad_(row != "jvp") for x in map(torch.clone, _inputs(n, 1)))
        if row == "jvp":
            return torch.func.jvp(attend, qkv, _inputs(n, 1, seed=1))
        if row == "score_mod":
            table = torch.zeros(1, 2 * n, requires_grad=True)
            return attend(*qkv, score_mod=_relative_bias(table)).square().sum().backward()
        grads = torch.autograd.grad(attend(*qkv).square().sum(), qkv, create_graph=True)
        return sum(x.square().sum() for x in grads).backward()

    timing.use_threads(threads)
    step(512)  # loading the kernels and starting the threads are not counted
    return processes.peak_growth(partial(step, tokens))
