"""What only a process of its own can show: start-up, forks, the disk cache and memory."""

import json
import os
import sys

import pytest
from subprocesses import run

from headwise.backends.cpu.jit import cache_folder

CALL = """
import numpy as np, headwise
x = np.random.default_rng(0).standard_normal((4, 300, 16), np.float32)
def check():
    exact = headwise.attention(x, x, x, backend="reference")
    assert abs(headwise.attention(x, x, x) - exact).max() < 1e-5
"""
# The smallest kernel, for tests that need an empty cache.
LOAD = """
import numpy as np
from headwise.backends.cpu.jit import disk_cache
assert disk_cache.load("combine", np.ones(1, np.float32)).address
"""


def test_importing_loads_nothing_heavy():
    out, _ = run("import headwise, sys; print(*sys.modules)")
    assert not {"torch", "transformers", "triton", "numba"} & set(out.split())


def test_a_missing_extra_is_named():
    out, _ = run("""
        import sys, headwise
        sys.modules["torch"] = None
        for name in "nn", "distributed", "survey", "accelerate":
            try:
                getattr(headwise, name)
            except ModuleNotFoundError as error:
                print(error)
    """)
    assert out.count("headwise[") == 4


def test_torchs_thread_count_is_followed_and_left_alone():
    checks = """
        import multiprocessing, torch
        from headwise.backends.cpu import threads
        for count in 3, 1, 2:
            torch.set_num_threads(count)
            check()
            assert threads.available() == torch.get_num_threads() == count
        assert multiprocessing.get_start_method(allow_none=True) is None
    """
    run(CALL, checks, NUMBA_NUM_THREADS=4)


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_threads_and_a_forked_child(layer):
    checks = """
        import os
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: check(), range(16)))
        child = os.fork()
        check()
        if not child:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """
    run(CALL, checks, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=2)


def test_compiling_leaves_the_users_numba_and_the_collector_alone(tmp_path):
    checks = """
        import gc, numba
        @numba.njit
        def own(x, step):
            return max([min(x[i:]) for i in range(0, len(x), step)])
        assert gc.isenabled() and own(np.arange(5), 2) == 4
        try:
            own(np.arange(5), 0)
        except ValueError:
            disk_cache.load("scan", np.ones(1, np.float32))
            print("raised")
    """
    assert run(LOAD, checks, NUMBA_CACHE_DIR=tmp_path)[0] == "raised\n"


def test_a_cpu_without_avx_or_float16_instructions():
    checks = """
        check()
        v = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(64, 1, 1024)
        zeros = np.zeros((64, 20, 1), np.float16)
        np.testing.assert_array_equal(headwise.attention(zeros, zeros[:, :1], v)[:, :1], v)
    """
    run(CALL, checks, NUMBA_CPU_NAME="generic")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("dense", [False, True])
def test_memory_is_linear_in_the_tokens(dense):
    # VmHWM starts afresh in a new program, where ru_maxrss would be inherited from pytest.
    measure = f"""
        import pathlib, re
        check()
        status = pathlib.Path("/proc/self/status")
        peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1])
        x, before = np.ones((20_000, 8), np.float32), peak()
        mask = headwise.masks.causal() | headwise.masks.prefix(4)
        headwise.attention(x, x, x, mask=np.tri(20_000, dtype=bool) if {dense} else mask)
        print(peak() - before)
    """
    assert (int(run(CALL, measure)[0]) < 20 * 2**20) != dense  # a bit for each score is 50 MB


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("warm_up", ["check()", "torch.ones(2**20).sin()"])
def test_a_forked_child_can_use_tensors(warm_up):
    checks = f"""
        import os, signal, torch
        torch.set_num_threads(2)
        half = torch.from_numpy(np.ones((64, 2000, 16), np.float16))
        {warm_up}
        if not (child := os.fork()):
            signal.alarm(120)
            out, lse = headwise.attention(half, half[:, :9], half[:, :9], return_lse=True)
            os._exit(int(not (out == 1).all()))
        assert os.waitpid(child, 0)[1] == 0 and torch.get_num_threads() == 2
    """
    run(CALL, checks, NUMBA_NUM_THREADS=2)


def test_a_users_parallel_code_may_run_beside_a_call_on_the_workqueue_layer():
    checks = """
        import numba, threading
        @numba.njit(parallel=True, nogil=True)
        def total(n):
            result = 0.0
            for i in numba.prange(n):
                result += i**0.5
            return result
        total(1)
        other = threading.Thread(target=lambda: [total(2_000_000) for _ in range(100)])
        other.start()
        exact = headwise.attention(x, x, x, backend="reference")
        while other.is_alive():
            assert abs(headwise.attention(x, x, x) - exact).max() < 1e-5
    """
    run(CALL, checks, NUMBA_THREADING_LAYER="workqueue", NUMBA_NUM_THREADS=2)


def test_kernels_compile_with_numbas_jit_disabled(tmp_path):
    checks = "import numba; assert numba.config.DISABLE_JIT"
    run(
        LOAD,
        'disk_cache.load("scan", np.ones(1, np.float32))',
        checks,
        NUMBA_CACHE_DIR=tmp_path,
        NUMBA_DISABLE_JIT=1,
    )


def test_doctor():
    out, _ = run("from headwise.cli import app; app(['doctor', '--json'])")
    report = json.loads(out)
    assert report["ok"] and len(report["checks"]) >= 5
    assert report["cache"] == str(cache_folder.folder())
    out, _ = run("from headwise.cli import app; app(['doctor'])")
    assert report["instruction_set"] in out and "Every kernel agrees" in out


def test_doctor_checks_the_bfloat16_kernels_where_they_are_on(monkeypatch):
    monkeypatch.setenv("HEADWISE_BF16", "emulate")
    report = json.loads(run("from headwise.cli import app; app(['doctor', '--json'])")[0])
    checked = [check["kernel"] for check in report["checks"] if check["type"] == "bfloat16"]
    assert report["ok"] and checked == ["decode", "prefill", "backward"]
