"""Decoding: a paged KV cache against a contiguous one."""

from functools import partial

import torch

from benchmarks import timing
from benchmarks.jobs import Job, Plan, Record
from headwise.compat.flash_attn import flash_attn_with_kvcache

SEQUENCES, KEYS, PAGE = 16, 1000, 16
HEADS, KV_HEADS, SIZE = 32, 8, 128


def paged(plan: Plan) -> list[Job]:
    return [
        Job("paged", partial(_paged, plan, "float32", heads_first=False)),
        Job("paged-bf16", partial(_paged, plan, "bfloat16", heads_first=False)),
        Job("paged-heads-first", partial(_paged, plan, "float32", heads_first=True)),
    ]


def _paged(plan: Plan, dtype: str, heads_first: bool) -> Record:
    generator, keys = torch.Generator().manual_seed(0), plan.tokens(KEYS)
    width = -(-keys // PAGE)
    table = torch.randperm(SEQUENCES * width, generator=generator).view(SEQUENCES, width).int()
    q, k, v = (
        torch.randn(*shape, SIZE, generator=generator).to(getattr(torch, dtype))
        for shape in [(SEQUENCES, 1, HEADS), *[(table.numel(), PAGE, KV_HEADS)] * 2]
    )
    whole = [x[table].flatten(1, 2) for x in (k, v)]
    if heads_first:
        whole = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in whole]
    step = partial(flash_attn_with_kvcache, q, cache_seqlens=torch.full((SEQUENCES,), keys))
    times = timing.compare(
        partial(step, k, v, block_table=table), partial(step, *whole), plan.pairs
    )
    layout = "(batch, heads, tokens, size)" if heads_first else "(batch, tokens, heads, size)"
    return {"inputs": f"{keys:,} keys, {dtype}, against a cache stored as {layout}", **times}
