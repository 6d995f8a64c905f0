import gc
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import headwise
from headwise import masks

FREED = {"expected_exception": RuntimeError, "match": "storage was freed or resized"}


def inputs():
    q, k, v = (torch.randn(2, 2, 40, 16) for _ in "qkv")
    per_head = {"alibi": torch.rand(2), "sinks": torch.rand(2), "offset": torch.tensor([0, 1])}
    return {
        "q": q,
        "k": k,
        "v": v,
        "mask": torch.rand(40, 40) < 0.5,
        "bias": torch.randn(40, 40),
        **per_head,
    }


@pytest.mark.parametrize("name", inputs())
@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("function", ["attention", "weights", "summarize", "backward", "op"])
def test_freed_storage_is_an_error(name, share, function):
    given = inputs()
    if function in ("weights", "summarize"):
        given = {key: x for key, x in given.items() if key != "v"}
        name = "k" if name == "v" else name
    if function == "backward":
        out = headwise.attention(**{**given, "q": given["q"].requires_grad_()})
    storage = given[name].untyped_storage()
    storage.resize_(int(storage.nbytes() * share))
    with pytest.raises(RuntimeError, match="storage"):
        if function == "backward":
            out.sum().backward()
        elif function == "op":
            with FlopCounterMode(display=False):
                headwise.attention(**given)
        else:
            getattr(headwise, function)(**given)


@pytest.mark.parametrize("kept", [0, 64, 2 * 40 * 3 * 2 * 16 * 4 - 4])
def test_a_cached_launch_checks_a_view_of_a_fused_projection(kept):
    q, k, v = torch.randn(2, 40, 3, 2, 16).permute(2, 0, 3, 1, 4)
    headwise.attention(q, k, v)
    k.untyped_storage().resize_(kept)
    with pytest.raises(**FREED):
        headwise.attention(q, k, v)


def under_autocast(x):
    with torch.autocast("cpu"):
        headwise.attention(x, x, x)


def as_cached_context(x):
    layer, cache = headwise.nn.MultiHeadAttention(4, 1), headwise.KVCache()
    for context in torch.ones(x.shape), x:
        layer(torch.ones(1, 4), context, cache=cache)


def as_attn_mask(x):
    layer = headwise.compat.MultiheadAttention(4, 1)
    layer(torch.ones(64, 4), *[torch.ones(4, 4)] * 2, attn_mask=x, need_weights=False)


@pytest.mark.parametrize(
    ("dtype", "use"),
    [
        (torch.float16, under_autocast),
        (torch.float32, as_cached_context),
        (torch.bool, as_attn_mask),
        (torch.int32, lambda x: headwise.attention(x, x, x)),
        (torch.float64, lambda x: headwise.attention(x, x, x, backend="reference")),
        (torch.float32, lambda x: headwise.KVCache().append(x, x)),
        (torch.float32, lambda x: headwise.merge([(x, torch.ones(64))])),
    ],
)
def test_freed_storage_is_not_passed_on_to_torch_either(dtype, use):
    x = torch.ones(64, 12, dtype=dtype)[:, 4:8]
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        use(x)


@pytest.mark.parametrize("make", [masks.padding, masks.lengths])
def test_a_freed_tensor_makes_no_mask(make):
    given = torch.ones(64, 40, dtype=torch.long)
    given.untyped_storage().resize_(0)
    with pytest.raises(**FREED):
        make(given)


@pytest.mark.parametrize("name", inputs())
def test_a_tensor_can_still_be_resized_after_a_call(name):
    given = inputs()
    headwise.attention(**given)
    assert given[name].resize_(100_000).shape == (100_000,)


@pytest.mark.parametrize("traced", [False, True])
def test_autograds_zero_tensor_gives_zero_gradients(traced):
    q = torch.randn(2, 40, 16, requires_grad=True)
    with FlopCounterMode(display=False) if traced else torch.enable_grad():
        out, lse = headwise.attention(q, q, q, return_lse=True)
    (out.sgn().sum() + lse.sgn().sum()).backward()
    assert not q.grad.any()


def test_no_cache_keeps_a_large_mask_alive():
    n = 2**20
    q, k = np.ones((1, 1, 1, 2), np.float32), np.ones((1, 1, n, 2), np.float32)
    real = np.arange(n)[None] % 7 > 0
    headwise.attention(q, k, k, mask=masks.padding(real))
    tracemalloc.start()
    try:
        for step in range(10):
            headwise.attention(q, k, k, mask=masks.padding(real), scale=1.0 + step)
            headwise.attention(k[:, :, step:], q, q, mask=masks.causal())
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < n
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("first", range(0, 120, 30))
def test_random_calls_against_guard_pages(first):
    import fuzz

    assert not fuzz.main(30, first)


def test_keys_far_below_a_sink_still_count():
    x = torch.ones(1, 1, 1)
    out = headwise.attention(0 * x, x, x, sinks=[60.0])
    assert out.item() == pytest.approx(np.exp(-60), rel=1e-5, abs=0)
