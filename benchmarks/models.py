"""Whole models, accelerated, against the same weights with `attn_implementation="sdpa"`."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

import headwise
from benchmarks import timing
from benchmarks.jobs import Job, Plan, Record
from benchmarks.rows import spread_lengths

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG_PROMPT = 8000
WARM_UP_TOKENS = 256  # for the rows whose one call takes many seconds
DECODED_TOKENS = 4


def models(plan: Plan) -> list[Job]:
    return [
        Job("minilm", partial(_encode, plan)),
        Job("minilm-training", partial(_train, plan)),
        Job("smollm2-decode-long", partial(_decode, plan, plan.tokens(LONG_PROMPT))),
        Job("smollm2-decode-short", partial(_decode, plan, 20)),
    ]


def long_prefill(plan: Plan) -> list[Job]:
    return [Job("smollm2-prefill", partial(_prefill, plan))]


@torch.no_grad()
def _encode(plan: Plan) -> Record:
    longest = plan.tokens(512)
    batch = _padded_texts(16, longest)
    ours, theirs = (partial(_encoding, batch, model) for model in _load(ENCODER))
    times = timing.compare(ours, theirs, plan.pairs)
    inputs = f"all-MiniLM-L6-v2, inference on 16 padded texts of up to {longest} tokens"
    return {"inputs": inputs, "tokens": int(batch["attention_mask"].sum()), **times}


def _train(plan: Plan) -> Record:
    longest = plan.tokens(512)
    batch, small = _padded_texts(8, longest), _padded_texts(2, min(longest, WARM_UP_TOKENS))
    both = _load(ENCODER)
    with torch.no_grad():  # before dropout is on, since the two drop different weights
        timing.check_agreement(*(_encoding(small, model) for model in both))

    def step(model: Any, optimizer: Any, texts: dict[str, Tensor]) -> None:
        optimizer.zero_grad()
        _encoding(texts, model).square().mean().backward()
        optimizer.step()

    steps = [partial(step, x.train(), torch.optim.AdamW(x.parameters(), 1e-5)) for x in both]
    for warm_up in steps:
        warm_up(small)
    times = timing.alternate(partial(steps[0], batch), partial(steps[1], batch), plan.pairs)
    inputs = f"all-MiniLM-L6-v2, training on 8 padded texts of up to {longest} tokens"
    return {"inputs": inputs, "tokens": int(batch["attention_mask"].sum()), **times}


@torch.no_grad()
def _prefill(plan: Plan) -> Record:
    tokens, both = plan.tokens(LONG_PROMPT), _load(DECODER)
    prompt, logits = _token_ids(1, tokens), {}

    def prefill(side: int, ids: Tensor) -> None:
        logits[side] = both[side](ids, logits_to_keep=1).logits

    for side in 0, 1:
        prefill(side, prompt[:, :WARM_UP_TOKENS])
    timing.check_agreement(*logits.values())
    times = timing.alternate(partial(prefill, 0, prompt), partial(prefill, 1, prompt), plan.pairs)
    timing.check_agreement(*logits.values())
    return {"inputs": f"SmolLM2-135M, time to first token, {tokens:,}-token prompt", **times}


@torch.no_grad()
def _decode(plan: Plan, tokens: int) -> Record:
    ours, theirs = _load(DECODER)
    prompt, following = _token_ids(1, tokens + DECODED_TOKENS).split([tokens, DECODED_TOKENS], 1)
    cache = ours(prompt, logits_to_keep=1).past_key_values  # one prefill serves every sample

    def decode(model: Any) -> Tensor:
        logits = [model(token, past_key_values=cache).logits for token in following.split(1, 1)]
        cache.crop(-DECODED_TOKENS)
        return torch.cat(logits)

    times = timing.compare(partial(decode, ours), partial(decode, theirs), plan.pairs)
    inputs = f"SmolLM2-135M, decoding, {tokens:,}-token prompt"
    return {"inputs": inputs, "tokens": DECODED_TOKENS, **times}


def _load(name: str) -> tuple[Any, Any]:
    """(ours, theirs)."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModelForCausalLM if name == DECODER else transformers.AutoModel
    theirs = kind.from_pretrained(name, attn_implementation="sdpa", dtype=torch.float32).eval()
    # Both are copies, so that neither reads its weights from a mapped file.
    return headwise.accelerate(copy.deepcopy(theirs)), copy.deepcopy(theirs)


def _encoding(texts: dict[str, Tensor], model: Any) -> Tensor:
    """The hidden states, without padding."""
    return model(**texts).last_hidden_state[texts["attention_mask"].bool()]


def _padded_texts(count: int, longest: int) -> dict[str, Tensor]:
    real = torch.arange(longest) < torch.from_numpy(spread_lengths(count, longest))[:, None]
    return {"input_ids": _token_ids(count, longest) * real, "attention_mask": real.long()}


def _token_ids(*shape: int) -> Tensor:
    return torch.randint(1000, 20000, shape, generator=torch.Generator().manual_seed(0))
