"""Small seeded models of each kind, with inputs, for the survey's tests."""

import string
from contextlib import ExitStack, contextmanager
from functools import partial

import tokenizers
import torch
import transformers as hf

WIDTHS = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 32}
TEXT = {**WIDTHS, "num_hidden_layers": 2, "vocab_size": 260, "initializer_range": 0.3}
TWO_SIDED = {
    "d_model": 32,
    "init_std": 0.3,
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 32),
}
NO_SPECIALS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)

FAMILIES = "gpt2", "bert", "llama", "t5", "vit"
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT, **NO_SPECIALS, n_positions=600)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=2)),
    "mistral": lambda: hf.MistralForCausalLM(
        hf.MistralConfig(**TEXT, num_key_value_heads=1, sliding_window=4)
    ),
    "gemma2": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(**TEXT, num_key_value_heads=2, head_dim=8, attn_logit_softcapping=1.0)
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)),
    "albert": lambda: hf.AlbertModel(hf.AlbertConfig(**TEXT, embedding_size=8)),
    "roberta": lambda: hf.RobertaModel(hf.RobertaConfig(**TEXT, max_position_embeddings=34)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=260,
            d_model=32,
            d_kv=8,
            d_ff=32,
            num_layers=1,
            num_heads=4,
            decoder_start_token_id=0,
        )
    ),
    "bart": lambda: hf.BartForConditionalGeneration(hf.BartConfig(**TWO_SIDED, vocab_size=260)),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(
            **TWO_SIDED,
            **NO_SPECIALS,
            vocab_size=260,
            num_mel_bins=8,
            max_source_positions=20,
            decoder_start_token_id=1,
        )
    ),
    "vit": lambda: hf.ViTModel(
        hf.ViTConfig(
            **WIDTHS, num_hidden_layers=2, image_size=32, patch_size=8, initializer_range=0.3
        )
    ),
}


def build(kind):
    torch.manual_seed(0)
    model = MODELS[kind]().eval()
    model.set_attn_implementation("eager")
    for module in model.modules():  # T5's halves have configs of their own
        if isinstance(module, hf.PreTrainedModel):
            module.set_attn_implementation("eager")
    return model


def projections(model):
    """The module after each attention module that takes its merged heads, in the model's order."""
    ends = "attn.c_proj", "o_proj", "attention.output.dense", "Attention.o", "out_proj"
    return [module for name, module in model.named_modules() if name.endswith(ends)]


@contextmanager
def hooked(model, fn):
    """`headwise.edit` by hand, on the model's own attention: fn(index, z) at each projection."""

    def before(index, _, args):
        z = args[0].unflatten(-1, (4, -1)).transpose(1, 2)
        new = fn(index, z)
        return (z if new is None else new).transpose(1, 2).flatten(2)

    with ExitStack() as stack:
        for index, module in enumerate(projections(model)):
            stack.enter_context(module.register_forward_pre_hook(partial(before, index)))
        yield


def state(model):
    """All that a block may change on a model, and must put back."""
    modules = [
        (type(m), m.training, dict(m._forward_pre_hooks), dict(m._forward_hooks))
        for m in model.modules()
    ]
    backend = getattr(getattr(model, "config", None), "_attn_implementation", None)
    return backend, modules, [x.requires_grad for x in model.parameters()]


def real_rows(given):
    """Which rows of the model's output are no padding."""
    mask = given.get("decoder_attention_mask", given.get("attention_mask"))
    return slice(None) if mask is None else mask.bool()


def ids(*shape, seed=0):
    """From a few tokens, so that many repeat."""
    return torch.randint(5, 12, shape, generator=torch.Generator().manual_seed(seed))


def inputs(kind, n=11):
    """A batch of two whose second entry is padded, on the side that is usual for the model."""
    noise = torch.Generator().manual_seed(0)
    if kind == "vit":
        return {"pixel_values": torch.randn(2, 3, 32, 32, generator=noise)}
    real = (torch.arange(n) < torch.tensor([[n], [n - 4]])).long()
    decoder = {"decoder_input_ids": ids(2, n, seed=1), "decoder_attention_mask": real.roll(1, 0)}
    if kind == "whisper":
        return {"input_features": torch.randn(2, 8, 40, generator=noise), **decoder}
    left = kind in ("llama", "mistral", "gemma2")
    given = {"input_ids": ids(2, n), "attention_mask": real.flip(1) if left else real}
    return given | decoder if kind in ("t5", "bart") else given


def tokenizer(specials=False):
    """A token for each byte. With `specials`, a text becomes [CLS] text [SEP]."""
    words = ["[PAD]", "[CLS]", "[SEP]", "[MASK]"]
    words += sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    if specials:
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
        )
    names = dict(zip(["pad_token", "cls_token", "sep_token", "mask_token"], words, strict=False))
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, **names)


def prose(n):
    return (string.ascii_lowercase + " ") * (n // 27) + "x" * (n % 27)
