"""How much each head moves a model toward a token or a label."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise.heads.attribute.experiment import Experiment, default_method
from headwise.heads.models import prompts
from headwise.heads.models.modes import evaluating
from headwise.heads.recording.layers import Effects
from headwise.viewer.text import plain_numbers

_LABELS_NAMED = 8
_CONTRAST_TOKENS_QUOTED = 40


class Choice(NamedTuple):
    """A token or a label."""

    index: int  # type: ignore[assignment]
    name: str


class Target:
    """The log-odds of one token or label, or its logit minus that of another.

    The token is the next one, the masked one, or the first of an encoder-decoder's reply. Unlike
    a probability, neither metric flattens out where the model is sure.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        prompt: prompts.Prompt,
        contrast: prompts.Prompt | None,
        words: Sequence[str],
    ) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._inputs, self._position = _up_to_target(model, tokenizer, prompt)
        self._source = None if contrast is None else self._matched(contrast, tokenizer)
        with evaluating(model):
            logits = self._logits(model(**self._inputs))
        self._choices = [
            _label(model.config, word)
            if self._position is None
            else _token(tokenizer, word, logits)
            for word in words
        ]
        if len({choice.index for choice in self._choices}) < len(words):
            raise ValueError(f"--target and --versus are both {self._choices[0].name!r}")
        independent = getattr(model.config, "problem_type", None) == "multi_label_classification"
        self._against_rest = len(words) == 1 and len(logits) > 1 and not independent

    def __call__(self, output: Any) -> Tensor:
        logits = self._logits(output)
        first, *other = (choice.index for choice in self._choices)
        if self._against_rest:
            return logits[first] - torch.cat([logits[:first], logits[first + 1 :]]).logsumexp(0)
        return logits[first] - logits[other].sum()

    def measure(self, layers: list[int], method: str | None) -> tuple[dict[str, Any], Effects]:
        """A record of the metric, and each head's effect on it."""
        method = method or default_method(self._source)
        first, *other = (choice.name for choice in self._choices)
        metric = f"the {'log-odds' if self._against_rest else 'logit'} of {first!r}"
        metric += "".join(f" minus that of {name!r}" for name in other)
        with evaluating(self._model):
            on_contrast = None if self._source is None else self(self._model(**self._source)).item()
            experiment = Experiment(self._model, self, self._inputs, layers, self._source)
            value, effects = experiment.run(method, show_progress=True)
        replacement = "zeros" if self._source is None else "its output on the contrast"
        description = (
            f"The {'exact' if method == 'patch' else 'first-order'} change in {metric} when a "
            f"head's output is replaced by {replacement}; a negative one means that the head "
            f"helps {first!r}."
        )
        record = {
            "target": first,
            "versus": other[0] if other else None,
            "method": method,
            "value": plain_numbers(value),
            "on_contrast": None if on_contrast is None else plain_numbers(on_contrast),
            "description": description,
        }
        return record, Effects(
            {index: x.numpy() for index, x in effects.items()},
            description,
            subject=f"“{first.strip() or first}”",
            helping_sign=-1,
            baselines=self._baselines(value, on_contrast),
            estimated=method != "patch",
            position=self._measured_token(),
        )

    def _baselines(self, value: float, on_contrast: float | None) -> str:
        words = f"The metric is {value:.3f} on this input"
        if self._source is None:
            return f"{words}."
        words += f", and {on_contrast:.3f} on the contrast"
        if "input_ids" not in self._source:
            return f"{words}."
        ids = self._source["input_ids"][0]
        text = self._tokenizer.decode(ids[:_CONTRAST_TOKENS_QUOTED])
        return f"{words}, “{text}{'…' if len(ids) > _CONTRAST_TOKENS_QUOTED else ''}”."

    def _measured_token(self) -> tuple[str, int] | None:
        if self._position is None:
            return None
        in_decoder = self._model.config.is_encoder_decoder
        ids = self._inputs["decoder_input_ids" if in_decoder else "input_ids"]
        return "decoder" if in_decoder else "input", self._position % ids.shape[1]

    def _logits(self, output: Any) -> Tensor:
        logits = getattr(output, "logits", None)
        if logits is None or logits.ndim != (2 if self._position is None else 3):
            raise ValueError(
                "--target needs a language model, or a classifier of whole texts or images, and "
                f"{type(self._model).__name__} is neither; in Python, headwise.attribute takes any "
                "metric"
            )
        return logits[0] if self._position is None else logits[0, self._position]

    def _matched(self, contrast: prompts.Prompt, tokenizer: Any) -> dict[str, Any]:
        """The contrast's inputs. A decoder that replies reads the same tokens on both."""
        source = self._inputs | contrast.inputs
        if self._model.config.is_encoder_decoder and self._position is not None:
            source["decoder_input_ids"] = self._inputs["decoder_input_ids"]
        if "input_ids" in source:
            ours, theirs = self._inputs["input_ids"][0], source["input_ids"][0]
            if len(ours) != len(theirs):
                raise ValueError(
                    f"the text has {len(ours):,} tokens and the contrast has {len(theirs):,}; they "
                    "must have as many, so swap words for others of the same number of tokens"
                )
            if torch.equal(ours, theirs):
                raise ValueError("the contrast has the same tokens as the text; change a word")
            if (
                self._position not in (None, -1)
                and theirs[self._position] != tokenizer.mask_token_id
            ):
                raise ValueError(
                    f"the contrast must have {tokenizer.mask_token} where the text does"
                )
        return source


