"""Every CPU kernel against the float64 reference, with nothing but NumPy and pytest.

`make emulate` runs this on Windows and on Arm, where there is no torch. It keeps to float32 and
float16, which share their kernels, because compiling under emulation is slow.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import headwise
from headwise import masks, reference
from headwise.backends import cpu
from headwise.backends.cpu import isa, schedule, threads
from headwise.core import problem
from headwise.core.options import Options

ULPS = 4
# name: (n_q, n_k, the kernel that runs, whether with split-K). No size fills its last tile.
PATHS = {
    "prefill": (131, 197, "prefill", False),
    "prefill, split-K": (23, 2003, "prefill", True),
    "decode": (1, 197, "decode", False),
    "decode, split-K": (1, 2003, "decode", True),
}
OPTIONS = {
    "plain": lambda rng, n_q, n_k: {},
    "causal": lambda rng, n_q, n_k: {"mask": masks.causal()},
    "streaming": lambda rng, n_q, n_k: {"mask": masks.window(40, 0) | masks.prefix(4)},
    "padding": lambda rng, n_q, n_k: {"mask": masks.padding(rng.random((2, n_k)) < 0.7)},
    "empty rows": lambda rng, n_q, n_k: {"mask": masks.lengths([0, n_k - 5])},
    "array": lambda rng, n_q, n_k: {"mask": rng.random((n_q, n_k)) < 0.5},
    "bias": lambda rng, n_q, n_k: {"bias": rng.standard_normal((4, n_q, n_k), np.float32)},
    "dropout": lambda rng, n_q, n_k: {"dropout": 0.2, "seed": 2**40 + 7},
    "softcap, ALiBi, sinks": lambda rng, n_q, n_k: {
        "softcap": 5.0,
        "alibi": rng.random(4, np.float32) / 8,
        "sinks": rng.standard_normal(4, np.float32),
    },
}
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float16"])


def sample(n_q, n_k, dtype="float32", option="plain"):
    """q, k, v and the options: a batch of 2, GQA with 4 query and 2 KV heads, and a strided q."""
    rng = np.random.default_rng(0)
    shapes = (2, n_q, 4, 24), (2, 2, n_k, 24), (2, 2, n_k, 17)
    q, k, v = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
    return q.swapaxes(1, 2), k, v, OPTIONS[option](rng, n_q, n_k)


def assert_accurate(name, got, exact, plain, dtype, factor=2):
    """The largest error is at most `factor` times the plain computation's, plus a few ulps."""
    assert got.shape == exact.shape, name
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(got[~finite], exact[~finite], name)
    error, plain_error = (np.abs(x[finite] - exact[finite]).max() for x in (got, plain))
    allowed = factor * plain_error + ULPS * float(np.finfo(dtype).eps) * np.abs(exact[finite]).max()
    assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def textbook_gradients(call, d_out, dtype):
    """(dq, dk, dv, d_bias) by the chain rule, in `dtype`. Softcap and sinks are left out."""
    steps, group = reference.attention(call, dtype), call.sizes.group
    q, d_out = call.q.astype(dtype), d_out.astype(dtype)
    k, v = (x.astype(dtype).repeat(group, -3) for x in (call.k, call.v))
    softmax, _ = reference.softmax(steps.masked, np.full((1, 1), -np.inf, dtype))
    delta = (d_out * steps.out).sum(-1, keepdims=True)
    d_logits = steps.weights * (d_out @ v.swapaxes(-1, -2)) - softmax * delta
    d_scores = d_logits * call.options.scale
    dk, dv = d_scores.swapaxes(-1, -2) @ q, steps.weights.swapaxes(-1, -2) @ d_out
    dk, dv = (x.reshape(len(x), -1, group, *x.shape[-2:]).sum(2) for x in (dk, dv))
    return d_scores @ k, dk, dv, d_logits.sum(0)


def gradients(call, d_out):
    """Through the backend, since autograd needs torch."""
    out, stats = cpu.forward(call, wide=True)
    with_bias = call.options.bias is not None
    dq, dk, dv, d_bias, _ = cpu.backward(call, out, stats, d_out, None, with_bias=with_bias)
    if not with_bias:
        return dq, dk, dv
    return dq, dk, dv, d_bias.reshape(-1, *d_bias.shape[-3:]).sum(0)


