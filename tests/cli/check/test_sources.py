"""Scripts and notebooks, as people save them."""

from pathlib import Path

import pytest
from cli.check.coursework import (
    LEAVES_A_TRACE,
    RIGHT,
    SOFTMAX,
    UNSCALED,
    notebook,
    run,
    verdict,
    write,
)

MAGICS = """\
%matplotlib inline
!pip install -q don't \\
    (this)
pip install that
files = !ls
np.exp?
if True:
    !nvidia-smi
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_bom_line_ends_and_blank_cells_change_nothing(encoding, newline):
    cells = [x.replace("\n", newline) for x in ("", MAGICS + SOFTMAX, " \n\n", UNSCALED)]
    Path("a.ipynb").write_text(notebook(*cells), encoding, newline=newline)
    Path("a.py").write_text(MAGICS + SOFTMAX + UNSCALED, encoding, newline=newline)
    assert verdict("a.ipynb:attention") == verdict("a.py:attention") == "no_scale"


@pytest.mark.parametrize(
    ("first", "last", "expected"), [(UNSCALED, RIGHT, "right"), (RIGHT, UNSCALED, "no_scale")]
)
def test_a_notebook_is_judged_on_its_last_definition(first, last, expected):
    cells = [
        f"%%capture\n{SOFTMAX}",
        first,
        "x = # to do",
        f"1 / 0\n{LEAVES_A_TRACE}",
        f"%%time\n{last}",
        f"%%writefile other.py\n{first}",
        "await something()",
    ]
    write({"a.ipynb": notebook(*cells)})
    assert verdict("a.ipynb:attention") == expected


def test_an_earlier_definition_does_not_stand_in_for_a_broken_one():
    write({"a.ipynb": notebook(SOFTMAX, RIGHT, "def attention(q, k, v):\n    return q @ @ k")})
    result = run("a.ipynb:attention")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "(a.ipynb, cell 4, line 2)\n      return q @ @ k" in result.stderr


def test_a_missing_name_points_to_the_cell_that_does_not_parse():
    write(
        {
            "a.ipynb": notebook(
                "import\N{NO-BREAK SPACE}numpy as np",
                SOFTMAX.removeprefix("import numpy as np"),
                RIGHT,
            )
        }
    )
    assert "U+00A0 (a.ipynb, cell 2, line 1)" in " ".join(run("a.ipynb:attention").stdout.split())


def test_python_that_looks_like_a_magic_stays():
    source = "%time one = (7 % 3)\npower = (one\n    % 2) / 2\n" + RIGHT.replace("0.5", "power")
    write({"a.ipynb": notebook(SOFTMAX, source)})
    assert verdict("a.ipynb:attention") == "right"
