"""Building an instance from a class."""

from dataclasses import dataclass

import pytest
from tutorial.grader.faults import text
from tutorial.grader.styles import torch_functions, torch_modules

import headwise


def test_a_class_that_cannot_be_built_asks_for_an_instance():
    report = headwise.check(torch_functions.WithTemperature)
    assert report.verdict == "unjudged"
    assert "check(WithTemperature(...))" in text(report)
    assert "no value for temperature" in report.example.problem


@dataclass
class ModelConfig:
    vocab_size: int
    n_embd: int = 768
    n_head: int = 12
    project_output: bool = True
    sliding: int | None = None


@dataclass
class OddlyNamed:
    breadth: int = 30
    n_head: int = 5
    project_output: bool = True


class FromConfig(torch_modules.FourLinears):
    def __init__(self, config):
        assert config.project_output
        super().__init__(config.n_embd, config.n_head)


class FromAnnotatedConfig(torch_modules.FourLinears):
    def __init__(self, cfg: "OddlyNamed"):
        assert cfg.breadth % cfg.n_head == 0
        super().__init__(cfg.breadth, cfg.n_head)


def test_a_config_keeps_its_defaults_but_for_the_sizes():
    report = headwise.check(FromConfig)
    assert (report.verdict, report.unchecked) == ("right", ("sliding",))
    assert "config=ModelConfig(vocab_size=32, n_embd=32, n_head=4)" in text(report)


def test_default_sizes_stay_where_small_ones_do_not_fit():
    report = headwise.check(FromAnnotatedConfig)
    assert report.ok
    assert "It has 5 heads of size 6" in text(report)


class OneLength(torch_modules.FourLinears):
    def __init__(self, d_model, num_heads, seq_len=24):
        super().__init__(d_model, num_heads)
        self.seq_len = seq_len

    def split(self, x):
        return x.view(len(x), self.seq_len, self.num_heads, self.d_k).transpose(1, 2)


class OneLengthOtherwiseNamed(torch_modules.FourLinears):
    def __init__(self, d_model, num_heads, seq_len):
        super().__init__(d_model, num_heads)
        self.shape = -1, seq_len, num_heads, self.d_k

    def split(self, x):
        return x.view(self.shape).transpose(1, 2)


@pytest.mark.parametrize("code", [OneLength, OneLength(12, 2, 16), OneLengthOtherwiseNamed])
def test_it_gets_the_length_that_it_was_built_for(code):
    assert headwise.check(code).ok


def test_a_narrow_global_width_does_not_give_heads_of_size_one():
    names = {"FourLinears": torch_modules.FourLinears, "d_model": 4}
    source = (
        "class Narrow(FourLinears):\n def __init__(s, n_heads): super().__init__(d_model, n_heads)"
    )
    exec(source, names)
    assert "2 heads of size 2" in text(headwise.check(names["Narrow"]))
