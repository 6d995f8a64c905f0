from functools import partial

import numpy as np
import pytest
import torch
from call_sequences import check_dense_sequence, check_paged_sequence
from cases import (
    Case,
    assert_accurate,
    cases,
    check_backward,
    check_forward,
    gradients,
    random_case,
    textbook,
)
from hypothesis import given, settings

import headwise
from headwise import masks

SINGLE = torch.float32, torch.float32, torch.float16, torch.bfloat16


@settings(max_examples=120)
@given(cases())
def test_forward(width, case):
    check_forward(case)


@settings(max_examples=80)
@given(cases(query_lengths=(1, 1, 2, 3, 4, 7, 12), lengths=(1, 5, 31, 32, 33, 100, 1930, 3001)))
def test_forward_with_few_queries(width, case):
    check_forward(case)


@settings(max_examples=80)
@given(cases(dtypes=SINGLE))
def test_backward(width, case):
    check_backward(case)


@settings(max_examples=40)
@given(cases(dtypes=(torch.float64,)))
def test_backward_in_float64(case):
    check_backward(case)


@settings(max_examples=8)
@given(cases(dtypes=SINGLE, lengths=(511, 513, 700), head_sizes=(8, 130)))
def test_across_blocks_of_rows(case):
    check_forward(case)
    check_backward(case)


@pytest.mark.parametrize("seed", range(3))
def test_calls_in_which_one_thing_changes(seed):
    check_dense_sequence(np.random.default_rng(seed), 100)


@pytest.mark.parametrize("seed", range(3))
def test_paged_calls_in_which_one_thing_changes(seed):
    check_paged_sequence(np.random.default_rng(seed), 25)


@pytest.mark.parametrize(("seed", "name"), [(16188, "sinks"), (13772, "bias"), (17540, "q")])
def test_where_terms_cancel_the_error_is_like_the_plain_one_on_average(seed, name):
    """For the first upstream gradient of these calls, the plain computation happens to be close."""
    case = random_case(np.random.default_rng(seed))
    check_backward(case)
    runs = partial(headwise.attention, return_lse=True), partial(textbook, dtype=case.q.dtype)
    squares = np.zeros(2)
    for draw in range(12):
        exact = gradients(case, textbook, widen=True, seed=draw)[name]
        squares += [(gradients(case, run, seed=draw)[name] - exact).square().sum() for run in runs]
    ours, plain = np.sqrt(squares)
    assert ours < 3 * plain


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
def test_the_rule_notices_a_gradient_that_lost_six_bits(name):
    generator = torch.Generator().manual_seed(5)
    q, k, v, bias = torch.randn(4, 4, 40, 40, generator=generator)

    def lossy(**call):
        call[name].register_hook(lambda grad: grad * (1 + 2**6 * torch.finfo(grad.dtype).eps))
        return headwise.attention(**call)

    case = Case(q, k, v, {"bias": bias, "sinks": torch.randn(4, generator=generator)})
    with pytest.raises(AssertionError, match=f"d{name}: error"):
        check_backward(case, lossy)


@pytest.mark.parametrize("n_q", [1, 70])
@pytest.mark.parametrize("spread", [0.0, 0.01, 1.0, 12.0], ids=["equal", "flat", "usual", "peaked"])
def test_long_rows(width, spread, n_q):
    generator = torch.Generator().manual_seed(1)
    q = torch.randn(1, n_q, 32, generator=generator) * spread
    k, v = torch.randn(2, 1, 32768, 32, generator=generator)
    check_forward(Case(q, k, v + 1, {}))


@pytest.mark.parametrize("mask", [None, masks.window(9000, 0) | masks.prefix(5)])
def test_tangents_of_long_rows(mask):
    generator = torch.Generator().manual_seed(1)
    q, dq = torch.randn(2, 1, 70, 32, generator=generator)
    k, v, dk, dv = torch.randn(4, 1, 32768, 32, generator=generator)
    inputs, tangents = (q, k + 0.3, v + 1), (dq + 1, dk + 1, dv + 1)

    def tangent(dtype, **options):
        run = partial(headwise.attention, mask=mask, **options)
        both = (tuple(x.to(dtype) for x in group) for group in (inputs, tangents))
        return torch.func.jvp(run, *both)[1]

    exact = tangent(torch.float64, backend="reference")
    # No plain computation is the yardstick, since its error depends on the BLAS.
    assert_accurate("tangent", tangent(torch.float32), exact, exact, magnitude=3 * exact.max())


def test_long_rows_whose_maximum_keeps_rising(width):
    q, k = torch.ones(1, 70, 1), torch.linspace(-20, 20, 32768).reshape(1, -1, 1)
    v = torch.randn(1, 32768, 8, generator=torch.Generator().manual_seed(2))
    check_forward(Case(q, k, v + 1, {}))


@pytest.mark.parametrize("n_q", [2, 40])
def test_the_largest_head_size(n_q):
    q, k, v = torch.randn(3, 1, 100, 1024, generator=torch.Generator().manual_seed(3))
    case = Case(q[:, :n_q], k, v, {"mask": masks.causal()})
    check_forward(case)
    check_backward(case)


def test_gradcheck():
    generator = torch.Generator().manual_seed(4)
    shapes = (2, 2, 5, 3), (2, 1, 6, 3), (2, 1, 6, 2), (2, 5, 6), (2,)
    inputs = [torch.randn(s, generator=generator).double().requires_grad_() for s in shapes]
    options = {"softcap": 2.0, "alibi": [0.1, 0.2], "dropout": 0.2, "seed": 1, "return_lse": True}
    mask = masks.window(2, 0) | masks.prefix(1)

    def run(q, k, v, bias, sinks):
        return headwise.attention(q, k, v, mask=mask, bias=bias, sinks=sinks, **options)

    assert torch.autograd.gradcheck(run, inputs)


def test_every_float16_and_bfloat16_is_read_exactly():
    for dtype in torch.float16, torch.bfloat16:
        v = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).reshape(64, 1, 1024)
        out = headwise.attention(*torch.zeros(2, 64, 1, 1, dtype=dtype), v)
        np.testing.assert_array_equal(out.float(), v.float())
