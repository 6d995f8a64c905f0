"""What `headwise check` prints, and its exit status."""

import json
from pathlib import Path

import pytest
from cli.check.coursework import RIGHT, SOFTMAX, UNSCALED, run, write


def test_the_exit_status_follows_the_verdict():
    write({"my attention.py": SOFTMAX + RIGHT, "b.py": SOFTMAX + UNSCALED})
    right, wrong = run("my attention.py:attention"), run("b.py:attention", "--json")
    assert (right.exit_code, wrong.exit_code) == (0, 1)
    assert right.stdout.startswith("attention is right")
    assert json.loads(wrong.stdout)["mistake"] == "no_scale"


def test_it_takes_classes_instances_and_conventions():
    source = """
        from tutorial.grader.styles.torch_modules import FourLinears
        layer = FourLinears(12, print("noise") or 3)
        def broken(q, k, v):
            print("noise")
            return 1 / 0
    """
    write({"mine.py": source})

    def outcome(name, *flags):
        result = run(f"mine.py:{name}", "--json", *flags)
        report = json.loads(result.stdout)
        return result.exit_code, report["verdict"], report["conventions"]["mask"]

    assert outcome("FourLinears") == (0, "right", "visible")
    assert outcome("layer", "--mask", "hidden") == (1, "wrong", "hidden")
    assert outcome("broken") == (1, "unjudged", None)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (b"", "gone.py:f", "file not found"),
        (b"def f(q, k, v): ...", "a.py", "it defines: f"),
        (b"def f(q, k, v): ...", "a.py:g", "has no function or class g"),
        (b"\ndef f(:", "a.py:f", "(a.py, line 2)"),
        (b"\nf = 1 / 0", "a.py:f", "division by zero (a.py, line 2)"),
        (b"import sys\nf = sys.exit()", "a.py:f", "SystemExit"),
        (b"f = input()", "a.py:f", "it asks for input"),
        (b"import absent\nclass f(absent.Base): ...", "a.py:f", "No module named 'absent'"),
        ("def f(q, k, v): ...".encode("utf-16"), "a.py:f", "UTF-8"),
        ("def f(q, k, v): ...".encode("utf-16-le"), "a.py:f", "UTF-8"),
        ("\n\n# naïve".encode("cp1252"), "a.py:f", "UTF-8"),
        (b"def f(q, k, v): ...", "a.ipynb:f", "not a notebook"),
        (b"[]", "a.ipynb:f", "not a notebook"),
    ],
)
def test_it_explains_a_bad_target(source, target, message):
    for name in "a.py", "a.ipynb":
        Path(name).write_bytes(source)
    result = run(target)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_an_unjudged_report_says_why_a_name_is_missing():
    write({"a.py": "from absent import softmax\n" + RIGHT})
    said = " ".join(run("a.py:attention").stdout.split())
    assert "name 'softmax' is not defined" in said
    assert "No module named 'absent' (a.py, line 1)" in said


def test_a_framework_need_not_be_installed_to_be_named():
    write({"a.py": "import haiku as hk\nclass Attention(hk.Module):\n    def __call__(s, x): ..."})
    assert "It is written in Haiku" in run("a.py:Attention").stdout
