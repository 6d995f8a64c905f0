"""`generate` on pretrained decoders, against torch, a plain read of the weights, and llama.cpp."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

import headwise
from benchmarks import models, prose, timing
from benchmarks.jobs import Job, Plan, Record
from benchmarks.peers import CannotRun, llama_cpp
from headwise.core.timing import seconds_per_call

GPT2 = "openai-community/gpt2"
SHORT_PROMPT, PROMPT, NEW_TOKENS = 20, 300, 32
GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def decoders(plan: Plan) -> list[Job]:
    return [
        Job(f"smollm2-{dtype}", partial(_decode, plan, dtype, peer), peer)
        for dtype in ("float32", "bfloat16")
        for peer in ("torch", "read", "llama.cpp")
    ]


def generate(plan: Plan) -> list[Job]:
    long_prompt = plan.tokens(models.LONG_PROMPT)
    return [
        Job("first-token", partial(_first_token, plan, "float32")),
        Job("first-token-bfloat16", partial(_first_token, plan, "bfloat16")),
        Job("eight-sequences", partial(_against_torch, plan, models.DECODER, 8, SHORT_PROMPT)),
        Job("gpt2", partial(_against_torch, plan, GPT2, 1, SHORT_PROMPT)),
        Job("whisper", partial(_transcribe, plan)),
        Job("after-8000", partial(_against_torch, plan, models.DECODER, 1, long_prompt)),
    ]


def _load(name: str, dtype: str = "float32") -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM

    return models.both(models.pretrained(AutoModelForCausalLM, name).to(getattr(torch, dtype)))


def _prompts(name: str, batch: int, tokens: int) -> Tensor:
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(name)(prose.document(), verbose=False).input_ids
    return torch.tensor(ids[: batch * tokens]).view(batch, tokens)


@torch.no_grad()
def _continuations(both: tuple[Any, ...], prompts: Tensor, count: int) -> list[timing.Call]:
    """Each call generates `count` tokens, from a cache that already holds the prompt."""
    prefilled = both[0](prompts[:, :-1], logits_to_keep=1).past_key_values

    def continue_with(model: Any, cache: Any) -> Tensor:
        given = {"attention_mask": torch.ones_like(prompts), "cache": cache}
        result = model.generate(prompts, **given, max_new_tokens=count, **GREEDY, pad_token_id=0)
        if len(result.logits) != count:
            raise timing.Disagreement("the text ended early")
        cache.crop(-count)
        return result.logits[0].to(model.dtype)  # in 16 bits, the next token may differ

    return [partial(continue_with, model, copy.deepcopy(prefilled)) for model in both]


def _decode(plan: Plan, dtype: str, peer: str) -> Record:
    both, count = _load(models.DECODER, dtype), plan.tokens(NEW_TOKENS)
    ours, theirs = _continuations(both, _prompts(models.DECODER, 1, SHORT_PROMPT + 1), count)
    record = {"inputs": f"SmolLM2-135M in {dtype}", "tokens": count}
    if peer == "torch":
        return record | timing.compare(ours, theirs, plan.pairs)
    if peer == "read":
        size = sum(parameter.nbytes for parameter in both[0].parameters())
        weights = torch.ones(size // 4)
        return record | timing.share_of_limit(ours, count * size, weights.sum, size, plan.pairs)
    try:
        with llama_cpp.decoder(both[1], count) as their_seconds:
            ours()
            samples = [(seconds_per_call(ours), their_seconds()) for _ in range(plan.pairs)]
    except (CannotRun, ModuleNotFoundError) as reason:
        return record | {"reason": str(reason)}
    return record | timing.summarize_pairs(samples)


def _against_torch(plan: Plan, name: str, batch: int, tokens: int) -> Record:
    count = plan.tokens(NEW_TOKENS)
    calls = _continuations(_load(name), _prompts(name, batch, tokens + 1), count)
    prompts = f"{batch} prompts" if batch > 1 else "a prompt"
    inputs = f"{name.partition('/')[2]}, {count} tokens after {prompts} of {tokens:,}"
    times = timing.compare(*calls, plan.pairs)
    return {"inputs": inputs, "peer": "torch", "tokens": batch * count, **times}


@torch.no_grad()
def _first_token(plan: Plan, dtype: str) -> Record:
    def logits(model: Any) -> Tensor:
        return model(prompt, logits_to_keep=1).logits

    (ours, theirs), peer = _load(models.DECODER), "torch"
    if dtype != "float32":
        ours, theirs, peer = (
            _load(models.DECODER, dtype)[0],
            headwise.accelerate(theirs),
            "our own float32",
        )
    prompt = _prompts(models.DECODER, 1, plan.tokens(PROMPT))
    inputs = f"SmolLM2-135M in {dtype}, the first token after {prompt.shape[1]}"
    times = timing.compare(partial(logits, ours), partial(logits, theirs), plan.pairs)
    return {"inputs": inputs, "peer": peer, **times}


def _transcribe(plan: Plan) -> Record:
    """The features are noise, so the number of tokens is fixed: about that of 30 s of speech."""
    from transformers import AutoModelForSpeechSeq2Seq

    def transcribe(model: Any) -> Tensor:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(features, language="en", **lengths, **GREEDY).logits[0]

    count = plan.tokens(80)
    features = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
    both = models.both(models.pretrained(AutoModelForSpeechSeq2Seq, models.WHISPER))
    times = timing.compare(*[partial(transcribe, model) for model in both], plan.pairs)
    return {"inputs": f"whisper-tiny, {count} tokens for 30 s of audio", "peer": "torch", **times}
