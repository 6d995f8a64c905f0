import numpy as np
import pytest
import torch

import headwise
from headwise.core import dropout


def pattern(seed, rate=0.3, heads=4, n_q=256, n_k=256):
    """Equal weights against one-hot values show which weights were kept."""
    q, k = np.zeros((heads, n_q, 1), np.float32), np.zeros((1, n_k, 1), np.float32)
    out = headwise.attention(q, k, np.eye(n_k, dtype=np.float32)[None], dropout=rate, seed=seed)
    return out > 0


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate(rate):
    kept = pattern(0, rate)
    assert abs(1 - kept.mean() - rate) < 4 * (rate * (1 - rate) / kept.size) ** 0.5


def test_rows_keys_heads_and_seeds_are_uncorrelated():
    a = pattern(1)
    pairs = [(a[:, 1:], a[:, :-1]), (a[..., 1:], a[..., :-1]), (a[1:], a[:-1])]
    pairs += [(a[:, 1:, 1:], a[:, :-1, :-1]), (a[0], a[1].T), (a[1:], pattern(2)[:-1])]
    pairs += [(a, pattern(seed)) for seed in (0, 2, 1 + 2**32, 1 + 2**63)]
    for x, y in pairs:
        assert abs(np.corrcoef(x.ravel(), y.ravel())[0, 1]) < 4 / x.size**0.5
    between_rows = np.corrcoef(a.reshape(-1, 256))[np.triu_indices(1024, 1)]
    assert abs(between_rows.std() * 256**0.5 - 1) < 0.02
    assert abs(between_rows).max() < 0.35


@pytest.mark.parametrize("n_q", [1, 130])
def test_the_pattern_is_the_defined_one_at_every_width(width, n_q):
    np.testing.assert_array_equal(pattern(-7, n_q=n_q), dropout.kept(-7, 0.3, (4, n_q, 256)))


def test_backward_drops_the_same_weights():
    v = torch.eye(130, requires_grad=True)
    out = headwise.attention(torch.zeros(130, 1), torch.zeros(130, 1), v, dropout=0.5)
    out.backward(torch.eye(130))
    torch.testing.assert_close(v.grad.T, out)


def test_everything_can_be_dropped():
    assert not pattern(0, rate=1.0).any()
