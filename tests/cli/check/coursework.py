"""Sources to load, and a way to write them out and check them."""

import json
import textwrap
from pathlib import Path

from typer.testing import CliRunner

from headwise.cli import app

SOFTMAX = """\
import numpy as np

def softmax(s):
    e = np.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)
"""
RIGHT = """\
def attention(q, k, v):  # naïve
    return softmax(q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5) @ v
"""
UNSCALED = RIGHT.replace(" / q.shape[-1] ** 0.5", "")
LEAVES_A_TRACE = "open('ran', 'w').close()"


def write(files):
    for name, source in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(source), "utf-8")


def notebook(*sources):
    cells = [{"cell_type": "markdown", "metadata": {}, "source": "def attention(): pass"}]
    code = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells += [{**code, "source": source.splitlines(keepends=True)} for source in sources]
    whole = {"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells}
    return json.dumps(whole, indent=1, ensure_ascii=False)


def run(target, *flags):
    return CliRunner().invoke(app, ["check", target, *flags], catch_exceptions=False)


def verdict(target):
    """The mistake's name, if there is one."""
    result = run(target, "--json")
    assert result.stdout, result.stderr
    assert not Path("ran").exists()
    report = json.loads(result.stdout)
    return report["mistake"] or report["verdict"]