def _up_to_target(
    model: Any, tokenizer: Any, prompt: prompts.Prompt
) -> tuple[dict[str, Any], int | None]:
    """The inputs, and the position whose logits count. A classifier's have none."""
    inputs = prompt.inputs | prompts.supported_options(model, use_cache=False)
    if model.can_generate():
        if tokenizer is None:
            raise ValueError("--target needs the model's tokenizer; save one with save_pretrained")
        if model.config.is_encoder_decoder and prompt.labels is not None:
            said = prompt.labels[0].tolist()
            words = (row for row, x in enumerate(said) if x not in tokenizer.all_special_ids)
            inputs["decoder_input_ids"] = inputs["decoder_input_ids"][:, : next(words, 0) + 1]
        return inputs | prompts.supported_options(model, logits_to_keep=1), -1
    if not prompts.is_masked(model):
        return inputs, None
    masked = [
        i for i, x in enumerate(inputs["input_ids"][0].tolist()) if x == tokenizer.mask_token_id
    ]
    if len(masked) != 1:
        raise ValueError(
            f"for a masked language model, the text needs one {tokenizer.mask_token} where the "
            f"target would stand, and it has {len(masked)}"
        )
    return inputs, masked[0]


def _token(tokenizer: Any, word: str, logits: Tensor) -> Choice:
    """Without a leading space, a word may still mean one: the likelier spelling is taken."""
    spellings = [word] if word[0].isspace() else [f" {word}", word]
    encoded = [tokenizer.encode(text, add_special_tokens=False) for text in spellings]
    found = [
        Choice(ids[0], text)
        for ids, text in zip(encoded, spellings, strict=True)
        if len(ids) == 1 and ids[0] != tokenizer.unk_token_id and ids[0] < len(logits)
    ]
    if not found:
        pieces = ", ".join(repr(tokenizer.decode([x])) for x in encoded[0]) or "nothing"
        raise ValueError(
            f"{word!r} is not one token for this model, but {pieces}; give one, such as the first"
        )
    return max(reversed(found), key=lambda choice: logits[choice.index].item())


def _label(config: Any, word: str) -> Choice:
    """By its name, by one of the synonyms that ImageNet's names list, or by its number."""
    labels, wanted = config.id2label, word.strip().casefold()
    for matches in (
        [i for i, name in labels.items() if name == word],
        [
            i
            for i, name in labels.items()
            if wanted in (name.casefold(), *name.casefold().split(", "))
        ],
        [i for i in labels if str(i) == wanted],
    ):
        if len(matches) == 1:
            return Choice(matches[0], labels[matches[0]])
        if matches:
            raise ValueError(
                f"{word!r} names labels {', '.join(map(str, matches))}; give one number"
            )
    named = ", ".join(map(repr, list(labels.values())[:_LABELS_NAMED]))
    more = f" and {len(labels) - _LABELS_NAMED:,} more" if len(labels) > _LABELS_NAMED else ""
    raise ValueError(f"the model has no label {word!r}; it has {named}{more}")
