"""Tiny transformers models, each run once with eager attention and once on the kernels."""

from contextlib import contextmanager

import pytest
import torch
import transformers

from headwise import hooks
from headwise.takeover.acceleration import accelerated

_TEXT = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
_LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_DECODER = _TEXT | _LAYERS | {"num_key_value_heads": 2, "head_dim": 8}
_TWO_STACKS = _TEXT | {"d_model": 32, "decoder_start_token_id": 1}
_BART = _TWO_STACKS | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 32}.items()
}
_WHISPER = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}

MODELS = {
    "bert": ("BertModel", _TEXT | _LAYERS),
    "convbert": ("ConvBertModel", _TEXT | _LAYERS | {"embedding_size": 32}),
    "modernbert": ("ModernBertModel", _TEXT | _LAYERS | {"local_attention": 6}),
    "gpt2": ("GPT2LMHeadModel", _TEXT | {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    "llama": ("LlamaForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", _DECODER | {"sliding_window": 4}),
    "gemma2": (
        "Gemma2ForCausalLM",
        _DECODER | {"sliding_window": 4, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    ),
    "gpt_oss": ("GptOssForCausalLM", _DECODER | _EXPERTS | {"sliding_window": 4}),
    "llama4": (
        "Llama4ForCausalLM",
        _DECODER | _EXPERTS | {"attention_chunk_size": 6, "intermediate_size_mlp": 32},
    ),
    "falcon": ("FalconForCausalLM", _TEXT | _LAYERS | {"alibi": True}),
    "doge": ("DogeForCausalLM", _DECODER),
    "t5": (
        "T5ForConditionalGeneration",
        _TWO_STACKS | {"d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 4},
    ),
    "bart": ("BartForConditionalGeneration", _BART | {"forced_eos_token_id": None}),
    "whisper": ("WhisperForConditionalGeneration", _BART | _WHISPER),
    "vit": ("ViTModel", _LAYERS | {"image_size": 16, "patch_size": 4}),
}


def tiny(name, implementation="eager", **changes):
    class_name, sizes = MODELS[name]
    kind = getattr(transformers, class_name)
    if name == "falcon" and not kind._can_set_attn_implementation():
        pytest.skip("in this release Falcon computes its attention itself")
    torch.manual_seed(0)
    model = kind(kind.config_class(**sizes | changes, attn_implementation=implementation))
    with torch.no_grad():  # default weights give nearly uniform attention, which hides faults
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.eval()


def text(padding="right", tokens=11):
    real = torch.arange(tokens) < torch.tensor([[tokens], [tokens - 3]])
    return {
        "input_ids": torch.randint(3, 50, (2, tokens), generator=torch.Generator().manual_seed(1)),
        "attention_mask": (real if padding == "right" else real.flip(1)).long(),
    }


def inputs(name):
    torch.manual_seed(2)
    targets = {"decoder_input_ids": torch.randint(3, 50, (2, 7))}
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 16, 16)}
    if name == "whisper":
        return {"input_features": torch.randn(2, 8, 20)} | targets
    return text() | targets if name in ("t5", "bart") else text()


@contextmanager
def kernel_calls(model):
    """Collects (module, options) of every call that reaches the kernel."""
    calls = []

    def note(proceed, module, q, k, v, **options):
        calls.append((module, options))
        return proceed(q, k, v, **options)

    with hooks.register(model.modules(), note):
        yield calls


def assert_near(actual, expected, tolerance=1e-4):
    """To `tolerance` of the largest value."""
    bound = tolerance * float(expected.detach().abs().max())
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound)


def assert_same_as_eager(model, run):
    """`run()` gives tensors. Returns the calls that reached the kernel, and there must be some."""
    expected = run()
    with accelerated(model), kernel_calls(model) as calls:
        actual = run()
    assert calls
    for got, wanted in zip(actual, expected, strict=True):
        assert_near(got, wanted)
    return calls


def output_and_gradients(model, given):
    output = model(**given)[0]
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(3))
    loss = (output * direction.to(output.device)).sum()
    model.zero_grad()
    loss.backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return output, torch.cat(gradients)


def generated_logits(model, given, **settings):
    settings = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0} | settings
    return model.generate(
        **given, **settings, output_logits=True, return_dict_in_generate=True
    ).logits


def is_structure(options):
    """Whether a call's mask reached the kernel without any n x n array."""
    mask = options.get("mask")
    return not torch.is_tensor(mask) and "array" not in repr(mask) and "bias" not in options
