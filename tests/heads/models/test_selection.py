"""Choosing layers, and leaving the others alone."""

import pytest
import torch
from heads import tiny

import headwise
from headwise import hooks


def chosen(model, layers, inputs):
    return [layer.index for layer in headwise.survey(model, layers=layers, **inputs).layers]


@pytest.mark.parametrize("kind", ["t5", "bart", "whisper", "torch"])
def test_the_parts_of_an_encoder_decoder(kind):
    if kind == "torch":
        model = torch.nn.Transformer(8, 2, 1, 1, 8, batch_first=True)
        inputs = {"src": torch.randn(1, 3, 8), "tgt": torch.randn(1, 3, 8)}
    else:
        model, inputs = tiny.build(kind), tiny.inputs(kind)
    found = [chosen(model, part, inputs) for part in ("encoder", "decoder", "cross")]
    assert found == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("kind", "part"), [("bert", "encoder"), ("vit", "encoder"), ("gpt2", "decoder")]
)
def test_a_model_of_one_part(kind, part):
    assert chosen(tiny.build(kind), part, tiny.inputs(kind)) == [0, 1]


def test_a_modules_name_comes_before_a_part():
    class Pair(torch.nn.ModuleDict):
        def forward(self, x):
            return [layer(x) for layer in self.values()]

    model = Pair({x: headwise.nn.MultiHeadAttention(8, 2) for x in ("cross_attention", "cross")})
    assert chosen(model, "cross", {"x": torch.randn(1, 3, 8)}) == [1]


def test_cross_attention_alone_still_knows_the_decoders_padding():
    model, inputs = tiny.build("t5"), tiny.inputs("t5")
    weights = headwise.survey(model, layers="cross", **inputs).layers[2].weights(0)
    torch.testing.assert_close(weights.sum(-1), inputs["decoder_attention_mask"].float())


@pytest.mark.parametrize("use", ["survey", "observe", "edit", "attribute"])
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_block_that_is_not_chosen_gets_no_hook(kind, use):
    model, inputs, hooked = tiny.build(kind), tiny.inputs(kind), []
    first, second = model.bert.encoder.layer if kind == "bert" else model.model.layers

    def look(*_):
        marks = (hooks.is_hooked(x) or x._forward_pre_hooks or x._forward_hooks for x in parts)
        hooked.append(any(marks))

    parts = list(first.modules())
    second.register_forward_hook(look)
    if use == "survey":
        headwise.survey(model, layers=1, keep_outputs=True, **inputs).layers[1].writes(0)
    elif use == "attribute":
        headwise.attribute(model, lambda out: out.logits.sum(), inputs, inputs, layers=1)
    elif use == "observe":
        with headwise.observe(model, [0], layers=1):
            model(**inputs)
    else:
        with headwise.edit(model, lambda *_: None, 1, mask=headwise.masks.causal()):
            model(**inputs)
    assert hooked and not any(hooked)
