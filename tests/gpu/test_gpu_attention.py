"""The Triton kernels against the float64 reference."""

import os

import numpy as np
import pytest
import torch
from cases import Case, cases, check_backward, check_forward, laid_out, textbook
from gpu.placed import moved
from hypothesis import given, settings

from headwise import masks
from headwise.backends import triton as backend
from headwise.backends.triton import device, tiles
from headwise.core import dropout, problem
from headwise.core.arrays import Space
from headwise.core.options import Options

TYPES = (torch.float32, torch.float16) + (() if device.INTERPRETED else (torch.bfloat16,))
EXAMPLES = int(os.environ.get("HEADWISE_GPU_EXAMPLES", 20))
NAN = torch.nan


def inputs(heads, kv_heads, n_q, n_k, d_k=8, d_v=8, lead=(), dtype=torch.float32):
    rng = np.random.default_rng(0)
    shapes = (heads, n_q, d_k), (kv_heads, n_k, d_k), (kv_heads, n_k, d_v)
    return [laid_out(rng, (*lead, *shape), dtype, "tokens first") for shape in shapes]


def check(attention, q, k, v, **options):
    check_forward(Case(q, k, v, options), attention, cached=False)
    check_backward(Case(q, k, v, options), attention)


def with_gradients(attention, q, k, v, d_out=None, **options):
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = attention(*leaves, **options)
    return out, *torch.autograd.grad(out, leaves, torch.ones_like(out) if d_out is None else d_out)


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def lowered(q, k, v, on, **options):
    q, k, v = (x.to(on) for x in (q, k, v))
    return problem.build(q, k, v, Options(**moved(options, on)), Space(q.device))


def is_affordable(case):
    """The interpreter takes its time for each tile of each head."""
    return not device.INTERPRETED or case.q.shape[:-2].numel() <= 4


@settings(max_examples=EXAMPLES)
@given(case=cases(dtypes=TYPES, lengths=(1, 3, 16, 17, 33, 50)).filter(is_affordable))
def test_random_calls_meet_the_accuracy_rule(attention, small_tiles, case):
    check(attention, case.q, case.k, case.v, **case.options)


@pytest.mark.parametrize(("d_k", "d_v", "n"), [(64, 64, 260), (97, 128, 140), (256, 255, 70)])
@pytest.mark.parametrize("capability", [80, 90])
def test_the_real_tile_sizes(attention, monkeypatch, capability, d_k, d_v, n):
    if device.INTERPRETED:
        monkeypatch.setattr(device, "chip_of", lambda _: device.Chip(capability, 1))
    check(attention, *inputs(1, 1, n, n, d_k, d_v, dtype=TYPES[-1]), mask=masks.causal())


def test_every_option_at_once(attention, small_tiles):
    generator = torch.Generator().manual_seed(0)
    ids, shown = torch.arange(50) % 3, torch.rand(35, 50, generator=generator) < 0.5
    check(
        attention,
        *inputs(2, 1, 35, 50, d_k=5, d_v=20),
        mask=(masks.causal() & masks.documents(ids)) | (masks.prefix(9) & shown),
        offset=torch.tensor([7]),
        bias=torch.randn(35, 50, generator=generator).masked_fill(shown.roll(1), -torch.inf),
        scale=0.7,
        softcap=3.0,
        alibi=torch.tensor([0.1, 0.02]),
        sinks=torch.tensor([-1.0, 2.0]),
        dropout=0.3,
        seed=2**64 - 1,
    )


def test_a_union_of_many_terms(attention):
    mask = masks.prefix(2)
    for length in 7, 14, 21, 28:
        mask |= masks.packed([0, length], [0, 35 - length])
    check(attention, *inputs(1, 1, 30, 35, dtype=TYPES[-1]), mask=mask)


@pytest.mark.parametrize(("heads", "n_q"), [(3, 1), (3, 13), (1, 2)])
def test_decoding_splits_the_keys_and_packs_a_group(attention, small_tiles, heads, n_q):
    lengths = torch.tensor([100, 0])
    options = {
        "mask": masks.lengths(lengths) & masks.window(70, 0),
        "offset": lengths - n_q,
        "alibi": torch.linspace(0.01, 0.1, heads),
        "sinks": torch.linspace(-1, 1, heads),
        "bias": torch.linspace(-1, 1, heads * 120).view(heads, 1, 120),
        "dropout": 0.2,
        "seed": 5,
    }
    check_forward(Case(*inputs(heads, 1, n_q, 120, lead=(2,)), options), attention, cached=False)


