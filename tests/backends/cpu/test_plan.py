"""A call reuses the plan of an earlier one, which must never change its result."""

import ctypes
import itertools
import threading
from collections import OrderedDict

import numpy as np
import pytest
import torch
from cases import laid_out

import headwise
from headwise import masks
from headwise.backends.cpu import forward_pass, plan, threads
from headwise.backends.cpu.abi import KernelArgs
from headwise.backends.cpu.jit.disk_cache import Kernel
from headwise.compat.flash_attn import flash_attn_with_kvcache


@pytest.mark.parametrize("in_numpy", [False, True])
def test_calls_that_differ_in_one_thing_each_get_their_own_result(in_numpy):
    rng, reused = np.random.default_rng(0), masks.lengths([3, 5])
    options = [
        dict,
        lambda: {"scale": 0.1},
        lambda: {"mask": masks.causal()},
        lambda: {"mask": masks.causal(), "offset": 0},
        lambda: {"mask": masks.window(1, 0)},
        lambda: {"mask": reused},
        lambda: {"mask": masks.lengths(rng.integers(0, 21, 2))},
        lambda: {"mask": masks.causal(), "offset": rng.integers(0, 9, 2)},
    ]
    kinds = ("plain", "tokens first", "sliced"), (torch.float32, torch.float16), (1, 20), options
    for layout, dtype, n_q, make, _again in itertools.product(*kinds, range(3)):
        inputs = [laid_out(rng, (2, 3, n, 8), dtype, layout) for n in (n_q, 20, 20)]
        inputs, chosen = [x.numpy() if in_numpy else x for x in inputs], make()
        planned, _lse = headwise.attention(*inputs, return_lse=True, **chosen)
        torch.testing.assert_close(headwise.attention(*inputs, **chosen), planned, rtol=0, atol=0)


def test_a_repeated_call_whose_keys_are_split():
    rng = np.random.default_rng(0)
    for _ in range(3):
        q, k, v = (rng.standard_normal((2, n, 8), np.float32) for n in (1, 4000, 4000))
        exact = headwise.attention(q, k, v, backend="reference")
        np.testing.assert_allclose(headwise.attention(q, k, v), exact, atol=1e-6)


def test_each_call_has_an_output_of_its_own():
    x = torch.ones(2, 4)
    first, second, third = (headwise.attention(x, x, x * n) for n in (1, 2, 3))
    assert (first[0, 0], second[0, 0], third[0, 0]) == (1, 2, 3)


@pytest.fixture
def misses(monkeypatch):
    """The calls that were validated and planned in full."""
    calls, build = [], forward_pass.build
    monkeypatch.setattr(plan, "_cache", OrderedDict())
    monkeypatch.setattr(forward_pass, "build", lambda *call: calls.append(call) or build(*call))
    return calls


@pytest.mark.parametrize(
    "options",
    [
        lambda n: {},
        lambda n: {"mask": masks.window(40, 0), "softcap": 2.0},
        lambda n: {"mask": masks.causal(), "offset": n - 1},
        lambda n: {"mask": masks.padding(np.arange(n) % np.array([[3], [50]]) > 0)},
    ],
)
@pytest.mark.parametrize("copied", [False, True])
def test_the_layers_of_a_decoding_step_share_a_plan(misses, options, copied):
    q, k, v = torch.randn(2, 4, 1, 8), torch.randn(2, 2, 4000, 8), torch.randn(2, 2, 4000, 8)
    lengths = 1, 2, 2, 33, 65, 1919, 1920, 4000, 0, 7  # into split-K, and out of it
    caches = [
        [x[:, :, :n].contiguous() if copied else x[:, :, :n] for x in (k, v)] for n in lengths
    ]
    for n, kv in zip(lengths, caches, strict=True):
        given = options(n)
        expected = headwise.attention(q, *kv, return_lse=True, **given)[0]
        headwise.attention(-q, *kv, **given)
        misses.clear()
        assert torch.equal(headwise.attention(q, *kv, **given), expected)
        assert not misses


