"""What only a process of its own can show: start-up, compiling and memory."""

import sys

import pytest
from subprocesses import run

CALL = """
import numpy as np, headwise
x = np.random.default_rng(0).standard_normal((4, 300, 16), np.float32)
def check():
    exact = headwise.attention(x, x, x, backend="reference")
    assert abs(headwise.attention(x, x, x) - exact).max() < 1e-5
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


def test_compiling_leaves_the_users_numba_and_the_collector_alone(tmp_path):
    """With the smallest kernel, from an empty cache."""
    code = """
        import gc, numba, numpy as np, pytest
        from headwise.backends.cpu.jit import disk_cache
        disk_cache.load_for("scan", "float32")
        assert gc.isenabled() and numba.config.DISABLE_JIT
        numba.config.DISABLE_JIT = False

        @numba.njit
        def own(n, step):
            return max([min((i, n)) for i in range(0, n, step)])

        assert own(5, 2) == 4 and own.signatures
        with pytest.raises(ValueError):
            own(5, 0)
        disk_cache.load_for("scan", "float64")
    """
    _, errors = run(code, NUMBA_CACHE_DIR=tmp_path, NUMBA_DISABLE_JIT=1)
    assert errors.count("compiling") == 1


def test_without_numba_a_kernel_that_is_not_cached_is_unsupported(tmp_path):
    code = """
        import sys, pytest
        sys.modules["numba"] = None
        with pytest.raises(headwise.core.errors.Unsupported, match="cannot compile the prefill"):
            check()
    """
    run(CALL, code, NUMBA_CACHE_DIR=tmp_path)