@pytest.mark.parametrize("path", PATHS)
def test_the_sizes_take_the_path_that_they_are_named_for(path):
    n_q, n_k, kernel, is_split = PATHS[path]
    sizes = problem.build(*sample(n_q, n_k)[:3], Options()).sizes
    plan = schedule.plan_forward(sizes, isa.current(), 4, 1)
    assert (plan.kernel, plan.splits > 1) == (kernel, is_split)


@each_dtype
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("path", PATHS)
def test_forward(path, option, dtype):
    q, k, v, options = sample(*PATHS[path][:2], dtype, option)
    call = problem.build(q, k, v, Options(**options))
    exact, plain = reference.attention(call), reference.attention(call, np.dtype(dtype))
    out, lse = headwise.attention(q, k, v, return_lse=True, **options)
    assert out.dtype == dtype
    assert_accurate("out", out, exact.out, plain.out, dtype)
    assert_accurate("lse", lse, exact.lse, plain.lse, dtype)
    for _ in range(2):  # the second call may come from the launch cache
        np.testing.assert_array_equal(headwise.attention(q, k, v, **options), out)


@each_dtype
@pytest.mark.parametrize("option", ["plain", "causal", "empty rows", "array", "bias", "dropout"])
def test_backward(option, dtype):
    q, k, v, options = sample(67, 131, dtype, option)
    call = problem.build(q, k, v, Options(**options))
    d_out = np.random.default_rng(1).standard_normal((2, 4, 67, 17)).astype(dtype)
    exact, plain = (textbook_gradients(call, d_out, np.dtype(x)) for x in ("float64", dtype))
    names = "dq", "dk", "dv", "d_bias"
    for name, *three in zip(names, gradients(call, d_out), exact, plain, strict=False):
        assert_accurate(name, *three, dtype, factor=3)


@each_dtype
@pytest.mark.parametrize("option", ["causal", "padding", "bias"])
def test_weights_and_summaries(option, dtype):
    q, k, v, options = sample(70, 130, dtype, option)
    call = problem.build(q, k, v, Options(**options))
    w = reference.attention(call).weights
    summary = headwise.summarize(q, k, top_k=3, grid=(7, 10), **options)
    cells = w.reshape(2, 4, 7, 10, 10, 13)
    wanted = {
        "entropy": -(w * np.log(np.where(w > 0, w, 1))).sum(-1),
        "distance": (w * reference.distances(call)).sum(-1),
        "received": w.sum(-2),
        "top_weights": -np.sort(-w)[..., :3],
        "grid_sum": cells.sum((-3, -1)),
        "grid_max": cells.max((-3, -1)),
    }
    for name, exact in wanted.items():
        np.testing.assert_allclose(getattr(summary, name), exact, 1e-5, 1e-7, err_msg=name)
    at_top_keys = np.take_along_axis(w, summary.top_keys, -1)
    np.testing.assert_allclose(at_top_keys, wanted["top_weights"], 1e-5)
    np.testing.assert_allclose(headwise.weights(q, k, **options), w, 1e-5, 1e-7)


def test_every_float16_value_comes_back_unchanged():
    v = np.arange(2**16).astype(np.uint16).view(np.float16).reshape(1024, 1, 64)
    zeros = np.zeros_like(v)
    np.testing.assert_array_equal(headwise.attention(zeros, zeros, v), v)


def test_nan_behind_the_mask_does_not_reach_the_output():
    q, k, v, _ = sample(70, 130)
    mask = masks.lengths([100, 100])
    clean = headwise.attention(q, k, v, mask=mask)
    k[..., 100:, :] = v[..., 100:, :] = np.nan
    np.testing.assert_array_equal(headwise.attention(q, k, v, mask=mask), clean)


@pytest.mark.parametrize("path", PATHS)
def test_the_thread_pool_gives_the_bits_of_one_thread(monkeypatch, path):
    if (n_threads := threads.available()) == 1:
        pytest.skip("there is only one thread")
    q, k, v, options = sample(*PATHS[path][:2], option="dropout")
    call, outputs = problem.build(q, k, v, Options(**options)), []
    for count in 1, n_threads:
        monkeypatch.setattr(threads, "worth", lambda work, count=count: count)
        outputs.append(cpu.forward(call)[0])
    np.testing.assert_array_equal(*outputs)


def test_several_python_threads_at_once():
    def attend(n):
        return headwise.attention(*sample(n, n)[:3], mask=masks.causal())

    lengths = range(100, 180, 10)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(attend, lengths))
    for n, out in zip(lengths, together, strict=True):
        np.testing.assert_array_equal(out, attend(n))