@pytest.mark.parametrize(
    ("k", "v", "options"),
    [
        ((2, 9, 8), (2, 8, 8), {}),
        ((2, 9, 7), (2, 9, 8), {}),
        ((3, 9, 8), (3, 9, 8), {}),
        ((2, 9, 8), (2, 9, 8), {"offset": 1.0}),
        ((2, 9, 8), (2, 9, 8), {"offset": 2**40}),
        ((2, 9, 8), (2, 9, 8), {"mask": masks.lengths([10])}),
    ],
)
def test_launch_arguments_are_still_checked(k, v, options):
    q, valid = torch.ones(2, 1, 8), torch.ones(2, 10, 8)
    headwise.attention(q, valid, valid, offset=1)
    with pytest.raises((headwise.ShapeError, TypeError)):
        headwise.attention(q, torch.ones(k), torch.ones(v), **{"offset": 1, **options})


def test_keys_of_another_shape_get_a_new_plan():
    q = torch.randn(4, 1, 8)
    for kv_heads, d_v in (4, 8), (2, 8), (2, 5), (4, 8):
        k, v = torch.randn(kv_heads, 9, 8), torch.randn(kv_heads, 9, d_v)
        exact = headwise.attention(q, k, v, backend="reference")
        torch.testing.assert_close(headwise.attention(q, k, v), exact)


def test_the_least_recently_used_plan_goes_first(misses, monkeypatch):
    monkeypatch.setattr(plan, "_MAX_CACHED", 2)
    for n in 1, 2, 1, 3, 1, 2:
        headwise.attention(*[torch.ones(n, 4)] * 3)
    assert [call[0].shape[0] for call in misses] == [1, 2, 3, 2]


def python_step(n_jobs, run_job):
    """A step whose kernel is a Python function. A thread for which it returns False gives up."""
    lock = threading.Lock()

    def kernel(address):
        args = KernelArgs.from_address(address)
        while run_job(None) is not False:
            with lock:
                job, args.next_job = args.next_job, args.next_job + 1
            if job >= n_jobs:
                break
            run_job(job)

    entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel)
    step = plan.Step("driver", "float32", KernelArgs(n_jobs=n_jobs), 2**22)
    step.kernel = Kernel(ctypes.cast(entry, ctypes.c_void_p).value, entry)
    step.referenced.append(entry)
    return step


def test_a_step_starts_when_the_jobs_before_it_are_finished():
    finished, seen = [], []

    def slow_job(job):
        if job is not None:
            threading.Event().wait(0.02 * (job == 0))
            finished.append(job)

    plan.Plan(
        [python_step(3, slow_job), python_step(4, lambda _: seen.append(len(finished)))]
    ).run()
    assert set(seen) == {3}


@pytest.mark.skipif(threads.available() < 2, reason="it needs two threads")
def test_one_thread_finishes_a_plan_if_another_gets_no_memory():
    done, caller = [], threading.get_ident()

    def run_job(job):
        done.extend([] if job is None else [job])
        return threading.get_ident() == caller

    plan.Plan([python_step(2, run_job), python_step(3, run_job)]).run()
    assert done == [0, 1, 0, 1, 2]


def test_a_plan_for_which_no_thread_gets_memory_stops_there():
    later = []
    with pytest.raises(MemoryError):
        plan.Plan([python_step(2, lambda _: False), python_step(2, later.append)]).run()
    assert not later


def test_one_long_sequence_does_not_multiply_the_others_scratch(monkeypatch):
    sizes, make = [], plan.Plan.__init__

    def noting(self, steps, size=0):
        sizes.append(size)
        make(self, steps, size)

    monkeypatch.setattr(plan.Plan, "__init__", noting)
    lengths, q = torch.tensor([40_000] + [30] * 63), torch.randn(64, 1, 2, 8)
    k = torch.randn(1, 40_000, 2, 8).expand(64, -1, -1, -1)
    out = flash_attn_with_kvcache(q, k, k, cache_seqlens=lengths)
    together = sum(sizes)
    sizes.clear()
    alone = [
        flash_attn_with_kvcache(q[part], k[part], k[part], cache_seqlens=lengths[part])
        for part in (slice(1), slice(1, None))
    ]
    assert torch.equal(out, torch.cat(alone))
    assert 0 < together <= sum(sizes)
