"""Plans against the mask written out: nothing visible is skipped, and empty tiles are."""

import numpy as np
import pytest
import torch

from headwise import masks
from headwise.backends.triton import operands, runs
from headwise.backends.triton.tiles import Tiles
from headwise.core import problem
from headwise.core.arrays import Space
from headwise.core.options import Options

TILE, N = 16, 120
EMPTY, EDGE, FULL = 0, 1, 2
BLOCKS = np.random.default_rng(0).random((8, 8)) < 0.5
MASKS = {
    "causal": masks.causal(),
    "window": masks.window(40, 3),
    "packed": masks.packed([0, 50, 50, 110]),
    "window or prefix": masks.window(35, 0) | masks.prefix(20),
    "padding with holes": masks.padding([np.isin(np.arange(N) // 20, [1, 2, 4])]),
    "blocks": masks.window(None, None) & BLOCKS.repeat(TILE, 0).repeat(TILE, 1)[:N, :N],
}


def planned_kinds(mask, n_q, n_k, by_keys, device):
    q, k = (torch.zeros(2, n, 1, device=device) for n in (n_q, n_k))
    call = problem.build(q, k, k, Options(mask), Space(q.device))
    plan = runs.make_plan(call, operands.describe(call), Tiles(TILE, TILE, 4, 1), by_keys=by_keys)
    [listings] = plan.data.flatten(0, -3).tolist()  # one plan serves both heads
    kinds = np.zeros((len(listings), -(-(n_q if by_keys else n_k) // TILE)), int)
    for row, (count, *bounds) in zip(kinds, listings, strict=True):
        for first, inner_first, inner_last, last in np.reshape(bounds, (-1, 4))[:count]:
            assert first <= inner_first <= inner_last <= last and not row[first:last].any()
            row[first:last], row[inner_first:inner_last] = EDGE, FULL
    return kinds


def true_kinds(shown):
    """Rows are the owner's axis. A tile cut short along the other one is never full."""
    kinds = np.zeros([-(-n // TILE) for n in shown.shape], int)
    for i, j in np.ndindex(kinds.shape):
        tile = shown[i * TILE : (i + 1) * TILE, j * TILE : (j + 1) * TILE]
        kinds[i, j] = FULL if tile.all() and tile.shape[1] == TILE else EDGE * tile.any()
    return kinds


@pytest.mark.parametrize("name", MASKS)
def test_a_plan_by_keys_classifies_every_tile(kernel_device, name):
    expected = true_kinds(MASKS[name].to_array(N, N).reshape(N, N).T)
    assert np.array_equal(planned_kinds(MASKS[name], N, N, True, kernel_device), expected)


@pytest.mark.parametrize("name", ["window or prefix", "blocks"])
def test_a_plan_by_queries_classifies_every_tile(kernel_device, name):
    expected = true_kinds(MASKS[name].to_array(N, N))
    assert np.array_equal(planned_kinds(MASKS[name], N, N, False, kernel_device), expected)


def test_the_last_run_takes_all_that_is_left(kernel_device):
    n_k = 2 * TILE * (runs.MAX_RUNS.value + 3)
    stripes = np.arange(n_k) // TILE % 2 == 0
    [kinds] = planned_kinds(stripes, TILE, n_k, False, kernel_device)
    assert kinds[::2].all() and not (kinds[1::2] == FULL).any()
    assert not kinds[1 : 2 * runs.MAX_RUNS.value - 2 : 2].any()


def test_spans_are_searched_in_several_blocks(kernel_device):
    n_q = 2 * runs.SPANS_AT_ONCE.value + 40
    mask = masks.packed([0, 1000, n_q], [0, 20, 48])
    expected = true_kinds(mask.to_array(n_q, 48).T)
    assert np.array_equal(planned_kinds(mask, n_q, 48, True, kernel_device), expected)
