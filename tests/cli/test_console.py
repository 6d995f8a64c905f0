"""What the commands share: their arguments, and their standard streams."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from headwise.cli import app, main

posix = pytest.mark.skipif(sys.platform != "linux", reason="needs sh and /dev/full")


def shell(line, **streams):
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = ["sh", "-c", f'"$0" -m headwise {line}', sys.executable]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run(command, text=True, env=environment, **streams)


@pytest.mark.parametrize(
    "line",
    ["survey m --file a --file b", "explain --heads=2 --heads 3", "check f --kind a --kind b"],
)
def test_an_option_with_two_values_is_refused(line):
    result = CliRunner().invoke(app, line)
    assert result.exit_code == 2
    assert "is given more than once" in result.stderr


def test_a_switch_may_be_repeated():
    assert CliRunner().invoke(app, "explain --causal --causal").exit_code == 0


def test_on_windows_the_text_arrives_as_typed(monkeypatch, capsys):
    parser = next(
        kind for kind in type(typer.main.get_command(app)).__mro__ if "main" in vars(kind)
    )
    windows = SimpleNamespace(**vars(os) | {"name": "nt"})
    monkeypatch.setattr(sys.modules[parser.__module__], "os", windows)
    monkeypatch.setattr(sys, "argv", ["headwise", "explain", "$PATH", "--json"])
    with pytest.raises(SystemExit):
        main()
    assert '"$PATH"' in capsys.readouterr().out


def test_zero_columns_means_an_unknown_width():
    assert "softmax" in CliRunner().invoke(app, "explain", env={"COLUMNS": "0"}).stdout


@posix
def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = shell("explain --why list --json", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")


@posix
@pytest.mark.parametrize(
    "line", ["explain --why list --json >/dev/full", "--version >/dev/full", "explain >&-"]
)
def test_a_result_that_cannot_be_written_is_one_line_of_error(line):
    done = shell(line)
    assert done.returncode == 1
    assert done.stderr.startswith("headwise: ")
    assert done.stderr.count("\n") == 1


@posix
@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_json_stays_clean_without_a_stderr(redirection, tmp_path):
    done = shell(f"explain --json --html {tmp_path}/page.html {redirection}")
    assert done.returncode == 0
    assert json.loads(done.stdout)["format"] == 1