@pytest.mark.parametrize("shape", [(2, 1, 20, 35), (2, 20, 35), (2, 1, 1, 35), (20, 1), ()])
def test_the_bias_gradient_is_summed_over_its_broadcast_axes(attention, shape):
    bias = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    options = {"bias": bias, "sinks": torch.zeros(2)}  # with no sink, a row's sum would be 0
    check_backward(Case(*inputs(2, 1, 20, 35, lead=(2,)), options), attention)


def test_leading_axes_broadcast_separately_for_each_input(attention):
    leads = (2, 1, 1, 1, 1, 1, 1, 1), (1, 2, 1), (2,)
    q, k, v = (inputs(1, 1, 3, 5, lead=lead)[i] for i, lead in enumerate(leads))
    check(attention, q, k, v, mask=masks.lengths([2, 4]), dropout=0.5, seed=1)


@pytest.mark.parametrize("axis", ["batch", "heads", "n_q", "n_k", "d_k", "d_v"])
def test_an_empty_axis(attention, axis):
    batch, heads, n_q, n_k, d_k, d_v = (
        {"batch": 1, "heads": 1, "n_q": 17, "n_k": 3, "d_k": 4, "d_v": 4} | {axis: 0}
    ).values()
    q, k, v = inputs(heads, heads, n_q, n_k, d_k, d_v, lead=(batch,))
    options = {"mask": masks.causal(), "bias": torch.zeros(n_q, n_k, requires_grad=True)}
    exact = with_gradients(lambda *x, **o: textbook(*x, **o).out.float(), q, k, v, **options)
    torch.testing.assert_close(with_gradients(attention, q, k, v, **options), exact)


def test_offsets_past_32_bits(attention, kernel_device):
    step = 2**30 + 16
    memory = torch.empty(2 * step + 64, dtype=torch.float16, device=kernel_device)
    q, k, v = inputs(3, 3, 3, 3, dtype=torch.float16)
    far_heads = memory.as_strided(q.shape, (step, 8, 1)).copy_(q)
    far_tokens = memory.as_strided(k.shape, (8, step, 1), 32).copy_(k)
    assert torch.equal(attention(far_heads, far_tokens, v), attention(q, k, v))


def test_dropout_has_the_shared_pattern_in_any_slice(kernel_device):
    zeros, identity = torch.zeros(2, 2, 32, 1), torch.eye(32).expand(2, 32, 32)
    call = lowered(zeros, zeros, identity, kernel_device, dropout=0.4, seed=2**63 + 9)
    origin = 2**31 - 40, 77
    out, _ = backend.forward(call._replace(origin=origin))
    assert np.array_equal(out.cpu() != 0, dropout.kept(2**63 + 9, 0.4, (2, 2, 32, 32), origin))


def test_a_long_flat_row_keeps_its_digits(attention, monkeypatch):
    monkeypatch.setattr(tiles, "choose", lambda *_: tiles.Tiles(16, 16, 4, 1))
    monkeypatch.setattr(device, "chip_of", lambda _: device.Chip(80, 0))  # do not split the keys
    v = torch.full((2048, 1), 2.0**-28)  # each tile adds half a unit in the last place of 1
    v[0] = 1
    out = attention(column(0), v * 0, v)
    torch.testing.assert_close(out[0], v.double().mean(0).float(), rtol=2**-22, atol=0)


def test_an_infinite_value_stays_infinite(attention, small_tiles):
    v = torch.ones(40, 1).index_fill(0, torch.tensor(0), torch.inf)
    assert (attention(torch.zeros(40, 1), torch.zeros(40, 1), v) == torch.inf).all()


