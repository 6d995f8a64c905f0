"""`headwise doctor --speed` at tiny sizes. No time is asserted."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from headwise.cli import app
from headwise.cli.doctor import speed
from headwise.core import timing


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    kernel, decode, layer = speed._kernel, speed._decode, speed._layer
    monkeypatch.setattr(speed, "_kernel", lambda name, *_, **how: kernel(name, 1, 2, 40, 8, **how))
    monkeypatch.setattr(speed, "_decode", lambda name, *_: decode(name, 4, 2, 40, 8))
    monkeypatch.setattr(speed, "_layer", lambda name, *_: layer(name, 2, 20, 16, 2))
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr("headwise.cli.doctor._check_kernels", lambda dtype: [])


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments])


def test_json_gains_one_key():
    plain, report = (json.loads(doctor("--json", *more).stdout) for more in ([], ["--speed"]))
    rows = report.pop("speed")
    assert report == plain and report["ok"]
    assert [row["against"] for row in rows] == ["SDPA"] * 4 + ["torch.nn.MultiheadAttention"] * 2
    assert all(row["ok"] and row["ratio"] > 0 and row["pairs"] >= 3 for row in rows)


def test_losses_are_as_plain_as_gains(monkeypatch):
    times = iter([(0.002, 0.001), (0.001, 0.003), *[(1, 1.01)] * 4])
    monkeypatch.setattr(timing, "alternate", lambda *_, **__: timing.summarize([next(times)]))
    result = doctor("--speed")
    lines = {line.split()[0]: line for line in result.stdout.splitlines() if line.strip()}
    assert result.exit_code == 0
    assert "2.00x SLOWER" in lines["dense"] and "3.00x faster" in lines["causal"]
    assert "about as fast" in lines["decode"]


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr("headwise.masks.causal", lambda: None)
    result = doctor("--speed", "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1 and not report["ok"]
    assert [row["row"] for row in report["speed"] if row["ratio"] is None] == ["causal"]
    assert "WRONG" in doctor("--speed").stdout


def test_without_torch_the_extra_is_named():
    code = "import sys; sys.modules['torch'] = None; from headwise.cli import main; main()"
    command = [sys.executable, "-c", code, "doctor", "--speed"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "headwise[torch]" in result.stderr
    assert "Traceback" not in result.stderr and "Checking" not in result.stderr
