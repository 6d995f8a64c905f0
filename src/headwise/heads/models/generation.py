"""A transformers model's inputs, continued by the model's own greedy choice of tokens."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from headwise.heads.models import pretrained, prompts
from headwise.heads.models.modes import evaluating

_NOT_CONTINUED = "labels", "inputs_embeds", "position_ids", "past_key_values", "cache"
_PER_TOKEN = "token_type_ids", "mm_token_type_ids"


def continued(model: Any, inputs: Mapping[str, Any], count: int) -> dict[str, Any]:
    """The inputs with `count` more tokens. In an encoder-decoder they are the decoder's."""
    if not model.can_generate():
        raise ValueError(
            f"generate= needs a model that generates text, and {type(model).__name__} does not"
        )
    side = "decoder_" if model.config.is_encoder_decoder else ""
    for name in _NOT_CONTINUED:
        if inputs.get(name) is not None:
            raise ValueError(f"generate= cannot continue {name}; give token ids and their mask")
    ids, mask = inputs.get(f"{side}input_ids"), inputs.get(f"{side}attention_mask")
    if mask is not None and (mask.ndim != 2 or not mask[:, -1].all()):
        raise ValueError(
            f"generate= needs a 2-D {side}attention_mask with any padding on the left; call the "
            "tokenizer with padding_side='left'"
        )
    pretrained.check_length(model, count + (1 if ids is None else ids.shape[1]), decoder=bool(side))

    with evaluating(model):
        whole = {**inputs, f"{side}input_ids": _greedy(model, inputs, count)}
    for name in (f"{side}attention_mask", *(() if side else _PER_TOKEN)):
        if (x := inputs.get(name)) is not None:
            whole[name] = torch.cat([x, x[:, -1:].expand(-1, count)], 1)
    text_only = model.config.get_text_config() is model.config
    if mask is not None and not side and text_only and not mask.all():
        # Generation counts positions from the first real token, and a plain pass does not.
        positions = (whole["attention_mask"].long().cumsum(1) - 1).clamp(min=0)
        whole |= prompts.supported_options(model, position_ids=positions)
    return whole


def _greedy(model: Any, inputs: Mapping[str, Any], count: int) -> Tensor:
    """Each token is the argmax: the saved penalties, forced tokens and stops are set aside."""
    saved = model.generation_config
    model = copy.copy(model)  # it shares the modules, and other threads keep the saved config
    model.generation_config = transformers.GenerationConfig(
        bos_token_id=saved.bos_token_id, decoder_start_token_id=saved.decoder_start_token_id
    )
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    with pretrained.errors_only():
        # Not the model's own method: Whisper's, for one, adds and strips tokens.
        return transformers.GenerationMixin.generate(model, **tensors, max_new_tokens=count)
