import copy
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from headwise import KVCache, ShapeError, attention, masks

libraries = pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])


def heads(n, batch=2, seed=0):
    return np.random.default_rng(seed).standard_normal((batch, 2, n, 4))


@libraries
def test_decoding_token_by_token_equals_one_causal_pass(convert):
    q, k, v = (convert(heads(40, seed=seed)) for seed in range(3))
    whole, cache = attention(q, k, v, mask=masks.causal()), KVCache()
    for step in [slice(0, 5), slice(5, 8), *(slice(i, i + 1) for i in range(8, 40))]:
        held = cache.append(k[:, :, step], v[:, :, step])
        assert_close(attention(q[:, :, step], *held, mask=masks.causal()), whole[:, :, step])
    assert cache.length == 40


@libraries
def test_appending_copies_each_token_a_bounded_number_of_times(convert):
    cache, token, copied = KVCache(), convert(heads(1)), 0
    last, _ = cache.append(token, token)
    for _ in range(1000):
        k, _ = cache.append(token, token)
        copied += 0 if np.may_share_memory(np.asarray(k), np.asarray(last)) else last.shape[2]
        last = k
    assert copied < 3 * cache.length


@libraries
def test_reorder_and_crop(convert):
    cache, k, token = KVCache(), convert(heads(5)), convert(heads(1, batch=3))
    cache.append(k, -k)
    cache.reorder(torch.tensor([1, 1, 0]))
    cache.crop(3)
    expected = convert(np.concatenate([k[[1, 1, 0], :, :3], token], 2))
    assert_close(cache.append(token, -token), (expected, -expected))
    cache.crop(0)
    assert_close(cache.append(k, k)[0], k)


@libraries
@pytest.mark.parametrize(
    "fork", [copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_copies_go_their_own_way(convert, fork):
    cache, token = KVCache(), convert(heads(1))
    cache.append(token, token)
    other = fork(cache)
    mine, theirs = cache.append(2 * token, token)[0], other.append(3 * token, token)[0]
    assert_close(mine[:, :, 1:], 2 * token)
    assert_close(theirs, convert(np.concatenate([token, 3 * token], 2)))


@pytest.mark.parametrize("learned", ["q", "qk"])
def test_gradients_flow_through_earlier_steps(learned):
    q, k = (torch.tensor(heads(4, seed=ord(n)), requires_grad=n in learned) for n in "qk")
    cache, leaves = KVCache(), (q, k)[: len(learned)]
    steps = [attention(q[:, :, [i]], *cache.append(k[:, :, [i]], k[:, :, [i]])) for i in range(4)]
    outs = torch.cat(steps, 2), attention(q, k, k, mask=masks.causal())
    assert_close(*(torch.autograd.grad(out.sin().sum(), leaves) for out in outs))


def test_overwriting_keys_that_backward_needs_raises():
    cache, k = KVCache(), torch.tensor(heads(2))
    out = attention(k.clone().requires_grad_(), *cache.append(k, k))
    cache.crop(1)
    cache.append(k, k)
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_torchs_modes_may_change_between_steps():
    cache, token = KVCache(), torch.tensor(heads(1), requires_grad=True)
    for mode in [torch.inference_mode, torch.no_grad, torch.enable_grad, torch.no_grad] * 2:
        with mode():
            k, _ = cache.append(token, token)
    assert_close(k, token.expand(-1, -1, 8, -1))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda c: c.append(heads(1, 1), heads(1, 1)), ShapeError, r"holds \(2, 2, tokens, 4\)"),
        (lambda c: c.append(heads(1), heads(1)[..., :1]), ShapeError, "v has shape"),
        (lambda c: c.append(heads(1), heads(2)), ShapeError, "must both be"),
        (lambda c: c.append(*[heads(1).astype("float32")] * 2), TypeError, "NumPy float64"),
        (lambda c: c.append(*[torch.tensor(heads(1))] * 2), TypeError, "NumPy float64"),
        (lambda c: c.append(heads(1), heads(1).astype("float32")), TypeError, "and NumPy float32"),
        (lambda c: c.reorder([0, 2]), ShapeError, "holds 2"),
        (lambda c: c.reorder([-1]), ShapeError, "holds -1"),
        (lambda c: c.reorder([True, False]), TypeError, "integer"),
        (lambda c: c.reorder(0), ShapeError, "a list"),
        (lambda c: c.crop(4), ValueError, "holds 3"),
        (lambda c: c.crop(-1), ValueError, "at least 0"),
    ],
)
def test_a_mistake_leaves_the_cache_unchanged(mistake, error, message):
    cache = KVCache()
    cache.append(heads(3), heads(3))
    with pytest.raises(error, match=message):
        mistake(cache)
    assert_close(cache.append(heads(0), heads(0)), (heads(3), heads(3)))
