"""Code that never returns. The limit ends the process, so each case has its own."""

import subprocess
import sys

import pytest
from cli.check.coursework import write

COMMAND = """
from headwise.cli import main
from headwise.cli.check import time_limit
time_limit.SECONDS = 0.3
main()
"""
CATCHES_EVERYTHING = """\
def attention(q, k, v):
    while True:
        try:
            input()
        except BaseException:
            print("again")
"""


@pytest.mark.parametrize(
    ("source", "place"),
    [
        (CATCHES_EVERYTHING, "in attention)"),
        ("import time\nattention = time.sleep(1000)", "(a.py, line 2)"),
    ],
)
def test_the_command_stops_and_says_where(source, place):
    write({"a.py": source})
    command = [sys.executable, "-c", COMMAND, "check", "a.py:attention"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (1, "")
    assert "stopped after 0.3 s" in done.stderr
    assert place in done.stderr
