"""Conventions, and the three verdicts."""

import json

import numpy as np
import pytest
from tutorial.grader.faults import attention_with, layer_with, masked_by, text
from tutorial.grader.styles import in_numpy

import headwise


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v: attention_with()(q, k, v) * 1.01,
        lambda q, k, v: attention_with()(q * 1.05, k, v),
        lambda q, k, v: attention_with()(q, k, v[..., ::-1, :]),
        lambda q, k, v: attention_with()(q, k, v) * np.nan,
        lambda q, k, v, mask=None: attention_with()(q, k, v) * (1 if mask is None else np.nan),
        lambda x, a, b, c, d, h: layer_with()(x, a, b, c, d, h) + x,
    ],
)
def test_never_guesses(fn):
    report = headwise.check(fn, layout="bhnd", mask="visible")
    assert (report.ok, report.mistake, report.mend) == (False, None, None)
    inputs, expected, got, _ = report.example
    assert next(iter(inputs.values())).size <= 2
    np.testing.assert_array_equal(fn(*inputs.values()), got)
    assert not np.allclose(got, expected)
    assert "smallest failing input" in str(report)
    json.dumps(report.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("code", "condition", "opposite", "mistake"),
    [
        (in_numpy.ones_are_hidden, "True means hidden", {"mask": "visible"}, "mask_inverted"),
        (in_numpy.ones_are_kept, "True means visible", {"mask": "hidden"}, "mask_inverted"),
        (in_numpy.added_mask, "is added", {"mask": "visible"}, "mask_not_minus_infinity"),
        (in_numpy.padded, "(batch, n_k)", {"mask": "hidden"}, "mask_inverted"),
        (in_numpy.stored_like_linear, "(out, in)", {"weights": "in_out"}, "weights_transposed"),
        (in_numpy.head_by_head, "(in, out)", {"weights": "out_in"}, "weights_transposed"),
        (in_numpy.tokens_before_heads, "n, heads, d)", {"layout": "bhnd"}, "heads_tokens_swapped"),
        (
            lambda x, n_heads: x.reshape(*x.shape[:2], n_heads, -1),
            "(batch, n, heads, d)",
            {"layout": "bhnd"},
            "split_without_transpose",
        ),
    ],
)
def test_a_convention_is_no_mistake_until_another_is_fixed(code, condition, opposite, mistake):
    report = headwise.check(code)
    first = str(report).splitlines()[0]
    assert "is right, if" in first
    assert condition in first
    ((name, choice),) = opposite.items()
    assert f'pass {name}="{choice}"' in text(report)
    assert headwise.check(code, **report.conventions).ok
    fixed = headwise.check(code, **opposite)
    assert (fixed.verdict, fixed.mistakes) == ("wrong", (mistake,))
    assert fixed.conventions[name] == choice


def test_a_mask_of_an_unknown_kind_is_not_called_ignored():
    report = headwise.check(masked_by(lambda s, m: s * (1 + (m == 1))), layout="bhnd")
    assert report.verdict == "unjudged"


def test_a_mask_whose_meaning_does_not_show_is_not_claimed():
    def over_heads(q, k, v, mask):
        return in_numpy.softmax(q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5 + mask * -1e9, 1) @ v

    report = headwise.check(over_heads)
    assert (report.mistakes, report.conventions["mask"]) == (("softmax_wrong_axis",), None)
    assert report.conditions == ("it is meant to take a batch",)


def test_a_scale_that_the_caller_should_pass_is_no_mistake():
    report = headwise.check(lambda q, k, v, scale=1.0: in_numpy.softmax(q @ k.T * scale) @ v)
    assert (report.verdict, report.mistakes) == ("unjudged", ())


def test_one_size_for_q_k_and_v_gets_a_note():
    assert "does not take a d_v other than d_k" in text(headwise.check(in_numpy.one_depth))
