"""Imports of the learner's other files."""

import os
import stat
import sys

import pytest
from cli.check.coursework import LEAVES_A_TRACE, RIGHT, SOFTMAX, notebook, run, verdict, write

HELPERS = f"import absent\n{SOFTMAX}\n{LEAVES_A_TRACE}"


@pytest.mark.parametrize("with_init", [True, False])
@pytest.mark.parametrize(
    "imports",
    [
        "from course.tools.maths import softmax",
        "import course.tools.maths\nsoftmax = course.tools.maths.softmax",
        "import course.tools.maths as m\nsoftmax = m.softmax",
        "from ..tools.maths import softmax",
        "from ..tools import maths\nsoftmax = maths.softmax",
        "from ..tools.maths import *",
        "from . import softmax",
        "from top import softmax",
        "import sys\nsys.path.append('../tools')\nfrom maths import softmax",
    ],
)
def test_a_file_may_import_its_own_package(imports, with_init):
    write(
        {
            "repo/top.py": HELPERS,
            "repo/course/tools/maths.py": HELPERS,
            "repo/course/layers/__init__.py": "from . import mine\nfrom ..tools.maths import *",
            "repo/course/layers/mine.py": f"{imports}\n{RIGHT}",
        }
    )
    if with_init:
        write({f"repo/course/{x}__init__.py": LEAVES_A_TRACE for x in ("", "tools/")})
    assert verdict("repo/course/layers/mine.py:attention") == "right"
    assert "course" not in sys.modules


@pytest.mark.parametrize("init", [{}, {"layers/__init__.py": ""}])
def test_a_file_may_be_named_torch(init):
    source = "import torch\ndef softmax(s):\n    return torch.softmax(s, -1)\n" + RIGHT
    write({"layers/torch.py": source, "layers/numpy.py": "1 / 0", **init})
    assert verdict("layers/torch.py:attention") == "right"


def test_a_neighbour_comes_before_an_installed_package():
    write({"lab/rich.py": HELPERS, "lab/a.ipynb": notebook("from rich import softmax", RIGHT)})
    assert verdict("lab/a.ipynb:attention") == "right"


def test_names_from_one_file_share_its_objects_in_any_order():
    write(
        {
            "tools.py": "n = 1\nfirst = n\nn = 2\nbox = []\nsame = box",
            "a.py": "from tools import n, first, box, same\n"
            + "power = first / n if box is same else 1\n"
            + SOFTMAX
            + RIGHT.replace("0.5", "power"),
        }
    )
    assert verdict("a.py:attention") == "right"


@pytest.mark.skipif(os.name == "nt", reason="Windows has no sticky bit")
def test_no_code_comes_from_a_shared_folder_above():
    write({"shared/tools.py": SOFTMAX, "shared/mine/a.py": "from tools import softmax\n" + RIGHT})
    assert verdict("shared/mine/a.py:attention") == "right"
    os.chmod("shared", 0o777 | stat.S_ISVTX)
    assert "No module named 'tools'" in " ".join(run("shared/mine/a.py:attention").stdout.split())
