"""Attention with its residual connection and its norm."""

import numpy as np
import pytest
import torch
from torch import nn
from tutorial.grader.faults import text
from tutorial.grader.styles import in_numpy, torch_functions, torch_modules

import headwise


class HandWrittenNorm(nn.Module):
    def __init__(self, width, axis=-1):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.axis = axis

    def forward(self, x):
        mean, std = x.mean(self.axis, keepdim=True), x.std(self.axis, keepdim=True)
        return self.a * (x - mean) / (std + 1e-6) + self.b


def sublayer(arrangement, norm=nn.LayerNorm, scale=1):
    class Sublayer(torch_modules.FourLinears):
        def __init__(self, d_model, num_heads):
            super().__init__(d_model, num_heads)
            self.ln_1 = norm(d_model)

        def forward(self, x, mask=None):
            def attend(x, keys=None):
                keys = x if keys is None else keys
                q, k, v = map(self.split, (self.W_q(x), self.W_k(keys), self.W_v(keys)))
                z, _ = torch_functions.zero_is_hidden(q * scale, k, v, mask)
                return self.W_o(z.transpose(1, 2).flatten(2))

            return arrangement(x, attend, self.ln_1)

    return Sublayer


def before(x, attend, norm):
    return x + attend(norm(x))


def after(x, attend, norm):
    return norm(x + attend(x))


@pytest.mark.parametrize(
    ("arrangement", "norm", "words"),
    [
        (before, nn.LayerNorm, "a residual connection and a norm before it"),
        (before, nn.RMSNorm, "a residual connection and a norm before it"),
        (after, nn.LayerNorm, "a residual connection and a norm after it"),
        (after, HandWrittenNorm, "a residual connection and a norm after it"),
        (lambda x, attend, _: x + attend(x), nn.Identity, "a residual connection"),
        (lambda x, attend, norm: attend(norm(x)), HandWrittenNorm, "a norm before it"),
        (
            lambda x, attend, _: nn.LayerNorm(x.shape[-1])(x + attend(x)),
            nn.Identity,
            "a residual connection and a norm after it",
        ),
        (
            lambda x, attend, norm: norm(x) + attend(norm(x)),
            nn.LayerNorm,
            "a residual connection and a norm before both",
        ),
    ],
)
def test_the_attention_inside_gets_its_verdict(arrangement, norm, words):
    report = headwise.check(sublayer(arrangement, norm))
    assert report.ok, report
    assert report.conditions[-1] == f"it is meant to have {words}"
    assert "no effect" not in text(report)
    assert headwise.check(sublayer(arrangement, norm, scale=8**0.5)).mistakes == ("no_scale",)


@pytest.mark.parametrize(
    ("arrangement", "norm"),
    [
        (after, lambda width: HandWrittenNorm(width, axis=1)),
        (lambda x, attend, norm: x + attend(norm(x), x), nn.LayerNorm),
        (lambda x, attend, norm: (norm(x), x + attend(x))[1], nn.LayerNorm),
        (lambda x, attend, norm: norm(x - attend(x) * x), nn.LayerNorm),
        (lambda x, attend, norm: norm(x + attend(x)) + x, nn.LayerNorm),
        (lambda x, attend, norm: 2 * x + attend(norm(x)), nn.LayerNorm),
    ],
)
def test_another_arrangement_or_a_wrong_norm_is_not_right(arrangement, norm):
    assert headwise.check(sublayer(arrangement, norm)).verdict == "unjudged"


def test_a_block_with_a_feed_forward_layer_is_unjudged():
    assert headwise.check(nn.TransformerEncoderLayer(12, 2, 16)).verdict == "unjudged"


def layer_norm(x, gain):
    return gain * (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


class WithAFunction(in_numpy.WithoutTorch):
    def forward(self, x):
        return layer_norm(x + super().forward(x, x, x), 1)


class WithAMethod(in_numpy.WithoutTorch):
    def rms_norm(self, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True))

    def forward(self, x):
        return x + super().forward(*[self.rms_norm(x)] * 3)


@pytest.mark.parametrize("cls", [WithAFunction, WithAMethod])
def test_in_numpy(cls):
    function = layer_norm
    assert headwise.check(cls).ok
    assert layer_norm is function
