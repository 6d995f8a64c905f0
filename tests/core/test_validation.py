import numpy as np
import pytest
import torch

import headwise
from headwise import ShapeError, masks
from headwise.backends.cpu import threads


@pytest.fixture(autouse=True)
def no_kernel_may_run(monkeypatch):
    monkeypatch.setattr(threads, "run", lambda *_: pytest.fail("a kernel ran"))


def zeros(*shape):
    return np.broadcast_to(np.float32(0), shape)


Q, K = zeros(2, 4, 3, 8), zeros(2, 2, 5, 8)


@pytest.mark.parametrize(
    ("q", "k", "v", "error", "message"),
    [
        (zeros(8), K, K, ShapeError, "q needs at least two axes"),
        (Q, zeros(2, 2, 5, 7), K, ShapeError, "head size 8 .* k has 7"),
        (Q, K, zeros(2, 2, 6, 8), ShapeError, "k has 5 tokens .* v has 6"),
        (Q, K, zeros(2, 1, 5, 8), ShapeError, "k has 2 heads .* v has 1"),
        (zeros(2, 3, 3, 8), K, K, ShapeError, "3 heads .* k's 2"),
        (zeros(3, 4, 3, 8), K, K, ShapeError, "k has size 2 on axis -4.* 3"),
        (zeros(1, 1025), zeros(1, 1025), zeros(1, 1), ShapeError, "limit of 1024"),
        (zeros(1, 1), zeros(2**31, 1), zeros(2**31, 1), ShapeError, "2147483648 tokens"),
        (zeros(2**20, 2**30, 1), zeros(1, 1), zeros(1, 1), ShapeError, "exceeds the limit"),
        (zeros(*[1] * 12), zeros(1, 1), zeros(1, 1), ShapeError, "9 axes"),
        ([[1, 2], [3]], K, K, ShapeError, "not a rectangular array"),
        (Q, K.astype(np.float64), K, TypeError, "same dtype, got float32 and float64"),
        (Q.astype(complex), K, K, TypeError, "complex128"),
        ("text", K, K, TypeError, "q must be float32"),
        (Q, None, K, TypeError, "k must be float32"),
        (Q, torch.zeros(K.shape), K, TypeError, "both be torch tensors"),
        (torch.zeros(Q.shape), K, K, TypeError, "both be torch tensors"),
        (torch.zeros(1, 1), *torch.zeros(2, 1, 1, device="meta"), ValueError, "same device"),
        (torch.eye(2).to_sparse(), torch.eye(2), torch.eye(2), TypeError, "sparse"),
    ],
)
def test_bad_arrays(q, k, v, error, message):
    with pytest.raises(error, match=message):
        headwise.attention(q, k, v)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": zeros(3, 5)}, TypeError, "bias="),
        ({"mask": np.ones((2, 5), int)}, TypeError, "masks.padding"),
        ({"mask": "causal"}, TypeError, r"masks.causal\(\)"),
        ({"mask": masks.causal}, TypeError, r"masks.causal\(\)"),
        ({"mask": np.ones((2, 3, 5), bool)}, ShapeError, "batch or the heads"),
        ({"mask": np.ones((3, 4), bool)}, ShapeError, "size 4 on the n_k axis.* 5"),
        ({"mask": np.ones((2, 1, 1, 3, 5), bool)}, ShapeError, "more axes"),
        ({"mask": torch.ones(5, dtype=bool, device="meta")}, ValueError, "same device"),
        ({"mask": masks.lengths([5, 6])}, ShapeError, "holds 6, outside 0 to 5"),
        ({"mask": masks.lengths([-1, 2])}, ShapeError, "holds -1"),
        ({"mask": masks.lengths([1, 2, 3])}, ShapeError, "3 entries.* size 2"),
        ({"mask": masks.lengths([1.5, 2])}, TypeError, "integer"),
        ({"mask": masks.lengths([1, 2]) & masks.causal()}, ValueError, "needs offset="),
        ({"mask": masks.prefix(-1)}, ShapeError, "holds -1"),
        ({"mask": masks.padding(np.ones((2, 3)))}, ShapeError, r"\(2, 3\).* \(2, 5\)"),
        ({"mask": masks.padding(np.full((2, 5), -1e9))}, ValueError, "bias="),
        ({"mask": masks.documents([0, 1])}, ShapeError, "one id for each key"),
        ({"mask": masks.packed([0, 3])}, ShapeError, "needs cu_k"),
        ({"mask": masks.packed([0, 3], [0, 6])}, ShapeError, "ends at 6"),
        ({"mask": masks.packed([0, 3], [0, 2, 5])}, ShapeError, "1 sequences .* 2"),
        ({"mask": masks.packed([2, 1], [0, 5])}, ValueError, "start at 0"),
        ({"offset": 2**40}, ShapeError, "exceeds the limit"),
        ({"offset": [1, 2, 3]}, ShapeError, "3 entries"),
        ({"offset": 0.5}, TypeError, "integer"),
        ({"bias": zeros(3, 3, 5)}, ShapeError, "size 3 on the heads axis"),
        ({"bias": np.ones(5, bool)}, TypeError, "bias must be float32"),
        ({"bias": torch.zeros(5, requires_grad=True)}, TypeError, "requires grad"),
        ({"scale": float("nan")}, ValueError, "finite"),
        ({"scale": [1, 2]}, TypeError, "a number"),
        ({"softcap": 0}, ValueError, "None turns it off"),
        ({"alibi": [1, 2]}, ShapeError, "4 heads"),
        ({"sinks": zeros(3, 4)}, ShapeError, "batch axis"),
        ({"dropout": 1.5}, ValueError, "probability"),
        ({"dropout": True}, TypeError, "a number"),
        ({"offset": np.uint64(2**64 - 1)}, ValueError, "does not fit in int64"),
        ({"mask": np.ones((2, 5), bool)}, ShapeError, "masks.padding"),
        ({"dropout": 0.5, "seed": "x"}, TypeError, "seed"),
        ({"backend": "cuda"}, ValueError, "auto, cpu, triton, reference"),
        ({"backend": "triton"}, TypeError, "torch tensors"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        headwise.attention(Q, K, K, **options)


def test_the_reference_refuses_a_huge_matrix():
    x = zeros(20_000, 1)
    with pytest.raises(ShapeError, match="over the limit"):
        headwise.attention(x, x, x, backend="reference")


@pytest.mark.parametrize("name", ["v", "bias"])
def test_a_tensor_without_memory_is_neither_read_nor_ignored(name):
    call = {"q": torch.ones(3, 3), "k": torch.ones(3, 3), "v": torch.ones(3, 3)}
    with pytest.raises(TypeError, match="no memory"):
        headwise.attention(**call | {name: torch._efficientzerotensor(3, 3)})


@pytest.mark.parametrize("scale", [1e-46, -1e-39, 1e39])
def test_a_scale_that_float32_cannot_hold(scale):
    with pytest.raises(ValueError, match="float32 cannot hold"):
        headwise.attention(Q, K, K, scale=scale)
