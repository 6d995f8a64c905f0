"""`summarize(segments=)` against sums of the reference's weights."""

import numpy as np
import pytest
import torch
from cases import assert_accurate, cases, textbook
from hypothesis import given, settings
from hypothesis import strategies as st

import headwise
from headwise import masks
from headwise.backends import segments as by_segment


@settings(max_examples=50)
@given(cases(dtypes=(torch.float32, torch.bfloat16, torch.float64)), st.integers(0, 1000))
def test_each_segment_gets_the_sum_of_its_keys_weights(case, seed):
    rng, q, k = np.random.default_rng(seed), case.q, case.k
    k = k.expand(*q.shape[:-3], *k.shape[-3:])
    options = {name: x for name, x in case.options.items() if name not in ("dropout", "seed")}
    n_q, n_k = q.shape[-2], k.shape[-2]
    rows = [slice(None), slice(n_q // 2, None), rng.integers(0, n_q, 5)][seed % 3]
    batch = q.shape[-4:-3] if rng.integers(2) else ()
    ids = rng.integers(-1, rng.choice([1, 3, 17, 200]), (*batch, rng.integers(n_k // 2, n_k + 1)))
    marks = torch.from_numpy(ids[..., None] == np.arange(ids.max(initial=-1) + 1)).double()

    def sums(dtype):
        weights = textbook(q, k, k, dtype, **options).weights[..., rows, : ids.shape[-1]]
        return weights.double() @ (marks[:, None] if batch else marks)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(by_segment, "_BLOCK_ELEMENTS", 20_000)
        got = headwise.summarize(q, k, rows=rows, segments=ids, **options).by_segment
    assert got.shape == sums(None).shape
    if got.numel():
        slack = 64 if got.dtype == torch.float64 else 2
        assert_accurate("by_segment", got, sums(None), sums(got.dtype), magnitude=slack)


@pytest.mark.parametrize("n", [9, 200])
def test_a_segment_for_each_key_gives_the_weights(n):
    q, k = np.random.default_rng(0).standard_normal((2, n, 4))
    found = headwise.summarize(q, k, mask=masks.causal(), segments=np.arange(n))
    np.testing.assert_allclose(found.by_segment, headwise.weights(q, k, mask=masks.causal()))
    assert str(found).splitlines()[-1].split() == ["by_segment", f"({n},", f"{n})"]
    assert headwise.summarize(q, k).by_segment is None


def test_without_keys_every_segment_gets_nothing():
    found = headwise.summarize(np.ones((2, 3, 4)), np.ones((2, 0, 4)), segments=[])
    assert found.by_segment.shape == (2, 3, 0)


@pytest.mark.parametrize(
    ("segments", "message"),
    [
        (np.zeros((2, 1, 9), int), r"\(n_k,\) or \(batch, n_k\)"),
        (3, r"\(n_k,\) or \(batch, n_k\)"),
        (np.zeros((3, 9), int), "3 rows, but attention has a batch of 2"),
        (np.zeros(10, int), "only 9 tokens"),
        (np.zeros(9), "must hold integers"),
        ([0, -100], "holds -100"),
        ([10**9], "over the limit"),
    ],
)
def test_wrong_segments_are_refused(segments, message):
    q = np.zeros((2, 1, 9, 4))
    with pytest.raises((ValueError, TypeError), match=message):
        headwise.summarize(q, q, segments=segments)
