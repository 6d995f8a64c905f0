"""A text run through a pretrained model, to find what one of its attention layers was given."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from headwise.core.errors import needs_extra
from headwise.tutorial.steps.layer_inputs import Origin, Setting, Tokens, refuse_too_large
from headwise.tutorial.steps.untrained import padding_to

with needs_extra("models"):
    import torch
    from torch.nn import functional as F

    from headwise.heads.models import pretrained, prompts
    from headwise.heads.models.selection import find_layer
    from headwise.heads.recording.recorder import record_pass
    from headwise.heads.recording.spelling import spell
    from headwise.takeover.acceleration import accelerated, attention_modules
    from headwise.tutorial.steps.embeddings import EmbeddingWatcher
    from headwise.tutorial.steps.extraction import extract


def setting(
    name: str,
    layer: str | None,
    given: str | list[int],
    context: str | None = None,
    pad_to: int | None = None,
) -> Setting:
    """An encoder-decoder encodes `context` and decodes `given`; with no context, it encodes
    `given` and decodes its own reply. `layer` is an index or a module's name.
    """
    model = pretrained.load_model(name)
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"explain supports only text models, but {type(model).__name__} takes "
            f"{model.main_input_name}; `headwise survey` also supports images"
        )
    with accelerated(model):  # refuses a model whose attention cannot be reached
        modules = attention_modules(model)
    names = list(modules)
    if layer is not None:
        index = find_layer(names, int(layer) if layer.removeprefix("-").isdecimal() else layer)
    tokenizer = pretrained.load_tokenizer(name)
    inputs, padding = _inputs(model, tokenizer, given, context, pad_to)

    cross = _cross_layers(model, inputs)
    if layer is None:
        index = cross[0] if context is not None and cross else 0
    path = names[index]
    notes = [f"The weights are those of {path}. Layers run from 0 to {len(names) - 1}."]
    if cross:
        fed = "the context, and the decoder the text"
        if context is None:
            fed = "the text, and the decoder the model's own reply"
        listed = ", ".join(map(str, cross))
        notes.append(f"The encoder reads {fed}. The cross-attention layers are {listed}.")

    with EmbeddingWatcher(model, modules[path]).watching() as watcher:
        found, output = extract(model, inputs, path, modules[path])
    found = replace(found, embeddings=watcher.behind(found.x.vectors))

    def labelled(side: Tokens, decoder: bool) -> Tokens:
        ids = inputs["decoder_input_ids" if decoder else "input_ids"][0].tolist()
        if len(ids) != side.n:
            raise ValueError(f"cannot trace {path}: got {side.n} rows for {len(ids)} tokens")
        return Tokens(side.vectors, _words(tokenizer, ids), ids, 0 if decoder else padding)

    in_decoder = bool(cross) and modules[path] not in set(model.get_encoder().modules())
    table = tuple(model.get_input_embeddings().weight.shape)
    x, source = labelled(found.x, in_decoder), found.context and labelled(found.context, False)
    origin = Origin(name, index, path, table, output)
    return replace(found, x=x, context=source, origin=origin, notes=tuple(notes))


def _inputs(
    model: Any, tokenizer: Any, given: str | list[int], context: str | None, pad_to: int | None
) -> tuple[dict[str, Any], int]:
    """The model's arguments, and how much padding its input_ids end in."""
    seq2seq = model.config.is_encoder_decoder
    if context is not None and not seq2seq:
        raise ValueError(
            f"{type(model).__name__} has no cross-attention, so it cannot take --context; "
            "an encoder-decoder such as google-t5/t5-small can"
        )
    if isinstance(given, str):
        texts = (given,) if context is None else (context, given)
        _refuse_too_long(model, max(len(tokenizer(t, verbose=False)["input_ids"]) for t in texts))
        inputs = dict(prompts.from_text(model, tokenizer, *texts).inputs)
    elif seq2seq:
        raise ValueError(f"{type(model).__name__} is an encoder-decoder; pass a text, not --ids")
    else:
        rows = len(model.get_input_embeddings().weight)
        if max(given) >= rows:
            raise ValueError(f"id {max(given)} is out of range; the model has ids 0 to {rows - 1}")
        inputs = {"input_ids": torch.tensor([given])}

    n = inputs["input_ids"].shape[1]
    padding = padding_to(pad_to, n)
    _refuse_too_long(model, n + padding)
    if padding:
        pad_id = tokenizer.pad_token_id
        pad_id = (tokenizer.eos_token_id or 0) if pad_id is None else pad_id
        inputs["attention_mask"] = (torch.arange(n + padding) < n).long()[None]
        inputs["input_ids"] = F.pad(inputs["input_ids"], (0, padding), value=pad_id)
    return inputs | prompts.supported_options(model, use_cache=False, logits_to_keep=1), padding


def _refuse_too_long(model: Any, n: int) -> None:
    pretrained.check_length(model, n)
    config = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
    heads, width = (getattr(config, size, 1) for size in ("num_attention_heads", "hidden_size"))
    refuse_too_large((), heads, n, n, width)


def _cross_layers(model: Any, inputs: dict[str, Any]) -> list[int]:
    kinds: dict[int, str] = {}
    if model.config.is_encoder_decoder:
        record_pass(model, inputs, lambda seen: kinds.update({seen.index: seen.kind}))
    return sorted(index for index, kind in kinds.items() if kind == "cross")


def _words(tokenizer: Any, ids: list[int]) -> list[str]:
    """Each token as text. The pieces of one character are named by it and "1/2", "2/2"."""
    spelled, words = spell(tokenizer, ids), []
    starts = [at for at, text in enumerate(spelled) if text or at == 0]
    for start, stop in pairwise([*starts, len(ids)]):
        text, pieces = spelled[start], stop - start
        if pieces > 1:
            words += [f"{text} {piece + 1}/{pieces}" for piece in range(pieces)]
        else:  # alone, a WordPiece token keeps the ## that says that it continues a word
            alone = tokenizer.decode([ids[start]])
            words.append(alone if alone and "\ufffd" not in alone else text)
    return words
