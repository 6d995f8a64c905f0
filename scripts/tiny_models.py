"""A tiny random model of any transformers architecture, and guesses at inputs for it."""

import inspect
import logging
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, ResNetConfig

log = logging.getLogger("sweep")

MAX_PARAMETERS = 80_000_000
TOKENS, PADDING = 11, 3

# Each line gives a value to the config fields that go by these names.
_DEPTHS = """
2 num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
2 num_encoder_layers depth speech_encoder_layers t2u_encoder_layers t2u_decoder_layers
64 intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner moe_intermediate_size
64 shared_expert_intermediate_size intermediate_size_mlp dim_feedforward ffn_hidden_size
64 shared_intermediate_size dense_intermediate_size expert_ffn_hidden_size mlp_dim
4 num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num
2 num_experts_per_tok moe_topk moe_k top_k_experts
1 n_group topk_group first_k_dense_replace n_shared_experts index_kpool word_timestamp_layer
2 index_num_heads attn_layer_period
1 attn_layer_offset
4 prediction_length
6 attention_chunk_size
7 sliding_window sliding_window_size
5 index_topk
8 local_attention mamba_chunk_size
0 num_kv_shared_layers
"""
_WIDTHS = """
64 hidden_size d_model n_embd embed_dim dim embedding_size out_hidden_size projection_dim
64 encoder_hidden_size word_embed_proj_dim output_hidden_size cross_attention_hidden_size
4 num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
16 head_dim d_kv kv_channels v_head_dim global_head_dim kv_lora_rank q_lora_rank index_head_dim
8 qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size mamba_n_heads
16 mamba_d_head linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input
16 max_source_positions
64 text_hidden_size codebook_dim
128 mamba_d_ssm
"""
_VOCABULARY = "256 vocab_size vocab_size_per_layer_input decoder_vocab_size text_vocab_size"


# Where the default is None, a size is derived from others or switches a feature off. Not these.
_REQUIRED = """
vocab_size sliding_window head_dim num_key_value_heads num_experts n_routed_experts
num_experts_per_tok top_k_experts moe_intermediate_size n_shared_experts prediction_length
"""

# Defaults that build no model, or one without attention or its position terms.
_FILLED = {
    "vocabulary_map": {"<image>": 99},
    "attn_layer_indices": [1],
    "self_attn": True,
    "default_language": "en_XX",
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
}


def tiny_models(kind: type, implementation: str = "eager") -> Iterator[nn.Module]:
    """Models of this class, smallest first. Not all of them will run."""
    narrow = _DEPTHS + _WIDTHS + _VOCABULARY
    recipes = [
        _sizes(narrow + "\n2 num_key_value_heads"),
        _sizes(narrow + "\n4 num_key_value_heads"),
        _sizes(narrow + "\n2 num_key_value_heads\n6 num_hidden_layers"),
        _sizes(narrow + "\n2 num_key_value_heads\n512 hidden_size\n128 head_dim"),
        _sizes(narrow + "\n2 num_key_value_heads\n256 hidden_size\n64 head_dim"),
        _sizes(_DEPTHS + _WIDTHS + "4 num_key_value_heads"),
        _sizes(_DEPTHS + _VOCABULARY),
        _sizes(_DEPTHS),
        {},
    ]
    for sizes in recipes:
        try:
            config = _shrunk(kind.config_class(), sizes)
            config._attn_implementation = implementation
            with torch.device("meta"):
                if kind(config).num_parameters() > MAX_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = kind(config).float().eval()
        except Exception as error:
            log.info("these sizes do not suit %s: %.200r", kind.__name__, error)
            continue
        yield enliven(model)


