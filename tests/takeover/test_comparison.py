"""`compare`. No time is asserted."""

import math
import pickle

import numpy as np
import pytest
import torch
from takeover.blocks.tiny_families import text, tiny

import headwise
from headwise.takeover import comparison


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("headwise.core.timing.SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr(comparison, "_PAIRS", 1)


@torch.no_grad()
def one_pass(model):
    return model(**text((5, 3)))


def state(model):
    return [type(x) for x in model.modules()], model.config._attn_implementation


@pytest.mark.parametrize("start", ["plain", "accelerated", "unpadded", "named"])
def test_it_runs_both_ways_and_leaves_the_model_as_it_was(start):
    import headwise.compat.transformers

    model = tiny("bert", **({"attn_implementation": "headwise"} if start == "named" else {}))
    if start in ("accelerated", "unpadded"):
        headwise.accelerate(model, unpad=start == "unpadded")
    before, backends = state(model), set()
    report = headwise.compare(
        model, lambda m: backends.add(m.config._attn_implementation) or one_pass(m)
    )
    assert state(model) == before and backends == {"sdpa", "headwise"}
    assert report.speedup > 0 and (report.difference < 1e-4) == (start != "unpadded")
    assert ("2 blocks ran whole" in str(report)) == (start != "named")
    assert "both sides" not in str(report) and pickle.loads(pickle.dumps(report)) == report


def test_it_says_why_a_block_did_not_run_whole():
    report = headwise.compare(tiny("bert"), lambda model: model(**text()))
    assert "2 blocks did not run whole: gradients are on" in str(report)
    assert "2 attention calls ran on headwise" in str(report)
    with headwise.install():
        assert "on both sides" in str(headwise.compare(tiny("bert"), one_pass))


def test_sampling_draws_the_same_tokens_on_both_sides():
    def sample(model):
        return model.generate(**text((5,)), do_sample=True, max_new_tokens=5)

    assert headwise.compare(tiny("llama"), sample).difference == 0


@pytest.mark.parametrize(
    ("without", "with_", "difference"),
    [
        ({"a": [1.0, torch.tensor([2, 3])]}, {"a": [1.5, torch.tensor([2, 5])]}, 2),
        (np.array([np.nan, np.inf]), np.array([np.nan, np.inf]), 0),
        (np.array([1.0]), np.array([np.nan]), math.inf),
        ("a", "b", math.inf),
        (torch.ones(2), torch.ones(3), math.inf),
        (None, None, math.nan),
    ],
)
def test_the_difference(without, with_, difference):
    layer = torch.nn.MultiheadAttention(4, 1)
    report = headwise.compare(
        layer, lambda m: without if type(m) is torch.nn.MultiheadAttention else with_
    )
    np.testing.assert_equal(report.difference, difference)


def test_an_error_leaves_the_model_as_it_was():
    model = headwise.accelerate(tiny("bert"))
    before = state(model)
    with pytest.raises(ZeroDivisionError):
        headwise.compare(model, lambda _: 1 / 0)
    with pytest.raises(TypeError, match="function of the model"):
        headwise.compare(model, text())
    assert state(model) == before
