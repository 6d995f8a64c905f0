"""Functions, forward mode and second derivatives against the float64 reference."""

import pytest
import torch
from cases import assert_accurate, cases, check_backward, check_forward
from functions.random_functions import differentiable, noise, random_score_mod
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

from headwise import masks

SHORT = 1, 2, 5, 17, 33, 65, 97, 130


def values_and_gradients(run, leaves, dtype):
    results = run(*leaves)
    upstream = noise(results, 0, dtype)
    return *results, *torch.autograd.grad(results, leaves, upstream, materialize_grads=True)


def tangents(run, leaves, dtype):
    with forward_ad.dual_level():
        duals = map(forward_ad.make_dual, leaves, noise(leaves, 1, dtype))
        return [forward_ad.unpack_dual(x).tangent for x in run(*duals)]


def hessian_vector_product(run, leaves, dtype):
    results = run(*leaves)
    upstream = noise(results, 0, dtype)
    grads = torch.autograd.grad(results, leaves, upstream, create_graph=True)
    return torch.autograd.grad(grads, leaves, noise(grads, 1, dtype), materialize_grads=True)


def gradient_of_tangents(run, leaves, dtype):
    results = tangents(run, leaves, dtype)
    return torch.autograd.grad(results, leaves, noise(results, 0, dtype), materialize_grads=True)


def check(derive, case, make=None):
    tensors, (ours, exact, plain) = differentiable(case, make)
    dtype = case.q.dtype

    def results(run, widen=False):
        leaves = [(x.double() if widen else x).detach().requires_grad_() for x in tensors.values()]
        return derive(run, leaves, dtype)

    computed = results(ours), results(exact, widen=True), results(plain)
    for place, three in enumerate(zip(*computed, strict=True)):
        coarsest = max(dtype, three[0].dtype, key=lambda t: torch.finfo(t).eps)
        # In float64 the plain computation is the exact one, so it shows no error to go by.
        largest = max(float(three[1].detach().nan_to_num(0, 0, 0).abs().max()), 1.0)
        magnitude = 64 * largest if dtype == torch.float64 else 1.0
        factor = 2 if derive is values_and_gradients and place < 2 else 3
        assert_accurate(f"result {place}", *three, factor, coarsest, magnitude)


@settings(max_examples=24)
@given(cases(), st.integers(0, 7))
def test_a_random_score_mod_and_its_gradients(case, seed):
    check(values_and_gradients, case, random_score_mod(seed))


@settings(max_examples=60)
@given(cases())
def test_forward_mode(case):
    check(tangents, case)


@settings(max_examples=8)
@given(cases(dtypes=(torch.float32, torch.float64)), st.integers(0, 3))
def test_forward_mode_with_a_score_mod(case, seed):
    check(tangents, case, random_score_mod(seed))


@pytest.mark.parametrize("derive", [hessian_vector_product, gradient_of_tangents])
@settings(max_examples=20)
@given(case=cases(dtypes=(torch.float64,), lengths=SHORT), seed=st.sampled_from([None, None, 0, 1]))
def test_second_derivatives(derive, case, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headwise.autograd.blockwise._BLOCK_SCORES", 1)
        check(derive, case, None if seed is None else random_score_mod(seed))


LABELS = torch.arange(600) // 40 % 3
CUSTOM = [
    lambda b, h, i, j: ((i // 12 - j // 12).abs() <= 1) & ((i % 12 - j % 12).abs() <= 2),
    lambda b, h, i, j: (j <= i + h) & (j > i - 50 * (b + 1)),  # one span for each query
    lambda b, h, i, j: LABELS[i // 64 * 64] == LABELS[j],  # empty, full and partial blocks
    lambda b, h, i, j: (i - j) % (h + 2) == 0,
]


@settings(max_examples=40)
@given(cases(), st.sampled_from(CUSTOM), st.booleans())
def test_a_custom_mask_with_the_others(case, function, either):
    mask, other = masks.custom(function), case.options.get("mask")
    case.options["mask"] = mask if other is None else mask | other if either else mask & other
    check_forward(case)
    check_backward(case)
    check(tangents, case)
