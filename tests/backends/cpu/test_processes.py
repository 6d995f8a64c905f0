"""What only a process of its own can show: start-up, forks, the disk cache and memory."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import grimp
import pytest

import headwise
from headwise.backends.cpu.jit import disk_cache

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


def start(*code, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    command = [sys.executable, "-c", "\n".join(map(textwrap.dedent, code))]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True)


def finish(process):
    out, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return out, errors


def run(*code, **variables):
    return finish(start(*code, **variables))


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


def test_two_cold_processes_then_a_warm_one_then_a_damaged_file(tmp_path):
    for process in [start(LOAD, NUMBA_CACHE_DIR=tmp_path) for _ in range(2)]:
        finish(process)
    (stored,) = (tmp_path / "headwise").iterdir()
    assert run(LOAD, NUMBA_CACHE_DIR=tmp_path) == ("", "")
    good = stored.read_bytes()
    for damaged in good[:100], good[:500] + bytes([good[500] ^ 1]) + good[501:]:
        stored.write_bytes(damaged)
        assert run(LOAD, NUMBA_CACHE_DIR=tmp_path)[1].count("compiling") == 1
        assert stored.read_bytes() != damaged


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert "NUMBA_CACHE_DIR" in run(LOAD, NUMBA_CACHE_DIR=tmp_path / "file")[1]


@pytest.mark.parametrize("edited", ["backends/cpu/jit/simd.py", "core/dropout.py"])
def test_the_install_is_never_written_to_and_an_edit_recompiles(tmp_path, edited):
    install = shutil.copytree(Path(headwise.__file__).parent, tmp_path / "site" / "headwise")
    variables = {"NUMBA_CACHE_DIR": tmp_path, "PYTHONDONTWRITEBYTECODE": 1}
    files = set(install.rglob("*"))
    run(LOAD, PYTHONPATH=install.parent, **variables)
    with (install / edited).open("a") as source:
        source.write("# edited\n")
    assert "compiling" in run(LOAD, PYTHONPATH=install.parent, **variables)[1]
    assert set(install.rglob("*")) == files


def test_a_read_only_cache_serves_another_install_on_another_cpu_of_its_level(tmp_path):
    install = shutil.copytree(Path(headwise.__file__).parent, tmp_path / "site" / "headwise")
    another_cpu = """
        from headwise.backends.cpu import isa
        other = isa.host()._replace(cpu="another", features=isa.host().features + ",+more")
        isa.host = lambda: other
    """
    run(LOAD, NUMBA_CACHE_DIR=tmp_path)
    (tmp_path / "headwise").chmod(0o555)
    assert run(another_cpu, LOAD, NUMBA_CACHE_DIR=tmp_path, PYTHONPATH=install.parent) == ("", "")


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


def test_the_cache_key_covers_all_that_the_compiler_and_the_kernels_import():
    graph, package = grimp.build_graph("headwise", cache_dir=None), "headwise.backends.cpu"
    roots = {f"{package}.jit.compiler", *graph.find_children(f"{package}.kernels")}
    modules = roots.union(*map(graph.find_upstream_modules, roots))
    assert {Path(find_spec(name).origin) for name in modules} <= disk_cache.sources()


def test_the_cache_key_has_numbas_version(monkeypatch):
    fingerprint, version = disk_cache._fingerprint.__wrapped__, metadata.version
    before = fingerprint()
    monkeypatch.setattr(metadata, "version", lambda name: version(name) + "1" * (name == "numba"))
    assert fingerprint() != before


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
    assert report["cache"] == str(disk_cache.folder())
    out, _ = run("from headwise.cli import app; app(['doctor'])")
    assert report["instruction_set"] in out and "Every kernel agrees" in out


def test_doctor_checks_the_bfloat16_kernels_where_they_are_on(monkeypatch):
    monkeypatch.setenv("HEADWISE_BF16", "emulate")
    report = json.loads(run("from headwise.cli import app; app(['doctor', '--json'])")[0])
    checked = [check["kernel"] for check in report["checks"] if check["type"] == "bfloat16"]
    assert report["ok"] and checked == ["decode", "prefill", "backward"]
