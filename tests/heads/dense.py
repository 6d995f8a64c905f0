"""A transformers model's attention written out, with eager's masks, as the tests' reference."""

from contextlib import contextmanager

import torch
import transformers
from transformers.masking_utils import eager_mask

KINDS = "llama", "mistral", "bert", "t5", "whisper"
STEPS = 6


@contextmanager
def attention(model, **changes):
    """Each of q=, k=, v= and scores= takes a layer's index and that tensor. Use no cache."""
    indices = {}  # in the order of their first calls, which is the tiny models' own

    def attend(module, q, k, v, mask, scaling=None, position_bias=None, **_):
        index = indices.setdefault(module, len(indices))

        def changed(name, x):
            return changes[name](index, x) if name in changes else x

        group = q.shape[1] // k.shape[1]
        k, v = (x.repeat_interleave(group, 1) for x in (changed("k", k), changed("v", v)))
        scores = changed("scores", changed("q", q) @ k.mT * scaling)
        weights = sum((x for x in (position_bias, mask) if x is not None), scores).softmax(-1)
        return (weights @ v).transpose(1, 2).contiguous(), weights

    transformers.AttentionInterface.register("written_out", attend)
    transformers.AttentionMaskInterface.register("written_out", eager_mask)
    configs = [m.config for m in model.modules() if hasattr(m, "config")]
    for config in configs:
        config._attn_implementation_internal = "written_out"
    try:
        yield
    finally:
        for config in configs:
            config._attn_implementation_internal = "eager"


def generate(model, inputs, **options):
    """The logits of each of STEPS new tokens, and the inputs of one pass that gives them all."""
    inputs = {name: x for name, x in inputs.items() if "decoder" not in name}
    options |= {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    out = transformers.GenerationMixin.generate(model, **inputs, **options, max_new_tokens=STEPS)
    ids = out.sequences[:, :-1]
    if model.config.is_encoder_decoder:
        whole = inputs | {"decoder_input_ids": ids}
    else:
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, STEPS - 1), value=1)
        whole = {"input_ids": ids, "attention_mask": mask}
    return torch.stack(out.logits, 1), whole


def weights(model, inputs):
    """The eager weights of each layer of a tiny model, by index."""
    out = model(**inputs, output_attentions=True)
    if model.config.is_encoder_decoder:
        return out.encoder_attentions + out.decoder_attentions + out.cross_attentions
    return out.attentions
