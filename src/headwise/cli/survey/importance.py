"""How much a language model's loss changes without each head."""

from typing import Any

import torch

from headwise.heads.ablate import mean_outputs
from headwise.heads.attribute.experiment import Experiment
from headwise.heads.models import prompts
from headwise.heads.models.modes import evaluating
from headwise.heads.recording.layers import Effects

_MASK_EVERY = 7  # about the 15% that masked language models are trained on


def loss_inputs(model: Any, tokenizer: Any, prompt: prompts.Prompt) -> dict[str, Any]:
    """The inputs, with each row's `labels`. A masked language model gets some tokens masked."""
    if prompt.labels is None or not (model.can_generate() or prompts.is_masked(model)):
        raise ValueError(
            f"ranking heads by loss needs a language model, and {type(model).__name__} has no "
            "language-model head"
        )
    inputs, labels = dict(prompt.inputs), prompt.labels
    if not model.can_generate():
        if tokenizer is None or tokenizer.mask_token_id is None:
            raise ValueError("a masked language model's loss needs a tokenizer with a mask token")
        ids = inputs["input_ids"]
        special = torch.tensor(tokenizer.all_special_ids, device=ids.device)
        eligible = (labels != prompts.IGNORED) & ~torch.isin(ids, special)
        hidden = eligible & (eligible.cumsum(1) % _MASK_EVERY == 1)
        inputs["input_ids"] = ids.masked_fill(hidden, tokenizer.mask_token_id)
        labels = labels.masked_fill(~hidden, prompts.IGNORED)
    if prompts.is_causal(model):  # each row predicts the token after its own
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=prompts.IGNORED)
    if not (labels != prompts.IGNORED).any():
        raise ValueError("the text is too short to have a loss; give a longer one")
    return {**inputs, **prompts.supported_options(model, use_cache=False), "labels": labels}


def loss_changes(
    model: Any, inputs: dict[str, Any], layers: list[int], mode: str
) -> tuple[float, Effects]:
    """The loss in nats a token, and what ablating each head alone adds to it."""
    inputs = dict(inputs)
    labels = inputs.pop("labels").flatten()

    def loss(output: Any) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), labels)

    with evaluating(model):
        means = mean_outputs(model, inputs, layers) if mode == "mean" else None
        experiment = Experiment(model, loss, inputs, layers, means=means)
        value, changes = experiment.run("patch", show_progress=True)
    description = (
        "The change in the loss, in nats a token, when a head's output is replaced by "
        f"{'its mean' if means else 'zeros'}; a positive one means that the head helps."
    )
    values = {index: x.numpy() for index, x in changes.items()}
    baselines = f"With every head, the loss is {value:.3f}."
    return value, Effects(values, description, "prediction", baselines=baselines)
