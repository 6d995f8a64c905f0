"""A model's inputs, made from a text or from nothing at all."""

import inspect
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from headwise.core.errors import DENSE_LIMIT, check_dense
from headwise.heads.models import pretrained
from headwise.heads.models.modes import evaluating

IGNORED = -100  # torch's label for a token that takes no part in the loss

_REPEATED = 100
_FIRST_ID, _LAST_ID = 100, 20_000  # clear of special tokens and of the rarest
_GENERATED = 32


class Answer(NamedTuple):
    text: str  # what the answer follows
    offsets: list[tuple[int, int]]  # the characters of each key; (0, 0) for a special token
    rows: list[int]  # the queries that produce the answer's tokens


class Prompt(NamedTuple):
    about: str  # such as "12 tokens"
    inputs: dict[str, Any]
    labels: Tensor | None = None  # what a loss is taken on, as the model's `labels` takes them
    answer: Answer | None = None


def is_causal(model: Any) -> bool:
    """Whether the model is a decoder alone, which predicts each next token."""
    return model.can_generate() and not model.config.is_encoder_decoder


def is_masked(model: Any) -> bool:
    """Whether the model predicts the tokens that its input masks, as BERT does."""
    return type(model) is transformers.MODEL_FOR_MASKED_LM_MAPPING.get(type(model.config), None)


def repeated_tokens(model: Any) -> Prompt:
    """Two seeded rows of random tokens, each said twice. Only copying predicts the second half."""
    check_takes(model, "input_ids")
    vocabulary = _vocabulary(model)
    first = _FIRST_ID if vocabulary > 2 * _FIRST_ID else 0
    half = min(_REPEATED, (pretrained.positions(model) or 2 * _REPEATED) // 2)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(first, min(_LAST_ID, vocabulary), (2, half), generator=generator)
    ids = ids.repeat(1, 2).to(model.device)
    labels = ids.clone()
    labels[:, :half] = IGNORED
    inputs = {"input_ids": ids}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = _shifted(model, ids)
    return Prompt(f"2 rows of {half} random tokens, each said twice", inputs, labels)


def from_text(model: Any, tokenizer: Any, text: str, answer: str | None = None) -> Prompt:
    """An encoder-decoder's decoder reads `answer`, or else what the model itself says."""
    check_takes(model, "input_ids")
    if answer is not None and not model.can_generate():
        raise ValueError(
            f"an answer needs a model that generates text, and {type(model).__name__} does not"
        )
    whole = text
    if answer is not None and is_causal(model):
        whole += answer if text[-1:].isspace() or answer[:1].isspace() else f" {answer}"
    encoded = tokenizer(whole, return_offsets_mapping=answer is not None, verbose=False)
    pretrained.check_length(model, len(encoded["input_ids"]))
    ids = _tensor(model, encoded["input_ids"], "text")
    if hasattr(model.config, "relative_attention_num_buckets"):  # T5 has no positions to run out of
        shape = model.config.num_attention_heads, ids.shape[1], ids.shape[1]
        check_dense("the model's own position bias", shape, 4, DENSE_LIMIT, "Shorten the text.")
    about = f"{ids.shape[1]:,} token{'s' * (ids.shape[1] != 1)}"
    offsets = encoded.get("offset_mapping")
    if answer is not None and offsets is None:
        raise ValueError("an answer needs a tokenizer that gives offsets, and this one does not")

    if model.config.is_encoder_decoder:
        if not model.can_generate():  # a classifier's decoder reads the text again
            return Prompt(about, {"input_ids": ids, "decoder_input_ids": _shifted(model, ids)})
        if answer is None:
            return with_own_words(model, about, {"input_ids": ids})
        said = tokenizer(text_target=answer, verbose=False)["input_ids"]
        pretrained.check_length(model, len(said), decoder=True)
        special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        rows = [row for row, token in enumerate(said) if token not in special]
        labels = _tensor(model, said, "answer")
        inputs = {"input_ids": ids, "decoder_input_ids": _shifted(model, labels)}
    elif answer is None:
        return Prompt(about, {"input_ids": ids}, ids)
    else:
        tokens = [t for t, (_, end) in enumerate(offsets) if end > len(text) and t > 0]
        rows = [t - 1 for t in tokens]
        inputs, labels = {"input_ids": ids}, torch.full_like(ids, IGNORED)
        labels[:, tokens] = ids[:, tokens]
    if not rows:
        raise ValueError("the answer has no tokens; give some words")
    return Prompt(about, inputs, labels, Answer(text, offsets, rows))


def supported_options(model: Any, **options: Any) -> dict[str, Any]:
    """Those of the options that the model takes. They save the memory of unwanted outputs."""
    taken = inspect.signature(model.forward).parameters
    return {name: value for name, value in options.items() if name in taken}


def with_own_words(model: Any, about: str, inputs: dict[str, Any]) -> Prompt:
    with (
        evaluating(model),
        pretrained.errors_only(),
    ):  # it warns of the settings that this overrides
        said = model.generate(**inputs, max_new_tokens=_GENERATED, do_sample=False, num_beams=1)
    inputs = {**inputs, "decoder_input_ids": said[:, :-1]}
    return Prompt(f"{about}, and its own reply", inputs, said[:, 1:].contiguous())


def _shifted(model: Any, labels: Tensor) -> Tensor:
    """What the decoder reads in order to say `labels`."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    start = getattr(model.config, "decoder_start_token_id", None) or 0
    return torch.nn.functional.pad(labels[:, :-1], (1, 0), value=start)


def _vocabulary(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[0]


def _tensor(model: Any, ids: list[int], what: str) -> Tensor:
    if not ids:
        raise ValueError(f"the {what} has no tokens; give some words")
    if max(ids) >= (known := _vocabulary(model)):
        raise ValueError(
            f"the tokenizer gives id {max(ids):,}, but the model knows only {known:,} tokens; "
            "save the model with its own tokenizer"
        )
    return torch.tensor([ids], device=model.device)


def check_takes(model: Any, wanted: str) -> None:
    if model.main_input_name != wanted:
        given = "text" if wanted == "input_ids" else "an image alone"
        fix = {
            "input_ids": "give it a text",
            "pixel_values": "give it an image (--image FILE, or pixel_values= in Python)",
        }.get(model.main_input_name, f"in Python, give headwise.survey {model.main_input_name}=")
        raise ValueError(f"{type(model).__name__} does not take {given}; {fix}")
