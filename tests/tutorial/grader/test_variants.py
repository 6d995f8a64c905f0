"""Each known mistake is named, and only when it gives the same numbers."""

from pathlib import Path

import numpy as np
import pytest
import torch
from tutorial.grader.faults import attention_with, layer_with

import headwise
from headwise.tutorial.grader.exercises import ExerciseSizes, Task
from headwise.tutorial.grader.mistakes import MISTAKES
from headwise.tutorial.grader.variants import Assumptions, compute


def test_the_right_answers_are_the_references():
    sizes = ExerciseSizes(n_k=7, d_v=6)
    e = Task().make(sizes, "random")
    expected = headwise.attention(e.q, e.k, e.v, mask=e.mask, backend="reference")
    np.testing.assert_allclose(compute(e, Assumptions())[0], expected, atol=1e-12)
    e = Task(1, True, "qkvo").make(ExerciseSizes())
    p = headwise.Projections(e.weights.q, e.weights.k, e.weights.v, e.weights.o, e.weights.heads)
    expected = headwise.multi_head_attention(
        e.q, p, mask=headwise.masks.causal(), backend="reference"
    )
    np.testing.assert_allclose(compute(e, Assumptions("always"))[0], expected, atol=1e-12)


IN_ATTENTION = {
    "queries": "softmax_wrong_axis",
    "axis 1": "softmax_wrong_axis",
    "naive": "softmax_overflow",
    "unscaled": "no_scale",
    "d_model": "scale_by_d_model",
    "d_k": "wrong_scale",
    "swap": "keys_values_swapped",
    "inverted": "mask_inverted",
    "after": "mask_after_softmax",
    "ahead": "mask_off_by_one",
    "rolled": "mask_off_by_one",
    "times": "mask_not_minus_infinity",
    "ignored": "mask_ignored",
}


IN_LAYER = {
    "split": "split_without_transpose",
    "merge": "merge_without_transpose",
    "sliced": "input_sliced",
    "no w_o": "no_output_projection",
    **IN_ATTENTION,
}


@pytest.mark.parametrize(
    ("make", "fault", "name"),
    [(attention_with, *item) for item in IN_ATTENTION.items()]
    + [(layer_with, *item) for item in IN_LAYER.items()],
)
def test_names_each_mistake(make, fault, name):
    report = headwise.check(make(fault), mask="visible")
    assert (report.ok, report.verdict) == (False, "wrong")
    assert report.mistakes == (name,)
    assert report.mend.split()[0] in str(report)


def test_names_two_mistakes_made_together():
    both = headwise.check(layer_with("split", "merge"))
    assert both.mistakes == ("split_without_transpose", "merge_without_transpose")
    assert headwise.check(attention_with("unscaled", "naive")).mistakes == (
        "no_scale",
        "softmax_overflow",
    )


def test_names_mistakes_in_torch():
    def inverted(q, k, v, mask):
        s = q @ k.mT / q.shape[-1] ** 0.5
        return torch.softmax(s.masked_fill(mask, -torch.inf), -1) @ v

    def overflowing(q, k, v):
        e = torch.exp(q @ k.mT / q.shape[-1] ** 0.5)
        return e / e.sum(-1, keepdim=True) @ v

    assert headwise.check(inverted, mask="visible").mistakes == ("mask_inverted",)
    assert headwise.check(overflowing, library="torch").mistakes == ("softmax_overflow",)


def test_the_page_lists_every_mistake():
    page = (Path(__file__).parents[3] / "docs" / "check.md").read_text("utf-8")
    assert [name for name in MISTAKES if f"`{name}`" not in page] == []
