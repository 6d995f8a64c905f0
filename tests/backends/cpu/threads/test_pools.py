"""Thread counts and forks, which only a process of its own can show."""

import re
import sys

import pytest
from subprocesses import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

PREAMBLE = """
import os, signal, sys, threading, time, traceback
import numpy as np, headwise
from headwise.backends.cpu import threads

x = np.random.default_rng(0).standard_normal((4, 300, 16), np.float32)
exact = headwise.attention(x, x, x, backend="reference")

def attend():
    assert abs(headwise.attention(x, x, x) - exact).max() < 1e-5

def thread_ids():
    return set(os.listdir("/proc/self/task"))

def in_child(function):
    if not (child := os.fork()):
        signal.alarm(120)
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def attend_on_two_threads():
    attend()
    assert threads.available() == 2 and len(thread_ids()) >= 2

def scenario(function):
    try:
        function()
        print(function.__name__, flush=True)
    except AssertionError:
        traceback.print_exc()
    return function
"""

WITH_TORCH = """
import multiprocessing, torch

@scenario
def a_child_can_use_threads_though_only_torch_did_before():
    torch.set_num_threads(2)
    torch.ones(2**20).sin()
    in_child(attend_on_two_threads)

@scenario
def torchs_count_is_followed_and_left_alone():
    for count in 3, 1, 2:
        torch.set_num_threads(count)
        attend()
        assert threads.available() == torch.get_num_threads() == count
    assert multiprocessing.get_start_method(allow_none=True) is None

@scenario
def numbas_variable_caps_it():
    torch.set_num_threads(6)
    assert threads.available() == 4

@scenario
def a_launch_on_fewer_threads_neither_ends_nor_adds_any():
    torch.set_num_threads(6)
    torch.ones(2**20).sin()
    before = thread_ids()
    attend()
    torch.ones(2**20).sin()
    assert thread_ids() <= before

@scenario
def parent_and_child_keep_their_threads():
    def work():
        attend_on_two_threads()
        assert torch.get_num_threads() == 2 and torch.ones(2**20).sin().sum() > 0
    torch.set_num_threads(2)
    work()
    in_child(lambda: (work(), in_child(work)))
    work()

@scenario
def a_child_can_compile_though_another_thread_was_compiling():
    from headwise.backends.cpu.jit import disk_cache
    cached, compiling, q = disk_cache.cached, threading.Event(), torch.from_numpy(x)

    def slowly(*arguments):
        if threading.current_thread() is not threading.main_thread():
            compiling.set()
            time.sleep(0.3)
        return cached(*arguments)

    def attend_with(score_mod):
        assert abs(headwise.attention(q, q, q, score_mod=score_mod).numpy() - exact).max() < 1e-5

    disk_cache.cached = slowly
    other = threading.Thread(target=attend_with, args=[lambda s, b, h, i, j: s + h])
    other.start()
    assert compiling.wait(120)
    in_child(lambda: attend_with(lambda s, b, h, i, j: s - h))
    other.join()
"""

WITHOUT_TORCH = """
from concurrent.futures import ThreadPoolExecutor

@scenario
def several_callers_then_a_child():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: attend(), range(16)))
    attend()
    in_child(attend_on_two_threads)
    attend_on_two_threads()

@scenario
def a_child_can_run_parallel_numba():
    import numba

    def use_numba():
        numba.set_num_threads(1)
        @numba.njit(parallel=True)
        def total(n):
            result = 0
            for i in numba.prange(n):
                result += i
            return result
        assert total(10) == 45
        assert threads.available() == 1

    attend()
    in_child(use_numba)

@scenario
def pythons_threads_serve_where_there_is_no_openmp():
    threads.openmp.launcher = lambda with_torch: None
    several_callers_then_a_child()
    assert any(thread.name.startswith("headwise") for thread in threading.enumerate())
"""


@pytest.mark.parametrize(
    ("code", "n_threads"), [(WITH_TORCH, 4), (WITHOUT_TORCH, 2)], ids=["torch", "no torch"]
)
def test_every_scenario(code, n_threads):
    """They share a process, since starting one takes longer than they do."""
    passed, errors = run(PREAMBLE, code, NUMBA_NUM_THREADS=n_threads)
    assert passed.split() == re.findall(r"@scenario\ndef (\w+)", code), errors
