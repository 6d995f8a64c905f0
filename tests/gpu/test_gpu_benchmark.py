"""The GPU benchmark command, as a dry run in the interpreter."""

import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import headwise
from headwise.backends.triton.device import INTERPRETED

dry_run = pytest.mark.skipif(not INTERPRETED, reason="on a GPU it would run at full size")


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.gpu import app

    return lambda *options: CliRunner().invoke(app, ["--out", str(tmp_path / "gpu.json"), *options])


@dry_run
def test_it_checks_and_compares_but_reports_no_time(kernel_device, run, tmp_path):
    result = run()
    assert result.exit_code == 0, result.output
    assert result.stdout.count("meets the accuracy rule") == 5
    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    compared = {row["name"] for row in rows if "skipped" not in row}
    assert compared == {"dense", "causal", "decode", "window", "packed", "padded"}
    assert not any("ratio" in row for row in rows)


@dry_run
def test_a_wrong_result_fails_it_and_late_rows_are_named(run, monkeypatch):
    monkeypatch.setattr(headwise, "attention", lambda q, k, v, **_: (q, q[..., 0]))
    result = run("--minutes", "0")
    assert result.exit_code == 1
    assert result.stdout.count("FAILED") == 5 and "not run (out of time)" in result.stdout


@pytest.mark.skipif(INTERPRETED or torch.cuda.is_available(), reason="there is something to run on")
def test_it_says_when_there_is_no_gpu(run):
    result = run()
    assert result.exit_code == 1 and "No GPU was found" in result.stderr