@pytest.mark.parametrize("n_q", [2, 40])
@pytest.mark.parametrize("way", ["spans", "array", "bias"])
def test_what_takes_no_part_has_no_effect(attention, small_tiles, way, n_q):
    mask = masks.packed([0, n_q - 1], [0, 35])  # the last query, and keys from 35 on, are left out
    shown = torch.from_numpy(mask.to_array(n_q, 50))
    options = {
        "spans": {"mask": mask},
        "array": {"mask": shown},
        "bias": {"bias": torch.zeros(n_q, 50).masked_fill(~shown, -torch.inf)},
    }[way] | {"softcap": 5.0, "sinks": torch.ones(1)}
    q, k, v = inputs(1, 1, n_q, 50)
    d_out = torch.ones(1, n_q, 8)
    clean = with_gradients(attention, q, k, v, d_out, **options)
    q[:, -1], d_out[:, -1], k[:, 35:], v[:, 35:40], v[:, 40:] = NAN, NAN, NAN, NAN, torch.inf
    assert all(map(torch.equal, with_gradients(attention, q, k, v, d_out, **options), clean))


def test_a_neighbours_nan_leaves_zeros_where_nothing_is_seen(attention):
    mask = torch.tensor([[True, False], [False, False]])
    spoilt = column(NAN, 1)
    for x in with_gradients(attention, spoilt, spoilt, spoilt, mask=mask):
        assert x[0].isnan() and x[1] == 0


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # the interpreter's tl.max
@pytest.mark.parametrize("n_k", [2, 70])
def test_nan_in_a_query_or_a_visible_key_reaches_the_output(attention, small_tiles, n_k):
    ones = torch.ones(n_k, 1)
    for q, k in (column(NAN), ones), (column(1), ones.index_fill(0, torch.tensor(1), NAN)):
        assert all(x.isnan().all() for x in attention(q, k, ones, return_lse=True))


def test_a_row_with_no_visible_key(attention):
    hidden = torch.tensor([False, False])
    call = column(0), column(0, 0), column(1, 3)
    assert not any(x.any() for x in with_gradients(attention, *call, mask=hidden))
    assert attention(*call, mask=hidden, return_lse=True)[1] == -torch.inf
    assert attention(*call, mask=hidden, sinks=torch.tensor([2.0]), return_lse=True)[1] == 2


@pytest.mark.parametrize("n_k", [2, 32])
@pytest.mark.parametrize(
    "low",
    [
        torch.tensor(-1e9),
        *(
            torch.tensor(torch.finfo(t).min, dtype=t)
            for t in (torch.float32, torch.bfloat16, torch.float64)
        ),
    ],
)
def test_no_finite_bias_hides_a_row(attention, small_tiles, low, n_k):
    v = column(1, 3).repeat(n_k // 2, 1)
    out, _, _, dv = with_gradients(attention, column(0), v * 0, v, bias=low.repeat(n_k))
    assert out == 2
    torch.testing.assert_close(dv, torch.full_like(v, 1 / n_k))


def test_wide_parts_of_the_keys_add_up_as_in_a_ring(kernel_device):
    q, k, v = inputs(1, 1, 5, 20, dtype=torch.float16)
    whole = lowered(q, k, v, kernel_device)
    out, stats = backend.forward(whole, wide=True)
    d_out = torch.ones_like(out)
    dq, dk, *_ = backend.backward(whole, out, stats, d_out, None)
    halves = [lowered(q, k[:, i : i + 10], v[:, i : i + 10], kernel_device) for i in (0, 10)]
    first, second = (backend.backward(half, out, stats, d_out, None) for half in halves)
    assert out.dtype == dq.dtype == torch.float32
    torch.testing.assert_close(first[0] + second[0], dq)
    torch.testing.assert_close(torch.cat([first[1], second[1]], -2), dk)


def test_forward_mode_and_second_derivatives_are_computed_in_blocks(attention):
    q, k, v = inputs(4, 2, 40, 50, lead=(2,))
    options = {"mask": masks.window(9, 0) & masks.documents(np.arange(50) % 3), "alibi": [0.1] * 4}
    options |= {"offset": [3, 10], "dropout": 0.1, "seed": 1}

    def derivatives(run):
        x = q.clone().requires_grad_()
        (slope,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
        return torch.func.jvp(run, (q,), (q,)), torch.autograd.grad(slope.square().sum(), x)

    got = derivatives(lambda q: attention(q, k, v, **options))
    expected = derivatives(lambda q: textbook(q, k, v, **options).out.float())
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
