"""Decoding: a paged KV cache against a contiguous one, and `generate` against SDPA."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import models, timing
from benchmarks.jobs import Job, Plan, Record
from headwise.compat.flash_attn import flash_attn_with_kvcache

SEQUENCES, KEYS, PAGE = 16, 1000, 16
HEADS, KV_HEADS, SIZE = 32, 8, 128
NEW_TOKENS = 32


def paged(plan: Plan) -> list[Job]:
    return [
        Job("paged", partial(_paged, plan, "float32", heads_first=False)),
        Job("paged-bf16", partial(_paged, plan, "bfloat16", heads_first=False)),
        Job("paged-heads-first", partial(_paged, plan, "float32", heads_first=True)),
    ]


def generate(plan: Plan) -> list[Job]:
    return [
        Job("smollm2-generate-long", partial(_generate, plan, plan.tokens(models.LONG_PROMPT))),
        Job("smollm2-generate-short", partial(_generate, plan, 20)),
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


def _generate(plan: Plan, tokens: int) -> Record:
    """Each sample continues from one prefill's cache, which is of `generate`'s default class."""
    ours, theirs = models.load(models.DECODER)
    prompt, count = models.token_ids(1, tokens + 1), plan.tokens(NEW_TOKENS)
    with torch.no_grad():
        cache = ours(prompt[:, :-1], logits_to_keep=1).past_key_values

    def continue_with(model: Any) -> Tensor:
        result = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            past_key_values=cache,
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        cache.crop(-count)
        return torch.cat(result.logits)

    times = timing.compare(partial(continue_with, ours), partial(continue_with, theirs), plan.pairs)
    inputs = f"SmolLM2-135M, {count} tokens after a {tokens:,}-token prompt"
    return {"inputs": inputs, "tokens": count, **times}
