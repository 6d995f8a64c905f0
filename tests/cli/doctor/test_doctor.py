import json

import pytest
from typer.testing import CliRunner

from headwise.backends.cpu import checks, isa
from headwise.backends.cpu.jit import cache_folder
from headwise.backends.verification import WrongKernel
from headwise.cli import app


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments])


def test_every_kernel_is_checked():
    report = json.loads(doctor("--json").stdout)
    checked = {check["kernel"] for check in report["checks"] if check["type"] == "float32"}
    assert report["ok"] and checked == set(checks.CASES) >= {"jvp", "function_scan", "scan"}
    assert report["cache"] == str(cache_folder.folder())
    shown = doctor().stdout
    assert report["instruction_set"] in shown and "Every kernel agrees" in shown


def test_the_bfloat16_kernels_are_checked_where_they_are_on(monkeypatch):
    monkeypatch.setattr(isa, "bfloat16_mode", lambda: "emulate")
    report = json.loads(doctor("--json").stdout)
    checked = [check["kernel"] for check in report["checks"] if check["type"] == "bfloat16"]
    assert report["ok"] and checked == ["prefill", "decode", "backward"]


@pytest.mark.parametrize("wrong", range(4), ids=["dq", "dk", "dv", "d_bias"])
def test_each_gradient_counts(monkeypatch, wrong):
    backward = checks.cpu.backward

    def faulty(*arguments, **options):
        results = list(backward(*arguments, **options))
        if results[wrong] is not None:
            results[wrong] = results[wrong] * 1.001
        return results

    checks.run("backward", "float32")  # so that the kernel has passed its first use
    monkeypatch.setattr(checks, "CASES", {"backward": checks.CASES["backward"]})
    monkeypatch.setattr(checks.cpu, "backward", faulty)
    result = doctor()
    assert result.exit_code == 1 and "WRONG" in result.stdout and "DISAGREE" in result.stdout


def test_a_kernel_that_fails_as_it_is_compiled_is_reported(monkeypatch):
    def refuse(dtype):
        raise WrongKernel("float32 prefill kernel", "its output is NaN")

    monkeypatch.setattr(checks, "CASES", {"prefill": checks.Case(refuse)})
    result = doctor("--json")
    assert result.exit_code == 1 and "its output is NaN" in result.output
    assert json.loads(result.stdout)["checks"] == [
        {"kernel": "prefill", "type": "float32", "error": None, "ok": False}
    ]
