import numpy as np
import pytest
import torch

import headwise
from headwise import Projections, ShapeError, merge_heads, split_heads


def test_a_head_owns_its_columns():
    x = np.arange(2 * 5 * 12).reshape(2, 5, 12)
    heads, folded = split_heads(x, 3), split_heads(x, 3, fold_batch=True)
    assert (heads.shape, folded.shape) == ((2, 3, 5, 4), (6, 5, 4))
    np.testing.assert_array_equal(heads[1, 2], x[1, :, 8:12])
    np.testing.assert_array_equal(folded[4], x[1, :, 4:8])
    for joined in merge_heads(heads), merge_heads(heads, 3), merge_heads(folded, 3):
        np.testing.assert_array_equal(joined, x)


def test_cross_attention_equals_a_loop_over_heads():
    p = Projections.random(10, 4, d_head=3, d_value=5, n_kv_heads=2, d_context=7, d_out=9)
    rng = np.random.default_rng(0)
    x, context = rng.standard_normal((6, 10)), rng.standard_normal((8, 7))
    heads = []
    for h in range(4):
        q = x @ np.split(p.w_q, 4, 1)[h]
        k, v = (context @ np.split(w, 2, 1)[h // 2] for w in (p.w_k, p.w_v))
        powers = np.exp(q @ k.T / 3**0.5)
        heads.append(powers / powers.sum(1, keepdims=True) @ v)
    got = headwise.multi_head_attention(x, p, context)
    np.testing.assert_allclose(got, np.hstack(heads) @ p.w_o, atol=1e-13)


def test_from_linear_equals_torchs_layer_and_passes_gradients_on():
    torch.manual_seed(0)
    theirs, x = torch.nn.MultiheadAttention(12, 3, batch_first=True), torch.randn(2, 5, 12)
    q, k, v = (torch.nn.Linear(12, 12) for _ in range(3))
    theirs.in_proj_weight.data = torch.cat([q.weight, k.weight, v.weight]).detach()
    theirs.in_proj_bias.data = torch.cat([q.bias, k.bias, v.bias]).detach()
    p = Projections.from_linear(q, k, v, theirs.out_proj, 3)
    got, expected = headwise.multi_head_attention(x, p), theirs(x, x, x)[0]
    torch.testing.assert_close(got, expected)
    (got.sum() + expected.sum()).backward()
    torch.testing.assert_close(k.weight.grad, theirs.in_proj_weight.grad[12:24])
    np.testing.assert_allclose(headwise.multi_head_attention(x.numpy(), p), got.detach(), atol=1e-6)


def test_views_of_weights_that_were_replaced_are_refused():
    linears, x = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(4)), torch.ones(5, 8)
    p = Projections.from_linear(*linears, 2)
    torch.compile(lambda x: headwise.multi_head_attention(x, p), backend="eager", fullgraph=True)(x)
    linears.double()
    with pytest.raises(ValueError, match="make the Projections again"):
        headwise.multi_head_attention(x.double(), p)


def test_the_result_follows_the_inputs_library_and_type():
    out, lse = headwise.multi_head_attention(
        torch.ones(5, 8), Projections.random(8, 2), return_lse=True
    )
    assert (out.dtype, out.shape, lse.shape) == (torch.float32, (5, 8), (2, 5))


EYE = np.eye(8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Projections.random(10, 4), r"d_model \(10\) is not divisible .*\(4\).*d_head"),
        (lambda: Projections.random(8, 4, n_kv_heads=3), "multiple of n_kv_heads"),
        (lambda: Projections.random(10**9, 10**7), "over the limit"),
        (lambda: Projections.random(4096, 1), "limit of 1024"),
        (lambda: Projections(EYE, EYE[:, :6], EYE, EYE, 4), "w_k has 6 columns"),
        (lambda: Projections(EYE, EYE, EYE, EYE[:4], 4), "w_o has 4 rows but needs 8"),
        (lambda: Projections(EYE, EYE, EYE, EYE, 4, b_v=np.ones(3)), "b_v"),
        (lambda: split_heads(EYE, 3), "not divisible"),
        (lambda: merge_heads(np.ones((5, 2, 2)), 2), "not divisible"),
        (lambda: headwise.multi_head_attention(EYE, Projections.random(4, 2)), "width 8.* 4"),
    ],
)
def test_sizes_that_do_not_fit(make, message):
    with pytest.raises(ShapeError, match=message):
        make()
