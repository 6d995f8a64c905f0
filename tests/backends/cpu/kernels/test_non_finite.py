"""NaN and infinity reach only what sees them, and sums do not overflow before their division."""

import pytest
import torch
from cases import Case, check_forward, with_kernels
from torch.testing import assert_close

import headwise
from headwise import masks
from headwise.backends.cpu import isa

N = 300
KEYS = torch.arange(N)
HIDDEN_BY = {
    "causal": {"mask": masks.causal()},
    "packed": {"mask": masks.documents(KEYS // 149)},
    "array": {"mask": (KEYS[:, None] + KEYS) % 3 > 0},
    "bias": {"bias": torch.where((KEYS[:, None] + KEYS) % 3 > 0, 0.5, -torch.inf)},
}


@pytest.fixture(params=["float32", "float64", "bfloat16 pairs"])
def dtype(request):
    with with_kernels(isa.current().name, emulate_bfloat16=request.param == "bfloat16 pairs"):
        yield getattr(torch, request.param.split()[0])


def inputs(dtype, d=20):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(heads, N, d, generator=generator).to(dtype) for heads in (2, 1, 1)]


def rows_of(options, rows):
    sliced = {name: x[rows] if torch.is_tensor(x) else x for name, x in options.items()}
    return sliced | {"offset": rows.start}


def sees(options):
    return headwise.weights(torch.zeros(N, 1), torch.zeros(N, 1), **options) > 0


def assert_same_bits(got, expected):
    assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [slice(0, N), slice(148, 151)], ids=["prefill", "decode"])
@pytest.mark.parametrize("name", HIDDEN_BY)
def test_a_value_reaches_only_the_queries_that_see_it(dtype, name, rows):
    (q, k, v), seen = inputs(dtype), sees(HIDDEN_BY[name])[rows]
    options = rows_of(HIDDEN_BY[name], rows)
    for backend in "cpu", "reference":
        spoilt, expected = (
            v.clone(),
            headwise.attention(q[:, rows], k, v, backend=backend, **options),
        )
        for key, column, value in (150, 3, torch.nan), (149, 19, torch.inf), (7, 0, -torch.inf):
            spoilt[:, key, column], expected[:, seen[:, key], column] = value, value
        got = headwise.attention(q[:, rows], k, spoilt, backend=backend, **options)
        assert_same_bits(got, expected)


@pytest.mark.parametrize("spoilt", ["q", "k", "v", "d_out"])
def test_nan_in_one_sequence_changes_no_gradient_of_another(dtype, spoilt):
    def gradients(value):
        given = dict(zip("qkv", inputs(dtype), strict=True), d_out=inputs(dtype)[0].flip(1))
        given[spoilt][:, 150, 3] = value
        leaves = [given[name].requires_grad_() for name in "qkv"]
        out = headwise.attention(*leaves, mask=masks.packed([0, 149, 153, N]))
        return torch.cat(torch.autograd.grad(out, leaves, given["d_out"]))

    clean, dirty, inside = gradients(0.0), gradients(torch.nan), (KEYS >= 149) & (KEYS < 153)
    assert_same_bits(dirty[:, ~inside], clean[:, ~inside])
    assert dirty[2, inside].isnan().all()  # dK
    assert dirty[3, inside, 3].isnan().all() == (spoilt != "v")  # dV does not depend on V


@pytest.mark.parametrize("spoilt", range(6), ids=["q", "k", "v", "dq", "dk", "dv"])
def test_nan_changes_no_tangent_before_it(spoilt):
    def tangent(value):
        given = [*inputs(torch.float32), *[x.flip(1) for x in inputs(torch.float32)]]
        given[spoilt][:, 150, 3] = value

        def run(q, k, v):
            return headwise.attention(q, k, v, mask=masks.causal())

        return torch.func.jvp(run, tuple(given[:3]), tuple(given[3:]))[1]

    clean, dirty = tangent(0.0), tangent(torch.nan)
    assert_same_bits(dirty[:, :150], clean[:, :150])
    assert dirty[:, 150, 3].isnan().all()


@pytest.mark.parametrize(("n_q", "n_k"), [(1, 50), (40, 50), (1, 5000), (40, 5000)])
def test_a_sum_that_would_overflow_gives_its_mean(dtype, n_q, n_k):
    huge = torch.finfo(dtype).max / 4
    q, k = torch.zeros(n_q, 8, dtype=dtype), torch.zeros(n_k, 8, dtype=dtype)
    v = torch.tensor([huge, -huge, 1.0], dtype=dtype).repeat(n_k, 1)
    assert_close(headwise.attention(q, k, v), v[:1].expand(n_q, 3), rtol=1e-5, atol=0)


@pytest.mark.parametrize("rows", [slice(0, N), slice(148, 151)], ids=["prefill", "decode"])
def test_an_overflow_costs_its_neighbours_no_precision(rows):
    q, k, v = inputs(torch.float32)
    q, v = q[:, rows] / 4, v * 1e-33
    options = rows_of(HIDDEN_BY["packed"], rows)
    alone = headwise.attention(q, k, v, **options)
    v[:, 149:] = 1e37
    first = KEYS[rows] < 149
    assert_same_bits(headwise.attention(q, k, v, **options)[:, first], alone[:, first])
    check_forward(Case(q, k, v, options | {"dropout": 0.1, "seed": 1}))
