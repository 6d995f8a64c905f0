import numpy as np
import pytest
import torch
from cases import assert_accurate, cases, textbook
from hypothesis import given, settings
from hypothesis import strategies as st

import headwise
from headwise import masks, reference
from headwise.core import problem
from headwise.core.options import Options


def dense_statistics(q, k, dtype, rows, grid, targets, options):
    """Every statistic, from the reference's weights."""
    w = textbook(q, k, k, dtype, **options).weights[..., rows, :].double()
    call = problem.build(q, k, k, Options(**options))
    n_q, n_k = call.sizes.n_q, call.sizes.n_k
    cells = (..., (rows * grid[0] // n_q)[:, None], np.arange(n_k) * grid[1] // n_k)
    grid_sum, grid_max = np.zeros((2, *w.shape[:-2], *grid))
    np.add.at(grid_sum, cells, w.numpy())
    np.maximum.at(grid_max, cells, w.numpy())
    picks = targets[rows].expand(*w.shape[:-1], -1)
    return w, {
        "entropy": -torch.xlogy(w, w).sum(-1),
        "distance": (w * torch.from_numpy(reference.distances(call)[..., rows, :])).sum(-1),
        "received": w.sum(-2),
        "top_weights": torch.nn.functional.pad(w, (0, 4)).topk(4).values,
        "at_targets": w.gather(-1, picks.clamp(min=0)) * (picks >= 0),
        "grid_sum": torch.from_numpy(grid_sum),
        "grid_max": torch.from_numpy(grid_max),
    }


def check_statistics(case, seed):
    rng, q, k = np.random.default_rng(seed), case.q, case.k
    k = k.expand(*q.shape[:-3], *k.shape[-3:])
    options = {name: x for name, x in case.options.items() if name not in ("dropout", "seed")}
    n_q, n_k = q.shape[-2], k.shape[-2]
    chosen = rng.integers(0, n_q, rng.integers(1, 80)) if seed % 2 else None
    rows = np.arange(n_q) if chosen is None else chosen
    grid = tuple(int(n) for n in rng.choice([1, 3, 16, 300], 2))
    targets = torch.from_numpy(rng.integers(-1, n_k, (n_q, 3)))

    got = headwise.summarize(q, k, rows=chosen, top_k=4, grid=grid, targets=targets, **options)
    wide = got.entropy.dtype
    w, exact = dense_statistics(q, k, None, rows, grid, targets, options)
    plain_w, plain = dense_statistics(q, k, wide, rows, grid, targets, options)
    # The plain statistics above are summed in float64, which spares them a few ulps.
    slack = 64 if wide == torch.float64 else 2
    for name, wanted in exact.items():
        size = slack * max(float(wanted.abs().max()), 1.0)
        assert_accurate(name, getattr(got, name), wanted, plain[name], magnitude=size)
    dense = headwise.weights(q, k, rows=chosen, **options)
    assert_accurate("weights", dense, w, plain_w, magnitude=slack)

    visible = textbook(q, k, k, **options).masked[..., rows, :] > -torch.inf
    real = got.top_keys >= 0
    assert (real.sum(-1) == visible.sum(-1).clamp(max=4)).all()
    torch.testing.assert_close(dense.gather(-1, got.top_keys * real) * real, got.top_weights)


@settings(max_examples=40)
@given(cases(dtypes=(torch.float32, torch.float32, torch.bfloat16)), st.integers(0, 1000))
def test_statistics_equal_those_of_the_dense_weights(width, case, seed):
    check_statistics(case, seed)


@settings(max_examples=20)
@given(cases(dtypes=(torch.float64,)), st.integers(0, 1000))
def test_statistics_in_float64(case, seed):
    check_statistics(case, seed)


def test_ties_go_to_the_lower_key_and_spare_slots_are_marked():
    k = np.zeros((200, 1))
    k[150] = 1
    s = headwise.summarize(np.ones((200, 1)), k, top_k=3, mask=masks.causal())
    assert s.top_keys[[0, 1, 149, 199]].tolist() == [
        [0, -1, -1],
        [0, 1, -1],
        [0, 1, 2],
        [150, 0, 1],
    ]
    assert s.top_weights[1].tolist() == [0.5, 0.5, 0]
    assert s.grid_sum is None


def test_nan_in_a_query_shows_in_its_statistics_alone():
    q = np.array([[np.nan], [1.0]])
    s = headwise.summarize(q, np.ones((2, 1)), grid=(2, 1), top_k=1)
    for values in s.entropy, s.distance, s.grid_sum[:, 0], s.grid_max[:, 0], s.top_weights[:, 0]:
        assert np.isnan(values).tolist() == [True, False]


def test_rows_may_be_a_slice_or_count_from_the_end():
    q = np.random.default_rng(0).standard_normal((2, 9, 4))
    whole = headwise.weights(q, q)
    np.testing.assert_array_equal(headwise.weights(q, q, rows=slice(2, 5)), whole[:, 2:5])
    np.testing.assert_array_equal(headwise.weights(q, q, rows=[-1]), whole[:, 8:])
    assert headwise.summarize(q, q, rows=[]).received.sum() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": [9]}, "rows holds 9"),
        ({"rows": [0.5]}, "integers"),
        ({"targets": np.full((9, 1), 9)}, "targets holds 9"),
        ({"targets": np.zeros((4, 1), int)}, "targets"),
        ({"top_k": -1}, "at least 0"),
        ({"top_k": 10**9}, "over the limit"),
        ({"grid": (0, 4)}, "at least 1"),
        ({"grid": 8}, "pair"),
        ({"grid": (10**6, 10**6)}, "over the limit"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        headwise.summarize(np.zeros((9, 4)), np.zeros((9, 4)), **options)


def test_a_huge_dense_result_is_refused_with_the_alternatives():
    q = np.zeros((40_000, 1), np.float32)
    with pytest.raises(ValueError, match=r"rows=.*summarize"):
        headwise.weights(q, q)
    with pytest.raises(ValueError, match="max_bytes"):
        headwise.weights(q[:10], q[:10], max_bytes=399)


def test_inside_torch_compile():
    def look(q):
        return headwise.weights(q, q) * 2, headwise.summarize(q, q).entropy

    q = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(torch.compile(look, backend="eager")(q), look(q))
