"""Code that raises, returns something else, or asks for input."""

import sys

from tutorial.grader.faults import text

import headwise


def test_reports_what_a_function_raises_or_returns():
    def raising(q, k, v):
        raise KeyError("\x1b[31m[red]")

    text = " ".join(str(headwise.check(raising)).split())
    assert "KeyError" in text
    assert "in raising" in text
    assert "\x1b" not in text
    assert "return" in headwise.check(lambda q, k, v: None).example.problem
    assert "not an array" in headwise.check(lambda q, k, v: {"a": 1}).example.problem


def test_code_that_raises_is_unjudged_with_its_line_and_our_shapes():
    def attention(q, k, v):
        scores = q @ k.T
        return scores.softmaks(-1) @ v

    report = headwise.check(attention, library="numpy")
    assert (report.verdict, report.ok, bool(report)) == ("unjudged", False, False)
    assert str(report).startswith("attention could not be run")
    assert "return scores.softmaks(-1) @ v" in str(report)  # not the error of k.T on a batch
    assert "q (5, 8), k (5, 8), v (5, 8)" in text(report)


def test_code_that_asks_for_input_gets_none():
    stdin = sys.stdin
    assert "it asks for input" in text(headwise.check(lambda q, k, v: input("Go on? ")))
    assert sys.stdin is stdin
