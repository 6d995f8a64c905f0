"""A small call reuses the launch of an earlier one, which must never change its result."""

import itertools

import numpy as np
import pytest
import torch
from cases import laid_out

import headwise
from headwise import masks
from headwise.backends.cpu import launch_cache
from headwise.core import problem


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


@pytest.fixture
def misses(monkeypatch):
    """The calls that were validated and planned in full."""
    calls, build = [], problem.build
    monkeypatch.setattr(launch_cache, "_entries", {})
    monkeypatch.setattr(problem, "build", lambda *call: calls.append(call) or build(*call))
    return calls


@pytest.mark.parametrize(
    "options",
    [
        lambda n: {},
        lambda n: {"mask": masks.window(40, 0), "softcap": 2.0},
        lambda n: {"mask": masks.causal(), "offset": n - 1},
        lambda n: {"mask": masks.padding(np.arange(n) % np.array([[3], [50]]) > 0)},
    ],
)
@pytest.mark.parametrize("copied", [False, True])
def test_a_growing_cache_hits(misses, options, copied):
    q, k, v = torch.randn(2, 4, 1, 8), torch.randn(2, 2, 4000, 8), torch.randn(2, 2, 4000, 8)
    lengths = 1, 2, 2, 33, 65, 1919, 1920, 4000, 0, 7  # into split-K, and out of it
    caches = [
        [x[:, :, :n].contiguous() if copied else x[:, :, :n] for x in (k, v)] for n in lengths
    ]
    outs = [headwise.attention(q, *kv, **options(kv[0].shape[2])) for kv in caches]
    assert len(misses) == 1
    for n, kv, out in zip(lengths, caches, outs, strict=True):
        assert torch.equal(out, headwise.attention(q, *kv, return_lse=True, **options(n))[0])


@pytest.mark.parametrize(
    ("k", "v", "options"),
    [
        ((2, 9, 8), (2, 8, 8), {}),
        ((2, 9, 7), (2, 9, 8), {}),
        ((3, 9, 8), (3, 9, 8), {}),
        ((2, 9, 8), (2, 9, 8), {"offset": 1.0}),
        ((2, 9, 8), (2, 9, 8), {"offset": 2**40}),
        ((2, 9, 8), (2, 9, 8), {"mask": masks.lengths([10])}),
    ],
)
def test_launch_arguments_are_still_checked(k, v, options):
    q, valid = torch.ones(2, 1, 8), torch.ones(2, 10, 8)
    headwise.attention(q, valid, valid, offset=1)
    with pytest.raises((headwise.ShapeError, TypeError)):
        headwise.attention(q, torch.ones(k), torch.ones(v), **{"offset": 1, **options})


def test_keys_of_another_shape_get_a_new_plan():
    q = torch.randn(4, 1, 8)
    for kv_heads, d_v in (4, 8), (2, 8), (2, 5), (4, 8):
        k, v = torch.randn(kv_heads, 9, 8), torch.randn(kv_heads, 9, d_v)
        exact = headwise.attention(q, k, v, backend="reference")
        torch.testing.assert_close(headwise.attention(q, k, v), exact)
