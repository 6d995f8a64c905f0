"""Hidden keys are never read, wherever they lie."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
import torch
from cases import Case, check_backward, check_forward
from hypothesis import given, settings
from hypothesis import strategies as st

import headwise
from headwise import masks

N, D = 4096, 64
KEYS = np.arange(N)
OUTER = (KEYS < 100) | (KEYS >= N - 500)
PATTERNS = {
    "streaming": {"mask": masks.window(16, 0) | masks.prefix(4)},
    "padding": {"mask": masks.padding(OUTER[None])},
    "array": {"mask": OUTER},
    "bias": {"bias": np.where(OUTER, np.sin(KEYS), -np.inf)},
    "documents": {"mask": masks.documents(OUTER.astype(int))},
}


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("n_q", [1, 200])
@pytest.mark.parametrize("name", PATTERNS)
def test_keys_in_a_gap_may_be_unreadable(name, n_q):
    memory = mmap.mmap(-1, N * D * 4)
    k = torch.frombuffer(memory, dtype=torch.float32).view(N, D).normal_()
    q, readable = torch.randn(n_q, D, requires_grad=True), k.clone()
    gap = ctypes.c_void_p(k[1024].data_ptr()), ctypes.c_size_t(2048 * D * 4)
    assert ctypes.CDLL(None).mprotect(*gap, 0) == 0

    def results(k):
        out = headwise.attention(q, k, k, **PATTERNS[name])
        direct = headwise.attention(q.detach(), k, k, **PATTERNS[name])
        entropy = headwise.summarize(q, k, **PATTERNS[name]).entropy
        return out, direct, entropy, torch.autograd.grad(out.sum(), q)

    torch.testing.assert_close(results(k), results(readable))


def test_a_streaming_mask_is_linear_in_the_tokens():
    """Were every block of keys visited, this would take minutes."""
    x = torch.ones(1).expand(8_000_000, 1).requires_grad_()
    out = headwise.attention(x, x, x, **PATTERNS["streaming"])
    torch.testing.assert_close(out, x)
    assert torch.autograd.grad(out, x, x.detach())[0].isfinite().all()


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.sampled_from(["padding", "array", "bias", "documents"]))
def test_gaps_across_tile_boundaries(seed, kind):
    rng = np.random.default_rng(seed)
    n_q, n_k = int(rng.choice([1, 3, 40, 130])), int(rng.integers(130, 700))
    runs = np.cumsum(rng.random((2, 4, 1, n_k)) < rng.choice([0.005, 0.02, 0.2]), -1)
    shown = runs[:, : rng.choice([1, 4])] % 2 == rng.integers(2)
    options = {
        "padding": lambda: {"mask": masks.padding(shown[:, 0, 0]) & masks.causal()},
        "array": lambda: {"mask": masks.window(9, 0) | shown},
        "bias": lambda: {"bias": torch.tensor(np.where(shown, runs % 3 / 2, -np.inf))},
        "documents": lambda: {"mask": masks.documents(runs[:, 0, 0] % 3)},
    }[kind]()
    shapes = (2, 4, n_q, 8), *[(2, int(rng.choice([2, 4])), n_k, 8)] * 2
    case = Case(
        *(torch.tensor(rng.standard_normal(s), dtype=torch.float32) for s in shapes), options
    )
    check_forward(case)
    check_backward(case)
