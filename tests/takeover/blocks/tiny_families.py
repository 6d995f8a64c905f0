"""A tiny model of each family, with norms and biases made random, and its inputs."""

import copy
from contextlib import contextmanager

import pytest
import torch
import transformers

import headwise
from headwise.takeover import usage

_TEXT = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
_LAYERS = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_ENCODER, _IMAGE = _TEXT | _LAYERS, _LAYERS | {"image_size": 16, "patch_size": 4}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 16}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_WHISPER = {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 80}.items()
} | {"d_model": 48, "num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1}
_HALF_ROTATED = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}

ENCODERS = {
    "bert": ("BertModel", _ENCODER),
    "roberta": ("RobertaModel", _ENCODER | {"hidden_act": "relu"}),
    "xlm-roberta": ("XLMRobertaModel", _ENCODER | {"hidden_act": "gelu_new"}),
    "camembert": ("CamembertModel", _ENCODER | {"hidden_act": "swish"}),
    "electra": ("ElectraModel", _ENCODER | {"embedding_size": 16}),
    "distilbert": ("DistilBertModel", _TEXT | {"dim": 48, "hidden_dim": 80, "n_layers": 2}),
    "mpnet": ("MPNetModel", _ENCODER),
    "modernbert": ("ModernBertModel", _ENCODER | {"local_attention": 6, "mlp_bias": True}),
    "clip-text": ("CLIPTextModel", _ENCODER | {"eos_token_id": 2}),
}
IMAGE_MODELS = {
    "vit": ("ViTModel", _IMAGE),
    "dinov2": ("Dinov2Model", _IMAGE | {"drop_path_rate": 0.1}),
    "dinov2-swiglu": ("Dinov2Model", _IMAGE | {"use_swiglu_ffn": True}),
    "clip-vision": ("CLIPVisionModel", _IMAGE),
}
DECODERS = {
    "llama": ("LlamaForCausalLM", _DECODER | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("MistralForCausalLM", _DECODER | {"sliding_window": 5}),
    "qwen2": ("Qwen2ForCausalLM", _DECODER | _WINDOWS | {"use_sliding_window": True}),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "smollm3": ("SmolLM3ForCausalLM", _DECODER | {"no_rope_layer_interval": 2}),
    "gemma3": ("Gemma3ForCausalLM", _DECODER | _WINDOWS | {"query_pre_attn_scalar": 9}),
    "phi3": ("Phi3ForCausalLM", _DECODER | {"rope_parameters": _HALF_ROTATED}),
    "gpt2": ("GPT2LMHeadModel", _TEXT | {"n_embd": 48, "n_layer": 2, "n_head": 4}),
}
WHISPER = _TEXT | _WHISPER | {"begin_suppress_tokens": None}
MODELS = (
    ENCODERS | IMAGE_MODELS | DECODERS | {"whisper": ("WhisperForConditionalGeneration", WHISPER)}
)


def tiny(name, class_name=None, **changes):
    if name.startswith("dinov2") and transformers.__version__.startswith("5.17."):
        pytest.skip("DINOv2 has other code in this release, and keeps its own forward")
    own_class, sizes = MODELS[name]
    kind = getattr(transformers, class_name or own_class)
    torch.manual_seed(0)
    return randomized(kind(kind.config_class(**copy.deepcopy(sizes) | changes)))


@torch.no_grad()
def randomized(model):
    """Default weights give uniform attention, and norms and biases that do nothing."""
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.eval()


def accelerated(model, **settings):
    return headwise.accelerate(copy.deepcopy(model), **settings)


def text(lengths=(11, 8), side="right"):
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    real = real if side == "right" else real.flip(1)
    ids = torch.randint(3, 50, real.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids * real, "attention_mask": real.long()}


def inputs(name, lengths=(11, 8), dtype=torch.float32):
    def noise(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(dtype)

    if name in IMAGE_MODELS:
        return {"pixel_values": noise(len(lengths), 3, 16, 16)}
    if name == "whisper":
        ids = text(lengths)["input_ids"]
        return {"input_features": noise(len(lengths), 8, 20), "decoder_input_ids": ids}
    return text(lengths)


@contextmanager
def blocks_ran(whole=None, reason=None):
    """That many blocks ran whole, or else all did; and any other names this reason."""
    with usage.count() as counts:
        yield
    others = counts._own_forwards()
    assert all(reason and reason in given for given in others), others
    assert counts._whole_blocks() == whole or (whole is None and counts._whole_blocks())
