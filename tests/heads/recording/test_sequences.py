"""Sequences that are packed into one row score as they do apart."""

import pytest
import torch
from heads import tiny
from torch.testing import assert_close

import headwise
from headwise import masks

CLOSE = {"atol": 2e-5, "rtol": 1e-4, "equal_nan": True}
IDS = tiny.ids(3, 9)
POSITIONS = torch.arange(9).repeat(1, 3)
NUMBERS = torch.arange(27) // 9


@pytest.mark.parametrize(
    "packing",
    [
        {"use_cache": False},
        {"cu_seq_lens_q": torch.tensor([0, 9, 18, 27])},
        {"attention_mask": (NUMBERS[:, None] == NUMBERS).tril()[None, None]},
    ],
    ids=lambda packing: next(iter(packing)),
)
def test_a_transformers_model(packing):
    model = tiny.build("llama")
    apart = headwise.survey(model, input_ids=IDS).layers[1]
    found = headwise.survey(model, input_ids=IDS.view(1, -1), position_ids=POSITIONS, **packing)
    assert_close(found.layers[1].scores, apart.scores, **CLOSE)
    assert found.layers[1].counts == apart.counts


def test_a_model_that_attends_across_the_restarts_reads_one_sequence():
    inputs = {"input_ids": IDS.view(1, -1), "attention_mask": torch.ones(1, 27)}
    layer = headwise.survey(tiny.build("llama"), position_ids=POSITIONS, **inputs).layers[1]
    assert layer.counts["previous_token"] == 26


@pytest.mark.parametrize("mask", [masks.documents(NUMBERS), masks.packed([0, 9, 18, 27])], ids=str)
def test_our_own_masks(mask):
    layer, x = headwise.nn.MultiHeadAttention(8, 2), torch.randn(3, 9, 8)
    apart = headwise.survey(layer, x=x).layers[0].scores
    found = headwise.survey(layer, x=x.view(1, 27, 8), mask=mask).layers[0].scores
    assert_close(found, apart, **CLOSE)
    joined = headwise.survey(layer, x=x.view(1, 27, 8), mask=mask | masks.causal()).layers[0]
    assert joined.counts["previous_token"] == 26
