import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import cases, check_backward
from hypothesis import given, settings
from hypothesis import strategies as st

import headwise
from headwise import masks
from headwise.backends.cpu import isa, schedule, threads
from headwise.backends.cpu.abi import KernelArgs
from headwise.backends.cpu.jit.disk_cache import Kernel
from headwise.core.sizes import Sizes


def plan_for(monkeypatch, n_threads):
    """Cut jobs as for that many threads, and run them on those that there are."""
    run, real = threads.run, threads.available()
    monkeypatch.setattr(threads, "worth", lambda work: n_threads)
    monkeypatch.setattr(threads, "run", lambda kernel, args, n, *_: run(kernel, args, min(n, real)))


def sample(n_q, n_k):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, n, 24, generator=generator) for n in (n_q, n_k, n_k)]


@pytest.mark.parametrize(("n_q", "n_k"), [(1, 5000), (40, 5000), (700, 700)])
def test_the_output_has_the_same_bits_on_any_number_of_threads(monkeypatch, n_q, n_k):
    outputs = []
    for n_threads in 1, 2, 64:
        with monkeypatch.context() as patch:
            plan_for(patch, n_threads)
            options = {"mask": masks.causal(), "dropout": 0.1, "seed": 3}
            outputs.append(headwise.attention(*sample(n_q, n_k), **options))
    assert all(torch.equal(outputs[0], other) for other in outputs)


@settings(max_examples=25)
@given(cases(dtypes=(torch.float32,), lengths=(130, 257, 400)), st.sampled_from([2, 3, 64]))
def test_gradients_are_right_however_the_work_is_cut(case, n_threads):
    with pytest.MonkeyPatch.context() as patch:
        plan_for(patch, n_threads)
        check_backward(case)


def test_summaries_are_the_same_however_the_work_is_cut(monkeypatch):
    q, k, _ = sample(700, 700)
    results = []
    for n_threads in 1, 5:
        with monkeypatch.context() as patch:
            plan_for(patch, n_threads)
            results.append(vars(headwise.summarize(q, k, top_k=2, grid=(9, 9))))
    torch.testing.assert_close(*results)


def test_gradients_have_the_same_bits_on_every_run():
    inputs = [x.requires_grad_() for x in (*sample(700, 700), torch.zeros(700))]

    def gradients():
        out = headwise.attention(*inputs[:3], bias=inputs[3], mask=masks.causal())
        return torch.autograd.grad(out.square().sum(), inputs)

    first = gradients()
    for _ in range(5):
        torch.testing.assert_close(gradients(), first, rtol=0, atol=0)


def test_one_head_has_a_job_for_every_thread():
    sizes = Sizes((), 1, 1, 8192, 8192, 64, 64)
    assert schedule.plan_forward(sizes, isa.current(), 4, 64).n_blocks >= 64
    assert schedule.plan_backward(sizes, 1, isa.current(), 4, 64).parts == 64


def test_several_python_threads_at_once():
    mask = masks.causal()

    def attend(n):
        return headwise.attention(*sample(n, n), mask=mask)

    lengths = list(range(200, 400, 10))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(attend, lengths))
    torch.testing.assert_close(together, [attend(n) for n in lengths], rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(1, 1), (19, 1), (1, 9000), (7, 1, 1)])
def test_grouped_heads_do_not_race_for_a_shared_bias(shape):
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(7, 19, 8, generator=generator), torch.randn(1, 9000, 8, generator=generator)
    bias = torch.zeros(shape, requires_grad=True)

    def gradient(backend):
        out, lse = headwise.attention(q, k, k, bias=bias, return_lse=True, backend=backend)
        return torch.autograd.grad(out.sum() + lse.sum(), bias)

    exact = gradient("reference")
    for _ in range(20):
        torch.testing.assert_close(gradient("cpu"), exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("pool", ["openmp", "python"])
def test_no_more_threads_enter_a_kernel_than_it_was_given(monkeypatch, pool):
    entered = []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def entry(address):
        entered.append(threading.get_ident())
        KernelArgs.from_address(address).next_job = 10

    monkeypatch.setattr(threads, "_wanted", lambda: 5)
    if pool == "python":
        monkeypatch.setattr(threads.openmp, "launcher", lambda with_torch: None)
    with ThreadPoolExecutor(5) as executor:
        monkeypatch.setattr(threads, "_executor", lambda: executor)
        kernel = Kernel(ctypes.cast(entry, ctypes.c_void_p).value, entry)
        threads.run(kernel, KernelArgs(n_jobs=10), 3)
    assert 1 <= len(entered) <= 3
