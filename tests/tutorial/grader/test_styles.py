"""`check` on the styles that courses and books teach: each one right, and each with bugs."""

import pytest
from tutorial.grader.styles import in_numpy, more, torch_functions, torch_modules  # noqa: F401
from tutorial.grader.styles.registry import STYLES

import headwise

BUGS = [(style, bug) for style in STYLES for bug in style.bugs]


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.code.__name__)
def test_right_code_is_right(style):
    report = headwise.check(style.build())
    assert (report.verdict, report.mistakes) == ("right", ()), report
    assert style.conventions.items() <= report.conventions.items()


@pytest.mark.parametrize(
    ("style", "bug"), BUGS, ids=[f"{style.code.__name__}-{bug.mistake}" for style, bug in BUGS]
)
def test_a_bug_is_named_once(style, bug):
    report = headwise.check(style.build(bug), mask=bug.mask)
    assert not report.ok, report
    if bug.mistake:
        assert (report.verdict, report.mistakes) == ("wrong", (bug.mistake,)), report
    else:
        assert report.mistakes == ()


def test_every_style_has_a_bug_and_nine_in_ten_have_a_name():
    assert len(STYLES) >= 40
    assert all(style.bugs for style in STYLES)
    assert sum(bug.mistake is not None for _, bug in BUGS) >= 0.9 * len(BUGS)
