import numpy as np
import pytest
import torch

import headwise
from headwise import masks


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def unaligned(x):
    shifted = np.frombuffer(bytearray(x.nbytes + 1), x.dtype, offset=1).reshape(x.shape)
    shifted[...] = x
    return shifted


@pytest.mark.parametrize("n_q", [1, 40])
@pytest.mark.parametrize(
    "store",
    [
        np.asfortranarray,
        unaligned,
        lambda x: np.flip(np.flip(x).copy()),
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    ],
    ids=["fortran", "unaligned", "negative strides", "big-endian", "read-only"],
)
def test_how_an_array_is_stored_does_not_matter(store, n_q):
    q, k, v, bias = normal(4, 2, 40, 40)
    plain = q[:, :n_q], k, v, bias[:, :n_q]
    stored = [store(x) for x in plain]
    results = [headwise.attention(*x[:3], bias=x[3]) for x in (plain, stored)]
    np.testing.assert_array_equal(*results)
    for before, after in zip(plain, stored, strict=True):
        np.testing.assert_array_equal(before, after)


def test_lists_and_integers_are_float64():
    out = headwise.attention([[1, 0]], np.eye(2, dtype=int), [[1], [3]])
    assert (type(out), out.dtype, out.shape) == (np.ndarray, np.float64, (1, 1))


def test_leading_axes_broadcast():
    q, k, v = normal(3, 1, 2, 5, 4), normal(2, 1, 6, 4), normal(6, 7)
    out = headwise.attention(q, k, v, mask=masks.lengths([6, 2]))
    assert out.shape == (3, 2, 2, 5, 7)
    np.testing.assert_allclose(
        out[2, 1], headwise.attention(q[2, 0], k[1, :, :2], v[:2]), atol=1e-6
    )


def test_memory_offsets_past_32_bits(tmp_path):
    sparse = np.memmap(tmp_path / "keys", np.float32, "w+", shape=(3, 2**30))
    k = sparse[:, :8]
    k[...] = normal(3, 8)
    for q in normal(1, 8), normal(20, 8):
        np.testing.assert_array_equal(headwise.attention(q, k, k), headwise.attention(q, +k, +k))


def test_joining_the_heads_of_a_models_output_copies_nothing():
    q = headwise.split_heads(normal(2, 9, 12), 3)
    out = headwise.attention(q, q, q)
    assert np.shares_memory(out, headwise.merge_heads(out))


def test_merging_parts_gives_the_whole_and_its_gradients():
    inputs = [torch.tensor(x).requires_grad_() for x in normal(3, 2, 30, 8)]
    q, k, v = inputs

    def part(start, stop, sinks=None):
        keys = k[:, start:stop], v[:, start:stop]
        options = {"mask": masks.causal(), "offset": -start, "return_lse": True}
        return headwise.attention(q, *keys, sinks=sinks, **options)

    merged = headwise.merge([part(0, 7), part(7, 7), part(7, 30, [0.5, 1.0])])
    results = [
        (out, lse, *torch.autograd.grad(out.square().sum() + lse.sum(), inputs))
        for out, lse in (merged, part(0, 30, [0.5, 1.0]))
    ]
    torch.testing.assert_close(*results)


def test_merging_only_empty_parts():
    out, lse = headwise.merge([(np.zeros((2, 3), np.float16), np.full(2, -np.inf))] * 2)
    assert out.dtype == np.float16 and not out.any() and (lse == -np.inf).all()


@pytest.mark.parametrize(
    "parts", [[], [np.zeros((2, 3))], [(np.zeros((2, 3)), np.zeros(3))]], ids=len
)
def test_merge_refuses_what_is_not_pairs(parts):
    with pytest.raises(ValueError, match="lse"):
        headwise.merge(parts)
