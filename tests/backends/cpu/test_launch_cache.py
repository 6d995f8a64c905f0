"""A small call reuses the record of an earlier one, which must never change its result."""

import itertools

import numpy as np
import pytest
import torch
from cases import laid_out

import headwise
from headwise import masks


@pytest.mark.parametrize("in_numpy", [False, True])
def test_calls_that_differ_in_one_thing_each_get_their_own_result(in_numpy):
    rng, reused = np.random.default_rng(0), masks.lengths([3, 5])
    options = [
        dict,
        lambda: {"scale": 0.1},
        lambda: {"mask": masks.causal()},
        lambda: {"mask": masks.causal(), "offset": 0},
        lambda: {"mask": masks.window(1, 0)},
        lambda: {"mask": reused},
        lambda: {"mask": masks.lengths(rng.integers(0, 21, 2))},
        lambda: {"mask": masks.causal(), "offset": rng.integers(0, 9, 2)},
    ]
    kinds = ("plain", "tokens first", "sliced"), (torch.float32, torch.float16), (1, 20), options
    for layout, dtype, n_q, make, _again in itertools.product(*kinds, range(3)):
        inputs = [laid_out(rng, (2, 3, n, 8), dtype, layout) for n in (n_q, 20, 20)]
        inputs, chosen = [x.numpy() if in_numpy else x for x in inputs], make()
        planned, _lse = headwise.attention(*inputs, return_lse=True, **chosen)
        torch.testing.assert_close(headwise.attention(*inputs, **chosen), planned, rtol=0, atol=0)


def test_a_repeated_call_whose_keys_are_split():
    rng = np.random.default_rng(0)
    for _ in range(3):
        q, k, v = (rng.standard_normal((2, n, 8), np.float32) for n in (1, 4000, 4000))
        exact = headwise.attention(q, k, v, backend="reference")
        np.testing.assert_allclose(headwise.attention(q, k, v), exact, atol=1e-6)


def test_each_call_has_an_output_of_its_own():
    x = torch.ones(2, 4)
    first, second, third = (headwise.attention(x, x, x * n) for n in (1, 2, 3))
    assert (first[0, 0], second[0, 0], third[0, 0]) == (1, 2, 3)
