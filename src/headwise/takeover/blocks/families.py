"""Where each family of models keeps the parts of its block. Paths are from the block.

To add a family, add an entry. A model whose code is the same as a listed one's needs none.
"""

from typing import NamedTuple


class Norms(NamedTuple):
    """As in `core.blocks.Sublayer`."""

    pre: str | None = None
    branch: str | None = None
    post: str | None = None


class AttentionPaths(NamedTuple):
    module: str
    qkv: tuple[str, ...]  # inside the module: three projections, or one that packs them
    out: str
    norms: Norms
    head_size: str = "head_dim"  # the module's attributes, as are the next two
    scale: str | None = "scaling"  # None is 1 / sqrt(head size)
    rope: bool | str = False
    qk_norms: tuple[str, str] | None = None


class FeedForwardPaths(NamedTuple):
    up: str
    down: str
    activation: str
    norms: Norms
    gate: str | None = None  # if it is `up` too, that packs the gate and then the rest


class Family(NamedTuple):
    model: str  # its folder in transformers.models, or "torch"
    classes: tuple[str, ...]  # the block's, and then those of the modules that hold its parts
    attention: AttentionPaths
    feed_forward: FeedForwardPaths
    cross_attention: AttentionPaths | None = None
    copies: tuple[tuple[str, str], ...] = ()  # the folders and blocks that `install` also takes
    clamps_float16: bool = False

    def blocks(self) -> list[tuple[str, str]]:
        """The module and the name of its block's class, and of each named copy's."""
        if self.model == "torch":
            return [("torch.nn.modules.transformer", self.classes[0])]
        pairs = (self.model, self.classes[0]), *self.copies
        return [(f"transformers.models.{model}.modeling_{model}", name) for model, name in pairs]


_QKV = "q_proj", "k_proj", "v_proj"
_BERT_FEED_FORWARD = FeedForwardPaths(
    "intermediate.dense",
    "output.dense",
    "intermediate.intermediate_act_fn",
    Norms(post="output.LayerNorm"),
)
_LLAMA_ATTENTION = AttentionPaths(
    "self_attn", _QKV, "self_attn.o_proj", Norms("input_layernorm"), rope=True
)
_LLAMA_FEED_FORWARD = FeedForwardPaths(
    "mlp.up_proj", "mlp.down_proj", "mlp.act_fn", Norms("post_attention_layernorm"), "mlp.gate_proj"
)
_QK_NORMED = _LLAMA_ATTENTION._replace(qk_norms=("q_norm", "k_norm"))
_WHISPER_ATTENTION = AttentionPaths(
    "self_attn", _QKV, "self_attn.out_proj", Norms("self_attn_layer_norm")
)
_WHISPER_FEED_FORWARD = FeedForwardPaths("fc1", "fc2", "activation_fn", Norms("final_layer_norm"))
_DINOV2_ATTENTION = AttentionPaths(
    "attention", _QKV, "attention.o_proj", Norms("norm1", "layer_scale1")
)


def _mlp(norms: Norms) -> FeedForwardPaths:
    return FeedForwardPaths("mlp.fc1", "mlp.fc2", "mlp.activation_fn", norms)


def _like_llama(
    name: str,
    attention: AttentionPaths = _LLAMA_ATTENTION,
    feed_forward: FeedForwardPaths = _LLAMA_FEED_FORWARD,
) -> Family:
    classes = f"{name}DecoderLayer", f"{name}Attention", f"{name}MLP"
    return Family(name.lower(), classes, attention, feed_forward)


