from concurrent.futures import ThreadPoolExecutor

import torch
from torch.testing import assert_close

import headwise


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_ablate_applies_on_every_thread():
    layer, x = headwise.nn.MultiHeadAttention(8, 2), torch.randn(1, 5, 8)
    with headwise.ablate(layer, [(0, 0), (0, 1)]):
        assert_close(on_another_thread(layer, x), layer.o_proj.bias.expand(1, 5, 8))


def test_survey_records_only_its_own_pass():
    class Shared(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = headwise.nn.MultiHeadAttention(8, 2)
            self.layer.q_proj.register_forward_pre_hook(self.interrupt)

        def interrupt(self, _, inputs):
            if inputs[0].shape[1] == 5:
                on_another_thread(self.layer, torch.randn(1, 3, 8), torch.randn(1, 4, 8))

        def forward(self, x):
            return self.layer(x)

    (layer,) = headwise.survey(Shared(), x=torch.randn(1, 5, 8)).layers
    assert layer.kind == "self" and layer.weights(0).shape == (1, 5, 5)
