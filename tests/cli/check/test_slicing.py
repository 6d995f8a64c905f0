"""Only what the name needs is run."""

import textwrap

import pytest
from cli.check.coursework import LEAVES_A_TRACE, RIGHT, SOFTMAX, UNSCALED, run, verdict, write

NEEDS_POWER = SOFTMAX + RIGHT.replace("0.5", "power")


@pytest.mark.parametrize(
    "rest",
    [
        "power = 0.5\ndata = open('absent').read()\nwhile True:\n    TRACE",
        "import absent, math\npower = math.sqrt(0.25)\nunused = TRACE",
        "power = TRACE\npower = 1\npower /= 2",
        "a = 0.5\npower = a\na = TRACE",
        "if __name__ == '__main__':\n    power = 0.5\n    TRACE",
        "power = 0.5\nif __name__ == '__main__':\n    power = 1\n    attention = print",
        "import os\nif os.sep:\n    power = 0.5\n    TRACE\nelse:\n    power = 1",
        "try:\n    import absent\n    power = 1\nexcept ImportError:\n    power = 0.5\n    TRACE",
        "try:\n    power = 0.5\nfinally:\n    TRACE",
        "import io, json\nwith io.StringIO('0.5') as f:\n    power = json.load(f)\n    TRACE",
        "sizes = {}\nsizes['a'] = 1\nsizes.update(b=2)\npower = sizes['a'] / sizes['b']",
        "def f():\n    return half\nhalf = 0.5\npower = f()\nhalf = 1",
        "half = 0.5\npower, _ = [half * x for x in (1, 2)]",
        "from math import *\nfrom absent import *\npower = sqrt(0.25)",
        "power = 0.5\nattention = attention(np.eye(2), np.eye(2), np.eye(2))",
        "power = 0.5\nout, attention = TRACE",
        "import absent\npower: absent.Number = 0.5",
        """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--power", default=0.5)
        power = parser.parse_args().power
        """,
    ],
)
def test_it_runs_what_the_name_needs_and_nothing_else(rest):
    write({"a.py": NEEDS_POWER + textwrap.dedent(rest).replace("TRACE", LEAVES_A_TRACE)})
    assert verdict("a.py:attention") == "right"


def test_a_definition_may_be_replaced_by_another_function():
    write({"a.py": SOFTMAX + RIGHT + UNSCALED.replace("attention", "f") + "attention = f"})
    assert verdict("a.py:attention") == "no_scale"


def test_a_class_gets_its_later_methods_and_its_config():
    source = """
        from dataclasses import dataclass
        from tutorial.grader.styles.torch_modules import FourLinears

        def add_to_class(cls):
            return lambda f: setattr(cls, f.__name__, f)

        class Attention(FourLinears):
            def __init__(self, config):
                super().__init__(config.breadth, 3)

        @add_to_class(Attention)
        def split(self, x):
            return x.view(len(x), 3, -1, self.d_k)

        @dataclass
        class TinyConfig:
            breadth: int = 18
    """
    write({"a.py": source})
    assert verdict("a.py:Attention") == "split_without_transpose"


def test_the_report_names_a_loop_that_was_left_out():
    write({"a.py": "power = 1\nfor _ in [0]:\n    power /= 2\n" + NEEDS_POWER})
    assert "was not run (a.py, line 2)" in " ".join(run("a.py:attention").stdout.split())
