"""A number in place of -inf is right only if it is low enough."""

import numpy as np
import pytest
import torch
from tutorial.grader.faults import masked_by, softmax, text
from tutorial.grader.styles import torch_modules

import headwise


@pytest.mark.parametrize("mask", [None, "visible", "hidden", "additive"])
def test_raising_the_visible_scores_is_wrong_in_float64_too(mask):
    report = headwise.check(masked_by(lambda s, m: s + m * 1e9), mask=mask)
    assert report.mistakes == ("mask_wrong_sign",)


def filled(number):
    return masked_by(lambda s, m: np.where(m == 0, number, s))


def added(number):
    return masked_by(lambda s, m: s + (1.0 - m) * number)


def padded(number):
    return masked_by(lambda s, m: np.where(m.reshape(len(s), 1, 1, s.shape[-1]), s, number))


def one_head(number):
    def attention(q, k, v, mask):
        scores = np.where(mask, q @ k.T, number) / len(q[0]) ** 0.5  # the scale comes afterwards
        return softmax(scores) @ v

    return attention


def causal_module(number):
    class Attention(torch_modules.FourLinears):
        def forward(self, x):
            q, k, v = (self.split(w(x)) for w in (self.W_q, self.W_k, self.W_v))
            future = torch.ones(x.shape[1], x.shape[1]).triu(1) == 1
            weights = ((q @ k.mT).masked_fill(future, number) / self.d_k**0.5).softmax(-1)
            return self.W_o((weights @ v).transpose(1, 2).flatten(2))

    return Attention


each_style = pytest.mark.parametrize("make", [filled, added, padded, one_head, causal_module])


@each_style
@pytest.mark.parametrize("number", [-1, -8, -20, -100])
def test_a_small_number_leaks(make, number):
    if make is added and number == -1:
        number = -1.5  # `scores + mask - 1` is a right additive mask
    report = headwise.check(make(number))
    assert (report.verdict, report.mistakes) == ("wrong", ("mask_not_minus_infinity",))
    assert not np.allclose(report.example.got, report.example.expected, atol=1e-5)


@pytest.mark.parametrize("number", [-10, -11, -12, -13])
def test_a_leak_at_the_edge_of_the_tolerance_does_not_pass_as_an_additive_mask(number):
    assert headwise.check(added(number)).mistakes == ("mask_not_minus_infinity",)


@each_style
@pytest.mark.parametrize("number", [-1e4, -1e9])
def test_the_usual_numbers_are_right(make, number):
    assert headwise.check(make(number)).ok


def test_a_mask_that_fails_otherwise_on_large_scores_is_not_named():
    def renormalised(q, k, v, mask):
        weights = softmax(q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5) * mask
        return weights / weights.sum(-1, keepdims=True) @ v

    report = headwise.check(renormalised)
    assert report.verdict == "unjudged"
    assert "not with large scores under a mask" in text(report)