FAMILIES = (
    Family(
        "bert",
        ("BertLayer", "BertAttention", "BertSelfAttention", "BertSelfOutput", "BertIntermediate"),
        AttentionPaths(
            "attention.self",
            ("query", "key", "value"),
            "attention.output.dense",
            Norms(post="attention.output.LayerNorm"),
            head_size="attention_head_size",
        ),
        _BERT_FEED_FORWARD,
        copies=(
            ("roberta", "RobertaLayer"),
            ("xlm_roberta", "XLMRobertaLayer"),
            ("camembert", "CamembertLayer"),
            ("electra", "ElectraLayer"),
        ),
    ),
    Family(
        "distilbert",
        ("TransformerBlock", "DistilBertSelfAttention", "FFN"),
        AttentionPaths(
            "attention",
            ("q_lin", "k_lin", "v_lin"),
            "attention.out_lin",
            Norms(post="sa_layer_norm"),
            head_size="attention_head_size",
        ),
        FeedForwardPaths("ffn.lin1", "ffn.lin2", "ffn.activation", Norms(post="output_layer_norm")),
    ),
    Family(
        "mpnet",
        ("MPNetLayer", "MPNetAttention", "MPNetSelfAttention", "MPNetIntermediate", "MPNetOutput"),
        AttentionPaths(
            "attention.attn",
            ("q", "k", "v"),
            "attention.attn.o",
            Norms(post="attention.LayerNorm"),
            head_size="attention_head_size",
            scale=None,
        ),
        _BERT_FEED_FORWARD,
    ),
    Family(
        "modernbert",
        ("ModernBertEncoderLayer", "ModernBertAttention", "ModernBertMLP"),
        AttentionPaths("attn", ("Wqkv",), "attn.Wo", Norms("attn_norm"), scale=None, rope=True),
        FeedForwardPaths("mlp.Wi", "mlp.Wo", "mlp.act", Norms("mlp_norm"), gate="mlp.Wi"),
    ),
    Family(
        "vit",
        ("ViTLayer", "ViTAttention", "ViTMLP"),
        AttentionPaths("attention", _QKV, "attention.o_proj", Norms("layernorm_before")),
        _mlp(Norms("layernorm_after")),
    ),
    Family(
        "dinov2",
        ("Dinov2Layer", "Dinov2Attention", "Dinov2MLP"),
        _DINOV2_ATTENTION,
        _mlp(Norms("norm2", "layer_scale2")),
    ),
    Family(
        "dinov2",
        ("Dinov2Layer", "Dinov2Attention", "Dinov2SwiGLUFFN"),
        _DINOV2_ATTENTION,
        _LLAMA_FEED_FORWARD._replace(norms=Norms("norm2", "layer_scale2")),
    ),
    Family(
        "clip",
        ("CLIPEncoderLayer", "CLIPAttention", "CLIPMLP"),
        AttentionPaths(
            "self_attn", _QKV, "self_attn.out_proj", Norms("layer_norm1"), scale="scale"
        ),
        _mlp(Norms("layer_norm2")),
    ),
    Family(
        "whisper",
        ("WhisperDecoderLayer", "WhisperAttention"),
        _WHISPER_ATTENTION,
        _WHISPER_FEED_FORWARD,
        AttentionPaths(
            "encoder_attn", _QKV, "encoder_attn.out_proj", Norms("encoder_attn_layer_norm")
        ),
    ),
    Family(
        "whisper",
        ("WhisperEncoderLayer", "WhisperAttention"),
        _WHISPER_ATTENTION,
        _WHISPER_FEED_FORWARD,
        clamps_float16=True,
    ),
    _like_llama("Llama"),
    _like_llama("Mistral"),
    _like_llama("Qwen2"),
    _like_llama("Qwen3", _QK_NORMED),
    _like_llama("SmolLM3", _LLAMA_ATTENTION._replace(rope="use_rope")),
    _like_llama(
        "Gemma3",
        _QK_NORMED._replace(norms=Norms("input_layernorm", "post_attention_layernorm")),
        _LLAMA_FEED_FORWARD._replace(
            norms=Norms("pre_feedforward_layernorm", "post_feedforward_layernorm")
        ),
    ),
    _like_llama(
        "Phi3",
        _LLAMA_ATTENTION._replace(qkv=("qkv_proj",)),
        _LLAMA_FEED_FORWARD._replace(
            up="mlp.gate_up_proj", gate="mlp.gate_up_proj", activation="mlp.activation_fn"
        ),
    ),
    Family(
        "gpt2",
        ("GPT2Block", "GPT2Attention", "GPT2MLP"),
        AttentionPaths("attn", ("c_attn",), "attn.c_proj", Norms("ln_1")),
        FeedForwardPaths("mlp.c_fc", "mlp.c_proj", "mlp.act", Norms("ln_2")),
    ),
    # With norm_first, each norm comes before its branch instead.
    Family(
        "torch",
        ("TransformerEncoderLayer",),
        AttentionPaths("self_attn", (), "self_attn.out_proj", Norms(post="norm1"), scale=None),
        FeedForwardPaths("linear1", "linear2", "activation", Norms(post="norm2")),
    ),
)
