import operator
import sys
from functools import reduce

import pytest
import torch
from torch.testing import assert_close

from headwise import attention, masks
from headwise.backends.cpu.user_functions import dependence
from headwise.core.expression import binding

HUGE = torch.tensor([sys.maxsize - 20])


def assert_like_its_array(function, n_q=70, n_k=90):
    mask, x = masks.custom(function), torch.randn(n_k, 4)
    positions = torch.arange(n_k - n_q, n_k)[:, None]
    expected = function(torch.tensor(0), torch.tensor(0), positions, torch.arange(n_k))
    assert (mask.to_array(n_q, n_k) == expected.numpy()).all()
    assert_close(attention(x[:n_q], x, x, mask=mask), attention(x[:n_q], x, x, mask=expected))


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, i, j: j <= i + sys.maxsize,
        lambda b, h, i, j: j <= i + (sys.maxsize - 40),
        lambda b, h, i, j: j + HUGE[0] > i,
        lambda b, h, i, j: -j - sys.maxsize + 30 < -i + (i - j).abs() * 2**57,
        lambda b, h, i, j: 3 ** (i + j) > 0,
    ],
)
def test_integers_wrap_as_in_torch(function):
    assert_like_its_array(function)


def test_a_comparison_of_ordinary_positions_is_still_made_once_for_each_diagonal():
    reach = torch.tensor([3, 9])
    function = binding.mask(lambda b, h, i, j: (j <= i + 5 * (b + 1)) & (i - reach[h] < j))
    assert not dependence.may_wrap(function)
    assert dependence.frequencies(function.graph, may_wrap=False)[-1] == dependence.DIAGONAL


def test_a_long_chain_of_operations():
    assert_like_its_array(
        lambda b, h, i, j: reduce(operator.or_, [i - j == 3 * n - 200 for n in range(250)])
    )


@pytest.mark.parametrize("kind", ["expanded", "overlapping"])
def test_a_view_with_repeats_is_not_copied(kind):
    n = 1024
    stored = torch.rand(n * n if kind == "expanded" else 2 * n) < 0.5
    table = stored.view(n, n) if kind == "expanded" else stored.unfold(0, n, 1)
    view, x = table.expand(4, 16, -1, -1), torch.randn(4, 16, n, 2)
    mask = masks.custom(lambda b, h, i, j: view[b, h, i, j])
    attention(x[:, :, :1], x, x, mask=mask)
    stored.logical_not_()
    with torch.profiler.profile(profile_memory=True) as profile:
        out = attention(x[:, :, :1], x, x, mask=mask)
    assert max(event.cpu_memory_usage for event in profile.events()) <= stored.nbytes + 2**12
    assert_close(out, attention(x[:, :, :1], x, x, mask=table[n - 1]))
