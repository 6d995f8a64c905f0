"""What `check` refuses, and what it needs."""

import subprocess
import sys
from pathlib import Path

import pytest
from tutorial.grader.faults import text
from tutorial.grader.styles import in_numpy

import headwise


def test_refuses_what_it_cannot_check():
    with pytest.raises(ValueError, match="set kind to"):
        headwise.check(lambda x: x)
    with pytest.raises(ValueError, match="attention, layer, split, merge"):
        headwise.check(lambda x, h: x, "fold")
    with pytest.raises(TypeError, match="takes a function"):
        headwise.check(3)


def test_refuses_an_unknown_convention():
    with pytest.raises(ValueError, match="mask must be one of visible, hidden"):
        headwise.check(in_numpy.padded, mask="causal")


def test_numpy_code_needs_no_torch():
    code = (
        "import sys, headwise\n"
        "sys.modules['torch'] = None\n"
        "from tutorial.grader.styles.in_numpy import WithoutTorch, padded\n"
        "assert headwise.check(WithoutTorch).ok and headwise.check(padded).ok\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("package", "name"), [("flax.linen.module", "Flax"), ("keras.src", "Keras")]
)
def test_a_module_of_another_framework_is_unjudged_for_that_reason(package, name):
    base = type("Module", (), {"__module__": package, "__call__": lambda self, *args: None})
    cls = type("Attention", (base,), {})
    for code in cls, cls():
        report = headwise.check(code)
        assert report.verdict == "unjudged"
        assert f"It is written in {name}" in text(report)
