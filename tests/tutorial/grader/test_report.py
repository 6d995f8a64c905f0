"""What a report says first, and saving one."""

import dataclasses
import pickle
from pathlib import Path

import pytest
from tutorial.grader.faults import attention_with
from tutorial.grader.styles import torch_functions, torch_modules

import headwise


def test_a_format_1_report_has_a_verdict():
    saved = Path(__file__).parents[2] / "compatibility" / "format1" / "report.pickle"
    report = pickle.loads(saved.read_bytes())
    assert (report.verdict, report.ok) == ("wrong", False)
    assert report.conventions == {"mask": None, "layout": "bhnd", "weights": None}


class Unmerged(torch_modules.FourLinears):
    def forward(self, x):
        parts = (self.split(w(x)) for w in (self.W_q, self.W_k, self.W_v))
        return torch_functions.zero_is_hidden(*parts)[0]


@pytest.mark.parametrize(
    ("code", "shapes"),
    [
        (
            lambda q, k, v: attention_with()(q, k, v).swapaxes(-1, -2),
            "(2, 3, 8, 5), and should have (2, 3, 5, 8)",
        ),
        (Unmerged, "(3, 4, 5, 12), and should have (3, 5, 48)"),
    ],
)
def test_a_wrong_shape_comes_first(code, shapes):
    report = headwise.check(code)
    first, second, *_ = str(report).splitlines()
    assert first.endswith("its result has the wrong shape.")
    assert shapes in second
    assert "RoPE" not in str(report)


def test_a_format_2_report_loads_and_a_new_pickle_names_no_inner_module():
    saved = Path(__file__).parents[2] / "compatibility" / "format2" / "report.pickle"
    old = pickle.loads(saved.read_bytes())
    assert (old.mistake, old.unchecked) == ("no_softmax", ())
    for report in old, headwise.check(attention_with()):
        data = pickle.dumps(report)
        assert b"headwise." not in data
        assert pickle.loads(data).to_dict() == report.to_dict()


def test_the_first_line_counts_a_long_list_of_unchecked_options():
    report = dataclasses.replace(headwise.check(attention_with()), unchecked=tuple("abcdefghi"))
    assert str(report).splitlines()[0].endswith("with a, b, c, d, e, f or 3 other options.")
