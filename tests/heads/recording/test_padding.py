"""Which queries a survey leaves out."""

import pytest
import torch
from heads import tiny
from takeover.transformers import pairs
from torch.testing import assert_close

import headwise
from headwise import masks


def counted(layer):
    """1 for each query whose weights the survey kept, and 0 for the others."""
    return layer.weights(0).sum(-1)


def additive(visible):
    return torch.where(visible, 0, torch.finfo(torch.float32).min)


@torch.no_grad()
def test_a_token_that_cannot_see_itself_is_no_padding():
    model, visible = tiny.build("gpt2"), torch.ones(1, 1, 6, 6).tril().bool()
    visible[..., -1, -1] = False
    inputs = {"input_ids": tiny.ids(1, 6), "attention_mask": additive(visible)}
    dense = model(**inputs, output_attentions=True).attentions[1]
    assert_close(headwise.survey(model, **inputs).layers[1].weights(2), dense[:, 2])


@pytest.mark.parametrize("form", [additive, torch.clone])
def test_under_a_4d_mask_every_query_that_sees_a_key_counts(form):
    visible = torch.zeros(2, 1, 7, 7, dtype=torch.bool)
    visible[0, 0, :, :4] = True  # as right padding would look
    visible[1, 0, 1:, 3] = True  # the first query sees nothing
    found = headwise.survey(
        tiny.build("llama"), input_ids=tiny.ids(2, 7), attention_mask=form(visible)
    )
    assert_close(counted(found.layers[0]), visible.any(-1)[:, 0].float())


@pytest.mark.parametrize("name", ["doge", "falcon"])
def test_a_2d_mask_counts_when_the_model_folds_it_into_a_bias(name):
    inputs = pairs.text()
    layer = headwise.survey(pairs.tiny(name), **inputs).layers[1]
    assert_close(counted(layer), inputs["attention_mask"].float())


def test_the_encoders_padding_is_not_the_decoders():
    inputs = tiny.inputs("bart")
    del inputs["decoder_attention_mask"]
    encoder, decoder, cross = headwise.survey(tiny.build("bart"), **inputs).layers
    assert_close(counted(encoder), inputs["attention_mask"].float())
    assert_close([counted(decoder), counted(cross)], [torch.ones(2, 11)] * 2)


@pytest.mark.parametrize("form", [additive, torch.logical_not])
def test_torchs_key_padding_mask_is_padding_and_its_attn_mask_is_not(form):
    module, x = torch.nn.MultiheadAttention(8, 2, add_zero_attn=True), torch.randn(5, 1, 8)
    real, visible = torch.arange(5)[None] < 4, (torch.arange(5) != 1).expand(5, 5)
    given = {"key_padding_mask": form(real), "attn_mask": form(visible)}
    layer = headwise.survey(module, query=x, key=x, value=x, **given).layers[0]
    assert_close(counted(layer), real.float())


@pytest.mark.parametrize(
    ("mask", "real"),
    [
        (masks.lengths([3]), [1, 1, 1, 0, 0]),
        (masks.causal() & masks.padding([[1, 0, 1, 1, 0]]), [1, 0, 1, 1, 0]),
        ((masks.causal() & masks.lengths([3])) | masks.prefix(2), [1, 1, 1, 0, 0]),
        (masks.causal() | masks.lengths([3]), [1, 1, 1, 1, 1]),
        (masks.prefix(2), [1, 1, 1, 1, 1]),
        (torch.arange(5) < 3, [1, 1, 1, 1, 1]),
    ],
    ids=str,
)
def test_of_our_masks_only_padding_and_lengths_mark_padding(mask, real):
    module = headwise.nn.MultiHeadAttention(8, 2)
    layer = headwise.survey(module, x=torch.randn(1, 5, 8), mask=mask).layers[0]
    assert_close(counted(layer), torch.tensor([real]).float())
