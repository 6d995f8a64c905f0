"""Models that are traced on a short input, and run on a long one."""

import pytest
import torch
from takeover.transformers.pairs import assert_near, text, tiny
from torch.export import Dim

import headwise
from headwise.takeover.transformers.forward import attention_forward
from headwise.takeover.transformers.lazy_mask import make_mask

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, real):
        return self.model(input_ids=ids, attention_mask=real, use_cache=False)[0]


def jit(model, example):
    return torch.jit.trace(model, example, check_trace=False)


def export(model, example):
    return torch.export.export(model, example, dynamic_shapes=[{1: Dim.DYNAMIC}] * 2).module()


@pytest.mark.parametrize("trace", [jit, export])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("mistral", {"sliding_window": 10}), ("modernbert", {"local_attention": 20}), ("falcon", {})],
)
@torch.no_grad()
def test_windows_and_padding_that_hid_nothing_from_the_example(name, sizes, trace):
    model = Logits(tiny(name, **sizes))
    (short, real), long = text(tokens=8).values(), text(tokens=300).values()
    expected = model(*long)
    traced = trace(headwise.accelerate(model), (short, torch.ones_like(real)))
    assert_near(traced(*long), expected)


@pytest.mark.parametrize(("traced_on", "run_on"), [(1, 4), (4, 1)])
def test_causality_without_a_mask_follows_the_number_of_queries(traced_on, run_on):
    def run(q, k):
        return attention_forward(torch.nn.Module(), q, k, k, is_causal=True)[0]

    q, k = torch.randn(2, 1, 2, 6, 4)
    traced = jit(run, (q[:, :, :traced_on], k))
    assert_near(traced(q[:, :, :run_on], k), run(q[:, :, :run_on], k))


def test_a_slice_that_took_in_all_of_the_examples_mask():
    def run(x):
        mask = make_mask(1, x.shape[2], x.shape[2])[:, :, -2:]
        return attention_forward(torch.nn.Module(), x[:, :, -2:], x, x, mask)[0]

    x = torch.randn(1, 2, 6, 4)
    assert_near(jit(run, (x[:, :, :2],))(x), run(x))