def enliven(model: nn.Module) -> nn.Module:
    """Default weights give nearly uniform attention behind gates of 0, which would hide faults."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.ndim > 1:
                parameter.normal_(std=max(1, parameter.shape[1:].numel()) ** -0.5)
            elif parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model


def _sizes(table: str) -> dict[str, int]:
    lines = [line.split() for line in table.splitlines() if line]
    return {name: int(size) for size, *names in lines for name in names}


def _shrunk(default: Any, sizes: dict[str, int]) -> Any:
    fields = inspect.signature(type(default)).parameters
    changes: dict[str, Any] = {}
    for name in fields:
        value = vars(default).get(name)
        if name == "backbone_config" and type(value).__name__.startswith("Timm"):
            stages = {
                "out_indices": list(getattr(value, "out_indices", [1, 2, 3, 4])),
                "depths": [1] * 4,
            }
            changes[name] = ResNetConfig(embedding_size=32, hidden_sizes=[32] * 4, **stages)
        elif name == "vision_feature_layer" and sizes and isinstance(value, list | tuple):
            changes[name] = [1] * len(value)
        elif name in _FILLED and not value:
            changes[name] = _FILLED[name]
        elif isinstance(value, PreTrainedConfig):
            changes[name] = _shrunk(value, sizes)
        elif name in sizes and (
            type(value) is int or (value is None and name in _REQUIRED.split())
        ):
            changes[name] = sizes[name]
        elif name.endswith("_token_id") and "vocab_size" in sizes and type(value) is int:
            changes[name] = value if value < 3 else 200 + value % 50
        elif name == "depths" and sizes and isinstance(value, list | tuple):
            changes[name] = [min(depth, 2) for depth in value]
        elif name == "image_size" and "hidden_size" in sizes and type(value) is int:
            patch = vars(default).get("patch_size")
            changes[name] = 4 * patch if type(patch) is int and patch > 7 else value
    layers = changes.get("num_hidden_layers")
    kinds = list(dict.fromkeys(vars(default).get("layer_types") or ()))
    if kinds in (["mamba"], ["linear_attention"]):
        kinds.append("full_attention")
    if layers and len(kinds) > 1 and "layer_types" in fields:  # keep one of each kind of layer
        changes["layer_types"] = (kinds * layers)[:layers]
    return type(default)(**changes)


def guess_inputs(model: nn.Module) -> Iterator[dict[str, Any]]:
    """Inputs that the model's signature suggests, with every modality first. Not all will run."""
    accepted = inspect.signature(model.forward).parameters
    groups = [
        [
            {name: x for name, x in guess.items() if name in accepted}
            for guess in guesses
            if next(iter(guess)) in accepted
        ]
        for guesses in (_texts(model.config), _images(model.config), _sounds(model.config))
    ]
    targets = {}
    if "decoder_input_ids" in accepted:
        targets["decoder_input_ids"] = torch.randint(3, 20, (2, 7))
    for parts in product(*[[*group, {}] for group in groups]):
        if inputs := {name: x for part in parts for name, x in part.items()}:
            yield inputs | targets


def right_padding(tokens: int = TOKENS) -> Tensor:
    return (torch.arange(tokens) < torch.tensor([[tokens], [tokens - PADDING]])).long()


def _first(config: Any, names: str, default: Any) -> Any:
    """The first of these fields that the config, or one of its parts, has."""
    parts = [config, *(getattr(config, part, None) for part in config.sub_configs)]
    found = (vars(part).get(name) for part in parts if part for name in names.split())
    return next((value for value in found if value), default)


def _texts(config: Any) -> list[dict[str, Any]]:
    ids, padding = torch.randint(3, 20, (2, TOKENS)), {"attention_mask": right_padding()}
    states = torch.randn(2, TOKENS, _first(config, "hidden_size d_model", 64))
    names = "inputs_embeds", "hidden_states", "query_embeds"
    return [{"input_ids": ids} | padding, *({name: states} | padding for name in names)]


def _images(config: Any) -> list[dict[str, Any]]:
    size = _first(config, "image_size", 128)
    sides = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    channels, frames = _first(config, "num_channels", 3), _first(config, "num_frames", 2)
    if not all(isinstance(side, int) and side <= 512 for side in sides):
        sides = 128, 128
    guesses = [{"pixel_values": torch.randn(2, channels, *sides)}]
    if sides[0] <= 128:
        video = torch.randn(2, frames, channels, *sides)
        guesses += [{"pixel_values": video}, {"pixel_values_videos": video}]
    patch = _first(config, "patch_size", 14)
    if isinstance(patch, int):  # two images of 4 x 4 patches, laid end to end
        grid = torch.tensor([[1, 4, 4]] * 2)
        for shape in (2 * 3 * patch**2,), (3 * patch**2,), (3, patch, patch):
            patches = torch.randn(32, *shape)
            guesses.append({"grid_thw": grid, "hidden_states": patches, "pixel_values": patches})
    return guesses


def _sounds(config: Any) -> list[dict[str, Any]]:
    bins = _first(
        config, "num_mel_bins feature_projection_input_dim input_feat_per_channel input_dim", 80
    )
    wave, frames = torch.randn(2, 4000), torch.randn(2, 32, bins)
    series = torch.randn(2, min(_first(config, "context_length", 32), 512), 1)
    heard = (torch.arange(4000) < torch.tensor([[4000], [3000]])).long()
    return [
        {"input_values": wave, "attention_mask": heard},
        {"input_values": wave[:, None]},
        {"input_features": frames, "attention_mask": right_padding(32)},
        {"input_features": frames.mT, "input_features_mask": right_padding(32)},
        {"input_values": torch.randn(2, _first(config, "max_length", 32), bins)},
        {"past_values": series},
        {"past_values": series[..., 0], "freq": torch.zeros(2, dtype=torch.long)},
    ]
