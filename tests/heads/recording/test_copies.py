"""A survey outlives what its pass was given."""

import numpy as np
import pytest
import torch
from heads import tiny
from torch.testing import assert_close

import headwise
from headwise.heads.recording.copies import Copies


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("as_given", [torch.clone, torch.Tensor.numpy])
def test_a_bias_and_a_mask_may_be_changed_in_place_afterwards(as_given, mode):
    with mode():
        bias, mask = as_given(torch.randn(2, 5, 5)), as_given(torch.rand(5, 5) < 0.7)
        model = headwise.nn.MultiHeadAttention(8, 2)
        layer = headwise.survey(model, x=torch.randn(1, 5, 8), bias=bias, mask=mask).layers[0]
        before = layer.weights()
        bias[...], mask[...] = 0, True
        assert_close(layer.weights(), before, atol=0, rtol=0)


def test_layers_share_the_copy_of_one_mask():
    bias = torch.randn(1, 1, 9, 9)
    found = headwise.survey(tiny.build("llama"), input_ids=tiny.ids(1, 9), attention_mask=bias)
    first, second = (layer._kept.problem.options.bias for layer in found.layers)
    assert first.data_ptr() == second.data_ptr() != bias.data_ptr()


def test_a_view_that_repeats_its_storage_stays_as_small():
    table = torch.randn(1999)
    for view in table.unfold(0, 1000, 1), table.expand(1000, -1):
        copy = Copies()(view)
        assert torch.equal(copy, view) and copy.untyped_storage().nbytes() == table.nbytes
    assert Copies()(np.broadcast_to(table.numpy(), (1000, 1999))).strides == (0, 4)
