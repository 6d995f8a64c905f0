"""Whole models, accelerated, against the same weights on SDPA, or eager if they have no SDPA."""

import copy
from collections.abc import Callable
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
WHISPER = "openai/whisper-tiny"
LONG_PROMPT = 8000
WARM_UP_TOKENS = 256  # for the rows whose one call takes many seconds
# Beyond these, the default configs have the base models' sizes.
MPNET = {"max_position_embeddings": 514}
DEBERTA_V3 = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 256,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
# Stable Diffusion 1.5's blocks and heads, at two fifths of its width.
UNET = {"block_out_channels": (128, 256, 512, 512), "cross_attention_dim": 768}


def models(plan: Plan) -> list[Job]:
    return [
        Job("minilm-training", partial(_train, plan)),
        Job("mpnet", partial(_mpnet, plan)),
        Job("deberta", partial(_deberta, plan, 8, plan.tokens(384))),
        Job("deberta-long", partial(_deberta, plan, 1, plan.tokens(2048))),
        Job("unet", partial(_unet, plan)),
    ]


def long_prefill(plan: Plan) -> list[Job]:
    return [Job("smollm2-prefill", partial(_prefill, plan))]


def _train(plan: Plan) -> Record:
    longest = plan.tokens(512)
    batch, small = _padded_texts(8, longest), _padded_texts(2, min(longest, WARM_UP_TOKENS))
    pair = load(ENCODER)
    with torch.no_grad():  # before dropout is on, since the two drop different weights
        timing.check_agreement(*(_encoding(small, model) for model in pair))

    def step(model: Any, optimizer: Any, texts: dict[str, Tensor]) -> None:
        optimizer.zero_grad()
        _encoding(texts, model).square().mean().backward()
        optimizer.step()

    steps = [partial(step, x.train(), torch.optim.AdamW(x.parameters(), 1e-5)) for x in pair]
    for warm_up in steps:
        warm_up(small)
    times = timing.alternate(partial(steps[0], batch), partial(steps[1], batch), plan.pairs)
    inputs = f"all-MiniLM-L6-v2, training on 8 padded texts of up to {longest} tokens"
    return {"inputs": inputs, "tokens": int(batch["attention_mask"].sum()), **times}


@torch.no_grad()
def _prefill(plan: Plan) -> Record:
    def logits(ids: Tensor, model: Any) -> Tensor:
        return model(ids, logits_to_keep=1).logits

    prompt = token_ids(1, tokens := plan.tokens(LONG_PROMPT))
    times = _compare_slow(logits, load(DECODER), prompt[:, :WARM_UP_TOKENS], prompt, plan)
    return {"inputs": f"SmolLM2-135M, time to first token, {tokens:,}-token prompt", **times}


def _mpnet(plan: Plan) -> Record:
    batch = _padded_texts(8, longest := plan.tokens(384))
    inputs = f"all-mpnet-base-v2's shape, 8 padded texts of up to {longest} tokens"
    return _against_eager(plan, "mpnet", MPNET, batch, inputs)


def _deberta(plan: Plan, count: int, tokens: int) -> Record:
    ids = token_ids(count, tokens)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs = f"DeBERTa-v3-base's shape, {count} x {tokens:,} tokens"
    return _against_eager(plan, "deberta-v2", DEBERTA_V3, batch, inputs)


@torch.no_grad()
def _against_eager(
    plan: Plan, kind: str, settings: dict[str, Any], batch: dict[str, Tensor], inputs: str
) -> Record:
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    pair = both(AutoModel.from_config(AutoConfig.for_model(kind, **settings)))
    small = {name: x[-1:, :WARM_UP_TOKENS] for name, x in batch.items()}
    times = _compare_slow(_encoding, pair, small, batch, plan)
    tokens = int(batch["attention_mask"].sum())
    return {"inputs": f"{inputs}, against eager attention", "tokens": tokens, **times}


@torch.no_grad()
def _unet(plan: Plan) -> Record:
    from diffusers import UNet2DConditionModel

    def denoise(latent: Tensor, model: Any) -> Tensor:
        return model(latent, 500, prompt).sample

    torch.manual_seed(0)
    side = max(plan.tokens(64), 8)
    latent, prompt = torch.randn(1, 4, side, side), torch.randn(1, 77, UNET["cross_attention_dim"])
    pair = both(UNet2DConditionModel(**UNET))
    times = _compare_slow(denoise, pair, latent[..., :16, :16], latent, plan)
    channels = "{} to {} channels".format(*UNET["block_out_channels"][::3])
    return {
        "inputs": f"A diffusion UNet of {channels}, one step on a {side} x {side} latent",
        **times,
    }


def _compare_slow(
    run: Callable[[Any, Any], Tensor], pair: tuple[Any, Any], small: Any, full: Any, plan: Plan
) -> Record:
    """For calls of many seconds: warm up on a small input, and check the timed calls' results."""
    timing.check_agreement(*(run(small, model) for model in pair))
    results = {}

    def timed(side: int) -> None:
        results[side] = run(full, pair[side])

    times = timing.alternate(partial(timed, 0), partial(timed, 1), plan.pairs)
    timing.check_agreement(*results.values())
    return times


def load(name: str) -> tuple[Any, Any]:
    from transformers import AutoModel, AutoModelForCausalLM

    return both(pretrained(AutoModelForCausalLM if name == DECODER else AutoModel, name))


def pretrained(kind: Any, name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return kind.from_pretrained(name, attn_implementation="sdpa", dtype=torch.float32).eval()


def both(model: Any) -> tuple[Any, Any]:
    """(ours, theirs). Both are copies, so that neither reads its weights from a mapped file."""
    return headwise.accelerate(copy.deepcopy(model.eval())), copy.deepcopy(model)


def _encoding(texts: dict[str, Tensor], model: Any) -> Tensor:
    """The hidden states, without padding."""
    return model(**texts).last_hidden_state[texts["attention_mask"].bool()]


def _padded_texts(count: int, longest: int) -> dict[str, Tensor]:
    real = torch.arange(longest) < torch.from_numpy(spread_lengths(count, longest))[:, None]
    return {"input_ids": token_ids(count, longest) * real, "attention_mask": real.long()}


def token_ids(*shape: int) -> Tensor:
    return torch.randint(1000, 20000, shape, generator=torch.Generator().manual_seed(0))
