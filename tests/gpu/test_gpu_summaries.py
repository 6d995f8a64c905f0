"""`weights` and `summarize` on the Triton kernels, against dense float64 weights."""

import numpy as np
import pytest
import torch
from cases import assert_accurate, cases, textbook
from gpu.placed import moved
from hypothesis import given, settings

import headwise
from headwise import backends, masks
from headwise.backends.triton import summaries


@pytest.fixture
def on_device(kernel_device, monkeypatch):
    """These functions take no `backend`: they follow the tensors, which the interpreter fakes."""
    choose = backends.choose
    monkeypatch.setattr(backends, "choose", lambda name, q: choose("triton", q))
    return lambda function, **call: function(**moved(call, kernel_device))


@settings(max_examples=6)
@given(case=cases(dtypes=(torch.float32, torch.float16), lengths=(1, 5, 17, 33)))
def test_weights_of_random_calls(on_device, small_tiles, case):
    q, k = case.q, case.k
    options = {name: x for name, x in case.options.items() if name not in ("dropout", "seed")}
    rows = [q.shape[-2] - 1, 0, 0]
    got = on_device(headwise.weights, q=q, k=k, rows=rows, **options)
    exact, plain = (textbook(q, k, k, t, **options).weights[..., rows, :] for t in (None, q.dtype))
    assert_accurate("weights", got, exact, plain, dtype=q.dtype)


@pytest.mark.parametrize("grid", [(3, 7), (25, 40)])
def test_every_statistic_across_blocks_of_rows(on_device, monkeypatch, grid):
    monkeypatch.setattr(summaries, "BLOCK_ELEMENTS", 4 * 35 * 4)
    generator = torch.Generator().manual_seed(0)
    q, k = (torch.randn(2, *shape, 8, generator=generator) for shape in ((2, 20), (1, 35)))
    rows, offset = torch.tensor([19, 0, 7, 7, 12, 1]), torch.tensor([15, -1])
    targets = torch.randint(-1, 35, (20, 2), generator=generator)
    options = {"mask": masks.causal(), "offset": offset, "sinks": torch.tensor([0.5, -1.0])}
    segments = torch.randint(-1, 3, (2, 35), generator=generator)
    asked = {"rows": rows.tolist(), "top_k": 4, "grid": grid, "targets": targets}
    asked["segments"] = segments
    got = on_device(headwise.summarize, q=q, k=k, **asked, **options)

    dense, keys = textbook(q, k, k, **options).weights[..., rows, :], torch.arange(35)
    top_weights, top_keys = dense.topk(4)
    wanted = targets[rows].expand(2, 2, -1, -1)
    sums, largest = np.zeros((2, 2, 2, *grid))
    cells = ..., (rows * grid[0] // 20)[:, None].numpy(), (keys * grid[1] // 35).numpy()
    np.add.at(sums, cells, dense.numpy())
    np.maximum.at(largest, cells, dense.numpy())
    expected = {
        "entropy": -torch.xlogy(dense, dense).sum(-1),
        "distance": (dense * (rows[:, None] + offset.view(2, 1, 1, 1) - keys).abs()).sum(-1),
        "received": dense.sum(-2),
        "top_keys": torch.where(top_weights > 0, top_keys, -1),
        "top_weights": top_weights,
        "at_targets": dense.gather(-1, wanted.clamp(min=0)) * (wanted >= 0),
        "grid_sum": torch.from_numpy(sums),
        "grid_max": torch.from_numpy(largest),
        "by_segment": dense @ (segments[:, None, :, None] == torch.arange(3)).double(),
    }
    torch.testing.assert_close(vars(got), expected, check_dtype=False, check_device=False)


def test_the_weight_on_a_few_segments_for_every_query(on_device):
    q, k = torch.randn(2, 1, 2, 9, 8, generator=torch.Generator().manual_seed(0)).half()
    segments = torch.arange(9) % 3
    got = on_device(headwise.summarize, q=q, k=k, mask=masks.causal(), segments=segments)
    expected = textbook(q, k, k, mask=masks.causal()).weights.unflatten(-1, (3, 3)).sum(-2)
    torch.testing.assert_close(got.by_segment.cpu(), expected.float())


def test_ties_go_to_the_lower_key_and_spare_slots_are_marked(on_device):
    k = torch.tensor([[-1.0], [0.0], [-0.0], [0.0], [-1.0], [5.0]])
    got = on_device(headwise.summarize, q=torch.ones(1, 1), k=k, mask=masks.prefix(5), top_k=8)
    assert got.top_keys.tolist() == [[1, 2, 3, 0, 4, -1, -1, -1]]
    assert not got.top_weights[0, 5:].any()
    assert got.at_targets is got.grid_sum is got.grid_max is None


def test_no_keys_at_all(on_device):
    call = {"q": torch.ones(2, 3, 4), "k": torch.ones(2, 0, 4)}
    assert on_device(headwise.weights, **call).shape == (2, 3, 0)
    got = on_device(headwise.summarize, **call, top_k=1, grid=(2, 2))
    assert (got.top_keys == -1).all() and not got.entropy.any() and not got.grid_sum.any()
