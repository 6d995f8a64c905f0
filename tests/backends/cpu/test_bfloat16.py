"""The bfloat16 kernels: emulated on any CPU, and native too where it has the instruction."""

import numpy as np
import pytest
import torch
from backends.cpu.probe import BFLOAT16_MODES
from cases import Case, cases, check_backward, check_forward
from derivative_checks import check, tangents, values_and_gradients
from hypothesis import given, settings
from random_functions import random_score_mod

import headwise
from headwise import masks
from headwise.backends.cpu import isa
from headwise.backends.cpu.jit import disk_cache

BF16, NAN = torch.bfloat16, float("nan")
SIZES = pytest.mark.parametrize(("n_q", "pairs"), [(1, 1), (3, 49), (67, 1), (67, 49), (2, 1000)])


@pytest.fixture
def set_mode(monkeypatch):
    def set_to(name):
        monkeypatch.setenv("HEADWISE_BF16", name)
        isa.bfloat16_mode.cache_clear()

    yield set_to
    isa.bfloat16_mode.cache_clear()


@pytest.fixture(params=BFLOAT16_MODES)
def paired(request, set_mode, monkeypatch):
    """At AVX-512's width, which every CPU with the instruction has."""
    set_mode(request.param)
    monkeypatch.setenv("HEADWISE_ISA", "avx512")
    isa.current.cache_clear()
    yield
    isa.current.cache_clear()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(BF16)


def results(q, k, v, **options):
    """The output without gradients, which may come from decode; then out, dq, dk, dv."""
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = headwise.attention(*inputs, **options)
    return headwise.attention(q, k, v, **options), out, *torch.autograd.grad(out.sum(), inputs)


def run(q, k, v, n_q, pairs, **options):
    """One query repeated, against a pair of keys repeated."""
    inputs = (torch.tensor(x, dtype=BF16)[:, None] for x in (q * n_q, k * pairs, v * pairs))
    options = {name: torch.tensor(x * pairs) for name, x in options.items()}
    return results(*inputs, scale=1.0, **options)


@settings(max_examples=40)
@given(cases(dtypes=(BF16,)))
def test_forward_and_backward(paired, case):
    check_forward(case)
    check_backward(case)


@settings(max_examples=40)
@given(cases(dtypes=(BF16,), query_lengths=(1, 1, 2, 3, 4, 7), lengths=(1, 5, 32, 33, 100, 1930)))
def test_forward_with_few_queries(paired, case):
    check_forward(case)


