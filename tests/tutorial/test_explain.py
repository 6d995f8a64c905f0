"""`headwise.explain`: the steps' values against arithmetic written out here."""

import json

import numpy as np
import pytest
import torch

import headwise
from headwise import Projections, masks

STEPS = (
    "x q k v q_heads k_heads v_heads scores scaled masked weights z_heads concat output".split()  # noqa: SIM905
)
rng = np.random.default_rng(0)


def test_every_step_of_grouped_cross_attention():
    p = Projections.random(9, 4, d_head=3, d_value=6, n_kv_heads=2, d_context=8, d_out=10)
    x, context = rng.standard_normal((2, 5, 9)), rng.standard_normal((2, 7, 8))
    trace = headwise.explain(x, p, context, mask=masks.lengths([7, 4]))

    q, k, v = x @ p.w_q, context @ p.w_k, context @ p.w_v
    for head in range(4):
        shared = head // 2
        own_q, own_k = q[..., 3 * head :][..., :3], k[..., 3 * shared :][..., :3]
        own_v = v[..., 6 * shared :][..., :6]
        scores = own_q @ own_k.swapaxes(1, 2)  # those of hidden keys too
        masked = scores / 3**0.5
        masked[1, :, 4:] = -np.inf
        weights = np.exp(masked) / np.exp(masked).sum(-1, keepdims=True)
        wanted = {"scores": scores, "scaled": scores / 3**0.5, "masked": masked}
        wanted |= {"q_heads": own_q, "weights": weights, "z_heads": weights @ own_v}
        for name, values in wanted.items():
            np.testing.assert_allclose(trace[name].values[:, head], values, atol=1e-12)
        joined = trace["concat"].values[..., 6 * head :][..., :6]
        np.testing.assert_allclose(joined, weights @ own_v, atol=1e-12)
    np.testing.assert_allclose(trace["output"].values, trace["concat"].values @ p.w_o)
    assert trace["v_heads"].axes == ("batch", "kv_heads", "n_k", "d_v")
    assert trace["v_heads"].shape == (2, 2, 7, 6)
    assert trace.costs.parameters == 9 * 12 + 8 * 6 + 8 * 12 + 24 * 10
    assert trace.costs.attention_operations == 2 * 4 * 5 * 7 * (3 + 6)
    assert trace.costs.cache == k.size + v.size


def test_the_steps_come_in_order():
    p = Projections.random(6, 2)
    assert [step.name for step in headwise.explain(np.ones((3, 6)), p)] == STEPS
    trace = headwise.explain("b a b", p)
    assert [step.name for step in trace.steps] == ["tokens", "ids", *STEPS]
    assert trace["ids"].values.tolist() == [2, 1, 2]
    assert all(len(step.axes) == len(step.shape) and step.sentence for step in trace)
    with pytest.raises(KeyError, match="scores, scaled"):
        trace["logits"]


@pytest.mark.parametrize(
    ("options", "extra"),
    [
        ({"mask": masks.window(1, 0), "scale": 0.2}, []),
        ({"softcap": 0.5, "alibi": [0.5, 0.25], "sinks": [0.0, 1.0]}, ["capped", "biased"]),
        ({"bias": np.where(np.eye(5) > 0, -np.inf, 0.3)}, ["biased"]),
        ({"dropout": 0.5, "seed": 3}, ["dropped"]),
        ({"mask": masks.causal(), "offset": -2}, []),
    ],
)
def test_options_reach_the_output_and_every_view(options, extra):
    p, x = Projections.random(6, 2), rng.standard_normal((5, 6))
    trace = headwise.explain(x, p, **options)
    wanted = headwise.multi_head_attention(x, p, backend="reference", **options)
    np.testing.assert_allclose(trace["output"].values, wanted, atol=1e-12)
    assert [step.name for step in trace if step.name not in STEPS] == extra
    for text in str(trace), trace.why("all"), trace.follow(0, 1), trace.follow(4):
        assert "nan" not in text
        assert max(map(len, text.splitlines())) <= 80


def test_tensors_are_copied_so_that_training_leaves_the_trace_alone():
    linears = [torch.nn.Linear(6, 6) for _ in "qkvo"]
    p, x = Projections.from_linear(*linears, 2), torch.randn(1, 3, 6)
    trace, wanted = (
        headwise.explain(x, p),
        headwise.multi_head_attention(x.double(), p, backend="reference"),
    )
    np.testing.assert_allclose(trace["output"].values, wanted.detach(), atol=1e-12)
    before = str(trace)
    torch.nn.init.zeros_(linears[0].weight)
    assert str(trace) == before
    assert "+ b_q" in before


@pytest.mark.filterwarnings("error")
def test_nan_is_shown_and_not_raised():
    x = np.ones((3, 6))
    x[1, 0] = np.nan
    trace = headwise.explain(x, Projections.random(6, 2))
    assert "nan" in str(trace)
    assert "nan" in trace.follow(1)
    assert (
        json.loads(json.dumps(trace.to_dict(), allow_nan=False))["steps"][0]["values"][1][0] is None
    )


def test_a_wrong_kernel_is_noticed(monkeypatch):
    right = headwise.functional.attention
    monkeypatch.setattr(headwise.functional, "attention", lambda *a, **k: right(*a, **k) + 1e-3)
    with pytest.raises(RuntimeError, match="fused kernel differs"):
        headwise.explain("a b", Projections.random(6, 2))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones(6), {}, "tokens, width"),
        (np.ones((0, 6)), {}, "non-empty"),
        (np.ones((3, 7)), {}, "w_q takes 6"),
        (" ", {}, "is empty"),
        (np.broadcast_to(1.0, (10**6, 6)), {}, "over the limit"),
        (np.ones((3, 6)), {"max_bytes": 100}, "over the limit"),
        (np.ones((2, 3, 6)), {"context": np.ones((3, 3, 6))}, "batch axes"),
        (np.ones((3, 6)), {"causal": True}, "unknown option 'causal'"),
    ],
)
def test_bad_input(x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        headwise.explain(x, Projections.random(6, 2), **options)
