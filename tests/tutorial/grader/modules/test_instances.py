"""Modules, which stay as they were."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from tutorial.grader.faults import text
from tutorial.grader.styles import in_numpy, torch_functions, torch_modules

import headwise
from headwise.tutorial.grader.modules import arrays


def test_each_mask_of_a_module_is_tried():
    report = headwise.check(nn.MultiheadAttention(12, 2))
    assert "q is (n, batch, d_model)" in report.conditions
    assert "With attn_mask it is right too, if True means hidden" in text(report)

    def forgets_one(q, k, v, mask=None, padding_mask=None):
        return in_numpy.ones_are_kept(q, k, v, mask)

    assert headwise.check(forgets_one).mistakes == ("mask_ignored",)


def test_the_module_and_the_random_states_stay_as_they_were():
    module = torch_modules.ListOfLinears(2, 12).double()
    module.register_buffer("steps", torch.zeros(()))
    module.register_forward_hook(lambda m, *_: setattr(m, "steps", m.steps.add_(torch.rand(()))))
    x = torch.ones(1, 3, 12, dtype=torch.float64)
    module(x, x, x).sum().backward()  # this leaves `attn` with a history, which deepcopy refuses

    def state():
        tensors = [*module.state_dict().values(), *(p.grad for p in module.parameters())]
        arrays = [t.detach().numpy() for t in (*tensors, module.attn, torch.get_rng_state())]
        modes = (
            [m.training for m in module.modules()],
            [p.requires_grad for p in module.parameters()],
        )
        return copy.deepcopy([arrays, modes, np.random.get_state(), random.getstate()])

    before = state()
    assert headwise.check(module).ok
    assert headwise.check(module.forward).ok
    assert headwise.check(in_numpy.WithoutTorch).ok  # its constructor draws from np.random
    np.testing.assert_equal(state(), before)


def test_attention_weights_kept_from_a_call_are_not_taken_for_matrices():
    module = torch_functions.DotProduct(0.5)
    module(*torch.randn(3, 2, 4, 6, generator=torch.Generator().manual_seed(0)))
    report = headwise.check(module)
    assert (report.verdict, report.kind) == ("right", "attention")


def test_a_huge_module_is_not_copied(monkeypatch):
    monkeypatch.setattr(arrays, "MAX_WEIGHTS", 100)
    assert "check takes up to 100" in text(headwise.check(torch_modules.FourLinears(12, 2)))


class Unscaled(torch_modules.FourLinears):
    def forward(self, x):
        q, k, v = (self.split(w(x)) for w in (self.W_q, self.W_k, self.W_v))
        return self.W_o(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("module", [Unscaled(4, 4), torch_modules.FourLinears(4, 4)])
def test_heads_of_size_one_prove_nothing(module):
    report = headwise.check(module)
    assert report.verdict == "unjudged"
    assert "its heads have size 1" in text(report)


class TokensFirst(torch_modules.SequenceFirst):
    def forward(self, query, key, value, mask=None):
        q, k, v = (
            self.maps[name](x).unflatten(-1, (self.heads, -1))
            for name, x in zip("qkv", (query, key, value), strict=True)
        )
        scores = torch.einsum("ibhd,jbhd->ijbh", q, k) / q.shape[-1] ** 0.5
        if mask is not None:
            assert mask.shape == scores.shape[:3]
            scores = scores.masked_fill(mask[..., None] == 0, -math.inf)
        return self.maps["o"](torch.einsum("ijbh,jbhd->ibhd", scores.softmax(1), v).flatten(2))


def test_a_mask_may_have_the_batch_last():
    report = headwise.check(TokensFirst)
    assert report.ok
    assert "the mask as (n_q, n_k, batch)" in text(report)
