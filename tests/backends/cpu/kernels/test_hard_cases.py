"""Small inputs that attention libraries get wrong, at sizes on both sides of a tile."""

import numpy as np
import pytest
import torch

import headwise
from headwise import masks

NAN = float("nan")
SIZES = pytest.mark.parametrize(("n_q", "pairs"), [(1, 1), (3, 49), (67, 1), (67, 49), (2, 1000)])


def run(q, k, v, n_q, pairs, **options):
    """One query repeated, against a pair of keys repeated. Gives out, dq, dk, dv."""
    inputs = [torch.tensor(x)[:, None].requires_grad_() for x in (q * n_q, k * pairs, v * pairs)]
    options = {name: torch.tensor(x * pairs) for name, x in options.items()}
    out = headwise.attention(*inputs, scale=1.0, **options)
    return out, *torch.autograd.grad(out.sum(), inputs)


@SIZES
@pytest.mark.parametrize("query", [0.0, NAN, torch.inf])
@pytest.mark.parametrize("hidden", [{"mask": [False] * 2}, {"bias": [-torch.inf] * 2}], ids=str)
def test_a_row_with_no_visible_key_gives_zeros(width, n_q, pairs, query, hidden):
    for result in run([query], [0.0, 0.0], [1.0, 3.0], n_q, pairs, **hidden):
        assert (result == 0).all()


@SIZES
@pytest.mark.parametrize("rubbish", [NAN, torch.inf, 3e38])
@pytest.mark.parametrize("hidden", [{"mask": [True, False]}, {"bias": [0, -torch.inf]}], ids=str)
def test_rubbish_behind_the_mask_has_no_effect(width, n_q, pairs, rubbish, hidden):
    dirty = run([1.0], [0.0, rubbish], [1.0, rubbish], n_q, pairs, **hidden)
    clean = run([1.0], [0.0, 0.0], [1.0, 0.0], n_q, pairs, **hidden)
    torch.testing.assert_close(dirty, clean, rtol=0, atol=0)
    torch.testing.assert_close(dirty[0], torch.ones(n_q, 1))


@SIZES
def test_nan_is_not_swallowed(width, n_q, pairs):
    assert run([NAN], [1.0, 1.0], [1.0, 3.0], n_q, pairs)[0].isnan().all()
    assert run([1.0], [1.0, NAN], [1.0, 3.0], n_q, pairs)[0].isnan().all()
    assert run([1.0], [200.0, 1.0], [1.0, NAN], n_q, pairs, bias=[0.0, 1.0])[0].isnan().all()


@SIZES
@pytest.mark.parametrize("huge", [-1e9, torch.finfo(torch.float32).min])
def test_a_huge_finite_bias_hides_nothing(width, n_q, pairs, huge):
    out, _, _, dv = run([0.0], [0.0, 0.0], [1.0, 3.0], n_q, pairs, bias=[huge, huge])
    torch.testing.assert_close(out, torch.full_like(out, 2))
    torch.testing.assert_close(dv, torch.full_like(dv, n_q / (2 * pairs)))


def test_a_float64_bias_past_float32s_range_is_still_finite():
    q, k, v = torch.zeros(1, 1), torch.zeros(64, 1), torch.ones(64, 1)
    assert headwise.attention(q, k, v, bias=torch.full((64,), -1e300, dtype=torch.float64)) == 1


def test_the_last_query_stands_on_the_last_key():
    q, k, v = [[0.0]], [[0.0], [0.0]], [[1.0], [3.0]]
    assert headwise.attention(q, k, v, mask=masks.causal()) == 2
    assert headwise.attention(q, k, v, mask=masks.causal(), offset=0) == 1


@pytest.mark.parametrize("n", [3, 100])
@pytest.mark.parametrize("sinks", [None, [0.5]])
def test_an_empty_row_among_others_spoils_nothing(width, n, sinks):
    q, k, v = torch.randn(3, n, 8, generator=torch.Generator().manual_seed(0))
    q[1] = NAN
    inputs = [x.requires_grad_() for x in (q, k, v)]
    mask = (torch.arange(n) != 1)[:, None] & masks.causal()
    out, lse = headwise.attention(*inputs, mask=mask, sinks=sinks, softcap=3.0, return_lse=True)
    gradients = torch.autograd.grad(out.sum(), inputs)
    assert all(x.isfinite().all() for x in (out, *gradients))
    assert (out[1] == 0).all() and (gradients[0][1] == 0).all()
    assert lse[1] == (0.5 if sinks else -torch.inf)


@pytest.mark.parametrize(
    ("batch", "heads", "n_q", "n_k", "d_k", "d_v"),
    [tuple(0 if axis == empty else size for axis, size in enumerate((2, 2, n, 40, 4, 4)))
     for empty in range(6) for n in (1, 20)],
)  # fmt: skip
def test_empty_axes(batch, heads, n_q, n_k, d_k, d_v):
    shapes = (n_q, d_k), (n_k, d_k), (n_k, d_v), (n_q, n_k)
    inputs = [torch.rand(batch, heads, *shape, requires_grad=True) for shape in shapes]

    def results(backend):
        options = {"mask": masks.causal(), "return_lse": True, "backend": backend}
        out, lse = headwise.attention(*inputs[:3], bias=inputs[3], **options)
        return out, lse, *torch.autograd.grad(out.sum(), inputs)

    torch.testing.assert_close(results("cpu"), results("reference"))
    s = headwise.summarize(*inputs[:2], top_k=2, grid=(2, 2))
    assert s.received.shape == (batch, heads, n_k)


@pytest.mark.parametrize("n_q", [1, 4, 17])
@pytest.mark.parametrize("spread", [30, 1e4])
def test_weights_in_backward_sum_to_one_however_large_the_scores(width, n_q, spread):
    q, k, v = torch.randn(3, 4, 50, 64, generator=torch.Generator().manual_seed(0))
    headwise.attention(q[:, :n_q] * spread, k * spread, v.requires_grad_()).sum().backward()
    torch.testing.assert_close(v.grad.sum(1), torch.full((4, 64), float(n_q)))


def test_distances_are_exact_for_rows_far_apart():
    q, k = torch.zeros(1, 1).expand(2**25 + 2, 1), torch.zeros(4, 1)
    options = {"rows": [-1, 0], "offset": 0}
    assert headwise.summarize(q, k, **options).distance[1] == 1.5
    weights = headwise.weights(q, k, alibi=[1.0], **options)
    torch.testing.assert_close(weights[1], (-torch.arange(4.0)).softmax(0))


@pytest.mark.parametrize("name", ["offset", "bias", "alibi", "sinks", "mask", "combined"])
def test_changing_a_numpy_option_before_backward_changes_nothing(name):
    def gradient(change):
        given = {"offset": np.array([0]), "bias": np.arange(6.0), "mask": np.arange(6) > 1}
        given |= {"alibi": np.ones(1), "sinks": np.ones(1), "combined": np.arange(6) != 3}
        options = {**given, "mask": masks.causal() & given["combined"]}
        del options["combined"]
        if name == "mask":
            options["mask"] = given["mask"]
        x = torch.linspace(-1, 1, 12).reshape(6, 2).requires_grad_()
        out = headwise.attention(x, x, x, **options)
        if change:
            given[name][...] = 3
        return torch.autograd.grad(out.sum(), x)

    torch.testing.assert_close(gradient(True), gradient(False), rtol=0, atol=0)
