"""`headwise run`, against `python` itself."""

import os
import re
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from headwise.cli import app

RUN = [sys.executable, "-m", "headwise", "run"]


def start(command, folder, **settings):
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=600, **settings
    )


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [([], ["tool/main.py", "--report", "-h", "--", "a b"]), (["--report"], ["-um", "tool.main"])],
)
def test_it_behaves_as_python_does_and_imports_nothing(flags, arguments, tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "sitecustomize.py").write_text("print('the other sitecustomize')")
    (tmp_path / "tool" / "main.py").write_text(
        "import sys\n"
        "print(__name__, __file__, sys.argv, sys.path, input())\n"
        "print({'torch', 'numpy', 'headwise'} & set(sys.modules))\n"
        "1 / 0\n"
    )
    paths = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    settings = {"input": "typed\n", "env": os.environ | {"PYTHONPATH": paths}}
    plain = start([sys.executable, *arguments], tmp_path, **settings)
    ours = start([*RUN, *flags, *arguments], tmp_path, **settings)
    # The command's own Python runs that sitecustomize too, and may not have flushed it.
    assert plain.stdout in ours.stdout
    assert "set()" in plain.stdout
    assert ours.returncode == plain.returncode == 1
    assert ours.stderr.partition("\nheadwise: 0 attention calls")[0] == plain.stderr
    assert ("0 attention calls" in ours.stderr) == bool(flags)


@pytest.mark.skipif(os.name != "posix", reason="signals")
def test_a_signal_reaches_the_program_and_its_end_is_ours():
    script = "import time; print('ready', flush=True); time.sleep(600)"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*RUN, "--report", "-c", script], **pipes) as process:
        process.stdout.readline()
        process.terminate()
        assert b"0 attention calls" in process.communicate(timeout=600)[1]
    assert process.returncode == -signal.SIGTERM


def test_an_option_that_would_leave_headwise_out_is_refused():
    done = CliRunner().invoke(app, ["run", "-W", "error", "-uI", "script.py"])
    assert (done.exit_code, "with -I" in done.stderr) == (1, True)


WITH_WORKERS = """
import multiprocessing, sys

def attend(n):
    from flash_attn import flash_attn_func
    import torch
    x = torch.ones(1, n, 2, 8)
    flash_attn_func(x, x, x, causal=True)
    return torch.nn.functional.scaled_dot_product_attention(x, x, x).sum().item()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(attend, [3, 3]))
    sys.exit(7)
"""


def test_spawned_workers_are_reached_and_reported(tmp_path):
    (tmp_path / "main.py").write_text(WITH_WORKERS)
    without_cuda = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = start([*RUN, "--report", "--flash-attn", "main.py"], tmp_path, env=without_cuda)
    assert (done.returncode, done.stdout) == (7, "[48.0, 48.0]\n"), done.stderr
    report = re.sub(r"\Aheadwise: compiling kernels .*\n", "", done.stderr)  # with a cold cache
    assert report.startswith("\nheadwise: 2 attention calls on headwise, 2 left to torch")
    rows = [line.split()[:-1] for line in done.stderr.splitlines()]
    assert ["flash_attn_func", "1x3x2x8", "3", "float32", "causal", "2"] in rows


@pytest.mark.parametrize("flags", [[], ["--no-flash-attn"]])
def test_a_program_that_dies_for_want_of_flash_attn_gets_one_line(flags, tmp_path):
    lines = start([*RUN, *flags, "-c", "import flash_attn"], tmp_path).stderr.splitlines()
    assert lines[-2] == "ModuleNotFoundError: No module named 'flash_attn'"
    assert "headwise run --flash-attn" in lines[-1]
