"""Functions, forward mode and second derivatives against the float64 reference."""

import numpy as np
import pytest
import torch
from cases import Case, cases, check_backward, check_forward, laid_out
from derivative_checks import (
    check,
    gradient_of_tangents,
    hessian_vector_product,
    tangents,
    values_and_gradients,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from random_functions import random_score_mod

from headwise import masks

SHORT = 1, 2, 5, 17, 33, 65, 97, 130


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


def test_a_score_mod_and_a_custom_mask(width):
    rng, shapes = np.random.default_rng(0), [(2, 6, 70, 8), (2, 2, 200, 8), (2, 2, 200, 8)]
    q, k, v = (laid_out(rng, shape, torch.float32, "tokens first") for shape in shapes)
    case = Case(q, k, v, {"mask": masks.custom(lambda b, h, i, j: (i - j) // 70 % 2 == b)})
    check(values_and_gradients, case, random_score_mod(1))
    check(tangents, case, random_score_mod(1))