def test_a_score_mod_a_custom_mask_and_forward_mode(paired):
    q, k, v = normal(3, 2, 4, 131, 8)
    mask = masks.custom(lambda b, h, i, j: (i - j) // 35 % 2 == b)
    case = Case(q[:, :, :70], k[:, :2], v[:, :2], {"mask": mask})
    check(values_and_gradients, case, random_score_mod(1))
    check(tangents, case, random_score_mod(1))


@pytest.mark.parametrize(("heads", "n_q"), [(1, 1), (3, 1), (1, 21)])
@pytest.mark.parametrize("d", [48, 128, 131])
def test_heads_of_several_registers(paired, heads, n_q, d):
    q, k, v = normal(3, 3, 201, d)
    case = Case(q[:heads, :n_q], k[:1], v[:1], {"mask": masks.window(150, 0)})
    check_forward(case)
    check_backward(case)


@pytest.mark.parametrize("n_q", [1, 20])
@pytest.mark.parametrize("spread", [0.01, 12.0], ids=["flat", "peaked"])
def test_long_rows(paired, spread, n_q):
    q, k, v = normal(3, 1, 8192, 32)
    check_forward(Case(q[:, :n_q] * spread, k, v + 1, {}))


@SIZES
@pytest.mark.parametrize("query", [0.0, NAN, torch.inf])
@pytest.mark.parametrize("hidden", [{"mask": [False] * 2}, {"bias": [-torch.inf] * 2}], ids=str)
def test_a_row_with_no_visible_key_gives_zeros(paired, n_q, pairs, query, hidden):
    for result in run([query], [0.0, 0.0], [1.0, 3.0], n_q, pairs, **hidden):
        assert (result == 0).all()


@SIZES
@pytest.mark.parametrize("value", [NAN, torch.inf, 3e38])
@pytest.mark.parametrize("hidden", [{"mask": [True, False]}, {"bias": [-torch.inf, 0]}], ids=str)
def test_the_hidden_half_of_a_pair_has_no_effect(paired, n_q, pairs, value, hidden):
    order = 1 if "mask" in hidden else -1
    dirty = run([1.0], [0.0, value][::order], [1.0, value][::order], n_q, pairs, **hidden)
    clean = run([1.0], [0.0, 0.0], [1.0, 0.0][::order], n_q, pairs, **hidden)
    torch.testing.assert_close(dirty, clean, rtol=0, atol=0)
    assert (dirty[0] == 1).all() and (dirty[1] == 1).all()


@pytest.mark.parametrize(("start", "stop"), [(1, 2), (3, 8), (2, 7), (5, 101), (97, 150)])
@pytest.mark.parametrize("n_q", [1, 3, 64])
def test_a_key_that_only_another_tile_sees_has_no_effect(paired, start, stop, n_q):
    """The first 64 rows see every key, so the block is packed with the others' hidden keys."""
    q, k, v = normal(3, 160, 32)
    shown = (torch.arange(160) >= start) & (torch.arange(160) < stop)
    mask = shown | (torch.arange(64 + n_q) < 64)[:, None]
    dirty_k, dirty_v = (torch.where(shown[:, None], x, NAN) for x in (k, v))
    dirty, clean = (results(q[: 64 + n_q], *kv, mask=mask) for kv in ((dirty_k, dirty_v), (k, v)))
    for got, wanted in zip(dirty[:3], clean[:3], strict=True):
        torch.testing.assert_close(got[64:], wanted[64:], rtol=0, atol=0)
    check_backward(Case(q[: 64 + n_q], k, v, {"mask": mask}))


@SIZES
def test_nan_is_not_swallowed(paired, n_q, pairs):
    for out in (
        *run([NAN], [1.0, 1.0], [1.0, 3.0], n_q, pairs)[:2],
        *run([1.0], [1.0, NAN], [1.0, 3.0], n_q, pairs)[:2],
        *run([1.0], [200.0, 1.0], [1.0, NAN], n_q, pairs, bias=[0.0, 1.0])[:2],
    ):
        assert out.isnan().all()


@SIZES
def test_a_huge_finite_bias_hides_nothing(paired, n_q, pairs):
    huge = torch.finfo(torch.float32).min
    direct, out, _, _, dv = run([0.0], [0.0, 0.0], [1.0, 3.0], n_q, pairs, bias=[huge, huge])
    assert (direct == 2).all() and (out == 2).all()
    torch.testing.assert_close(dv, torch.full_like(dv, n_q / (2 * pairs)))


@pytest.mark.parametrize("n", [3, 100])
@pytest.mark.parametrize("sinks", [None, [0.5]])
def test_an_empty_row_among_others_spoils_nothing(paired, n, sinks):
    q, k, v = normal(3, n, 8)
    q[1] = NAN
    mask = (torch.arange(n) != 1)[:, None] & masks.causal()
    found = results(q, k, v, mask=mask, sinks=sinks, softcap=3.0)
    assert all(x.isfinite().all() for x in found)
    assert not any(x[1].any() for x in found[:3])


@pytest.mark.parametrize("n_q", [1, 20])
@pytest.mark.parametrize(("n_k", "d_k", "d_v"), [(0, 4, 4), (40, 0, 4), (40, 4, 0)])
def test_empty_axes(paired, n_q, n_k, d_k, d_v):
    inputs = normal(2, n_q, d_k), normal(2, n_k, d_k), normal(2, n_k, d_v)
    exact = results(*inputs, backend="reference")
    torch.testing.assert_close(results(*inputs), exact, rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize("n_q", [1, 4, 17])
def test_backward_gets_forwards_scores_however_large(paired, n_q):
    """One key has all the weight, so that any difference would show, and dS is exactly 0."""
    q, k, v = normal(3, 4, 150, 63)
    _, _, dq, dk, dv = results(q[:, :n_q] * 1e4, k * 1e4, v)
    assert (dv.sum(1) == n_q).all() and not dq.any() and not dk.any()


@pytest.mark.parametrize("n_q", [1, 20])
def test_q_is_not_rounded_again_by_the_scale(paired, n_q):
    q, k = normal(2, 20, 64)
    _, lse = headwise.attention(q[:n_q], k[:1], k[:1], scale=0.3, return_lse=True)
    torch.testing.assert_close(lse, 0.3 * q[:n_q].float() @ k[0].float())


def test_the_launch_cache_follows_the_mode(set_mode):
    """Only the products of pairs take a denormal as 0."""
    q, v = torch.zeros(20, 2, dtype=BF16), torch.full((2, 2), 1e-39, dtype=BF16)
    for mode in "off", "emulate", "off":
        set_mode(mode)
        assert headwise.attention(q, q[:2], v).any() == (mode == "off")


def test_other_dtypes_and_the_summaries_keep_their_kernels(set_mode):
    def addresses():
        wanted = ("prefill", np.ones(1, "f2")), ("prefill", np.ones(1, "f4")), ("summarize", q)
        return [disk_cache.load(*kernel).address for kernel in wanted]

    q = normal(1)
    set_mode("off")
    before = addresses()
    set_mode("emulate")
    assert addresses() == before


@pytest.mark.parametrize(
    ("cpu", "features", "forced", "mode"),
    [
        ("znver4", "+avx512bf16", "", "native"),
        ("znver3", "-avx512bf16", "", "off"),
        ("sapphirerapids", "+avx512bf16", "", "off"),
        ("sapphirerapids", "+avx512bf16", "native", "native"),
        ("znver4", "+avx512bf16", "off", "off"),
        ("znver3", "-avx512bf16", "native", ValueError),
        ("znver4", "+avx512bf16", "on", ValueError),
    ],
)
def test_the_default_is_native_only_on_amd(set_mode, monkeypatch, cpu, features, forced, mode):
    monkeypatch.setattr(isa, "host", lambda: isa.Host("x86_64-linux", cpu, features))
    monkeypatch.setattr(isa, "target", lambda: isa.Target("x86_64-linux", "any", features))
    set_mode(forced)
    if mode is ValueError:
        with pytest.raises(ValueError, match="HEADWISE_BF16"):
            isa.bfloat16_mode()
    else:
        assert isa.bfloat16_mode() == mode
