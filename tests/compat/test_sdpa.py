import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, bias, sdpa_kernel
from torch.testing import assert_close

from headwise import ShapeError
from headwise.compat import scaled_dot_product_attention as sdpa


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def torchs(*inputs, **settings):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*inputs, **settings)


@pytest.mark.parametrize("seed", range(150))
def test_outputs_and_gradients_equal_torchs(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def broadcast(shape):
        return [pick(n, n, n, 1) for n in shape][pick(0, 0, 0, 1) :]

    lead, grouped = pick((), (6,), (2, 6), (2, 6), (2, 3, 6)), pick(False, False, True)
    leads = [broadcast(lead) for _ in "qkv"]
    if grouped := grouped and bool(lead):
        leads = [lead, (*lead[:-1], pick(1, 2, 3, 6)), (*lead[:-1], pick(1, 2, 3, 6))]
    n_q, n_k, d_k = pick(1, 5, 70), pick(1, 5, 70), pick(3, 16)
    sizes = (n_q, d_k), (n_k, d_k), (n_k, pick(d_k, 5))
    leaves = [doubles(*axes, *size) for axes, size in zip(leads, sizes, strict=True)]
    settings = {"scale": pick(None, 0.3), "enable_gqa": grouped}
    scores = lead if grouped else torch.broadcast_shapes(leads[0], leads[1])
    visible = torch.rand(*broadcast(scores), pick(n_q, 1), pick(n_k, n_k, 1)) < 0.7
    learned = doubles(*visible.shape).detach().masked_fill(~visible, -torch.inf).requires_grad_()
    settings |= pick({}, {"is_causal": True}, {"attn_mask": visible}, {"attn_mask": learned})
    q, k, v = leaves
    leaves += [learned] * (settings.get("attn_mask") is learned)
    outs = [run(q, k, v, **settings) for run in (sdpa, torchs)]
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.sin().sum(), leaves) for out in outs))


def test_causal_is_top_left_and_joins_a_mask():
    q, k, v = torch.zeros(1, 1), torch.zeros(2, 1), torch.tensor([[1.0], [3.0]])
    assert sdpa(q, k, v, is_causal=True).item() == 1
    q, k, visible = doubles(2, 3, 4, 8), doubles(2, 3, 6, 8), torch.rand(4, 6) < 0.7
    expected = torchs(q, k, k, visible.tril())
    for mask in visible, visible.double().log():
        assert_close(sdpa(q, k, k, mask, is_causal=True), expected)


@pytest.mark.parametrize(("make", "diagonal"), [("upper_left", 0), ("lower_right", 2)])
def test_torchs_causal_biases(make, diagonal):
    q, k = doubles(2, 3, 4, 8), doubles(2, 3, 6, 8)
    expected = torchs(q, k, k, torch.ones(4, 6).tril(diagonal).bool())
    assert_close(sdpa(q, k, k, getattr(bias, f"causal_{make}")(4, 6)), expected)


def test_dropout_follows_torchs_seed_and_keeps_the_mean():
    q, v = torch.zeros(1, 2, 60, 4), torch.eye(60).expand(1, 2, 60, 60)
    runs = []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        runs.append(sdpa(q, q, v, dropout_p=0.25))
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
    assert_close(runs[0].unique(), torch.tensor([0, 1 / 45]))
    assert abs(runs[0].sum(-1).mean() - 1) < 0.03


def test_empty_axes_and_mixed_types_equal_torchs():
    for q_shape, k_shape in [((2, 3, 4, 8), (2, 3, 0, 8)), ((0, 3, 4, 8), (0, 3, 5, 8))]:
        q, k = doubles(*q_shape), doubles(*k_shape)
        assert_close(sdpa(q, k, k), torchs(q, k, k))
    x, mask = torch.randn(2, 3, 4, 8), torch.randn(4, 4)
    half = x.bfloat16()
    assert_close(sdpa(half, half, half, mask), torchs(half, half, half, mask))
    with torch.autocast("cpu", torch.float16):
        assert_close(sdpa(x, x, x), torchs(x, x, x))


@pytest.mark.filterwarnings("ignore:.*nested tensors.*")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(layout):
    parts = [doubles(3, 2, 4), doubles(5, 2, 4)]
    x = torch.nested.as_nested_tensor(parts, layout=layout).transpose(1, 2)
    outs = (sdpa(x, x, x, is_causal=True) + x).unbind()
    heads = [part.transpose(0, 1) for part in parts]
    expected = [torchs(h, h, h, is_causal=True) + h for h in heads]
    assert_close(list(outs), expected)
    losses = (sum(out.sin().sum() for out in found) for found in (outs, expected))
    assert_close(*(torch.autograd.grad(loss, parts) for loss in losses))


def test_compiles_whole_with_dynamic_shapes():
    compiled = torch.compile(sdpa, fullgraph=True, dynamic=True, backend="aot_eager")
    q, k, v = doubles(2, 6, 5, 8), doubles(2, 3, 7, 8), doubles(2, 3, 7, 8)
    mask = torch.rand(6, 5, 7) < 0.8
    got = compiled(q, k, v, mask, is_causal=True, enable_gqa=True)
    assert_close(got, torchs(q, k, v, mask.tril(), enable_gqa=True))


def test_bad_input_is_refused():
    q, k = torch.ones(2, 4, 3, 8), torch.ones(2, 2, 3, 8)
    with pytest.raises(ShapeError, match="enable_gqa"):
        sdpa(q, k, k)
    with pytest.raises(TypeError, match="True = visible"):
        sdpa(q, q, q, torch.ones(3, 3).long())
    with pytest.raises(ShapeError, match="heads axis"):
        sdpa(q, q, q, torch.ones(2, 3, 3).bool())
    with pytest.raises(TypeError, match="NumPy"):
        sdpa(q.numpy(), q, q)
