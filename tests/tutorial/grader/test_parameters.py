"""Which parameter gets what."""

import numpy as np
import pytest
from tutorial.grader.faults import attention_with, layer_with, softmax, text
from tutorial.grader.styles import in_numpy, torch_functions, torch_modules

import headwise


def plain(q, k, v, divisor, mask=None):
    s = q @ k.swapaxes(-1, -2) / divisor
    return softmax(s if mask is None else np.where(mask, s, -np.inf)) @ v


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda q, k, v, d_k: plain(q, k, v, d_k**0.5), None),
        (lambda q, k, v, d_k: plain(q, k, v, d_k), "wrong_scale"),
        (lambda q, k, v, d_k, mask: plain(q, k, v, d_k**0.5, mask), None),
        (lambda q, k, v, m=None, *, head_dim=64: plain(q, k, v, head_dim**0.5, m), None),
        (lambda values, keys, query, mask: attention_with()(query, keys, values, mask), None),
        (lambda x, num_heads, wq, wk, wv, wo: layer_with()(x, wq, wk, wv, wo, num_heads), None),
        (lambda x, a, b, c, o, d_k: layer_with()(x, a, b, c, o, len(a) // d_k), None),
        (lambda x, a, b, c, o, h, d_k: layer_with()(x, a, b, c, o[: h * d_k], h), None),
        (lambda x, a, b, c, o, d_model, h: layer_with()(x, a, b, c, o[:d_model], h), None),
    ],
)
def test_parameters_get_what_their_names_ask_for(fn, name):
    report = headwise.check(fn)
    assert (report.ok, report.mistake) == (name is None, name)


@pytest.mark.parametrize(
    "code",
    [
        lambda q, k, v, name=None: in_numpy.ones_are_kept(q, k, v),
        lambda q, k, v, mask=None, return_mask=False, mask_id=0: in_numpy.ones_are_kept(
            q, k, v, mask
        ),
    ],
)
def test_a_parameter_that_is_no_mask_may_be_ignored(code):
    assert headwise.check(code).ok


class Rotating(torch_modules.FourLinears):
    def forward(self, x, start_pos, freqs):
        raise AssertionError("it was called")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (Rotating, "no value for start_pos and freqs. It does not model RoPE"),
        (lambda x, start_pos, freqs: 1 / 0, "no value for start_pos and freqs"),
        (lambda x, freqs_cis: 1 / 0, "no value for freqs_cis"),
        (lambda q, k, v, cos, sin: 1 / 0, "no value for cos and sin"),
        (lambda q, k, v, scale: 1 / 0, "no value for scale. Give it a default."),
    ],
)
def test_other_arguments_are_not_taken_for_keys_or_masks(code, reason):
    report = headwise.check(code)
    assert report.verdict == "unjudged"
    assert reason in text(report)


def broken_rope(q, k, v, mask=None, positions=None, window=0, return_weights=False):
    if positions is not None:
        q = q * positions
    return attention_with()(q, k, v, mask)


class OptionalRope(torch_modules.FourLinears):
    def __init__(self, d_model, num_heads, use_rope=False, device=None, qkv_bias=False):
        super().__init__(d_model, num_heads)

    def forward(self, x, rope=None):
        return super().forward(x, x, x)


@pytest.mark.parametrize(
    ("code", "unchecked"),
    [
        (broken_rope, ("positions", "window")),
        (lambda q, k, v, rope=None: attention_with()(rope(q) if rope else q, k, v), ("rope",)),
        (
            lambda q, k, v, mask=None, mem=None, mem_mask=None: attention_with()(q, k, v, mask),
            ("mem", "mem_mask"),
        ),
        (OptionalRope, ("rope", "use_rope")),
        (torch_modules.FourLinears(12, 1), ("more than one head",)),
        (torch_functions.zero_is_hidden, ()),
    ],
)
def test_the_first_line_says_what_was_never_run(code, unchecked):
    report = headwise.check(code)
    assert (report.verdict, report.unchecked) == ("right", unchecked)
    assert report.to_dict()["unchecked"] == list(unchecked)
    first = str(report).splitlines()[0]
    assert first.endswith(f"never run with {' or '.join(unchecked)}.") == bool(unchecked)
