"""What a notebook or an editor shows. typed_program.py has what a type checker sees."""

import inspect
import pydoc
import re
import rlcompleter
import tomllib
from importlib import import_module, resources
from pathlib import Path
from typing import get_overloads

import pytest
from subprocesses import run

import headwise
from headwise import functional
from headwise.distributed import entry

ROOT = Path(__file__).parent.parent
SUBMODULES = [
    "compat",
    "compat.flash_attn",
    "compat.flash_attn.bert_padding",
    "compat.flash_attn.flash_attn_interface",
    "compat.flash_attn.layers.rotary",
    "compat.flex_attention",
    "distributed",
    "masks",
    "nn",
]
PUBLIC = {
    *["attention", "merge", "masks", "precompile", "ShapeError"],
    *["split_heads", "merge_heads", "Projections", "multi_head_attention", "nn", "KVCache"],
    *["accelerate", "restore", "compare", "install", "compat", "distributed"],
    *["load_ipython_extension", "unload_ipython_extension"],
    *["explain", "check", "weights", "summarize"],
    *["survey", "observe", "ablate", "edit", "attribute"],
}


def test_dir_lists_the_public_names():
    assert set(dir(headwise)) == PUBLIC


def test_completion_offers_the_public_names():
    offered = rlcompleter.Completer({"headwise": headwise}).attr_matches("headwise.")
    assert {re.split(r"[.(]", name)[1] for name in offered} == PUBLIC


def test_help_describes_every_public_function_and_class():
    text = pydoc.render_doc(headwise, renderer=pydoc.plaintext)
    described = set(re.findall(r"^    (?:class )?(\w+)\(", text, re.M))
    assert described == {name for name in PUBLIC if callable(getattr(headwise, name))}


@pytest.mark.parametrize("name", SUBMODULES)
def test_a_submodule_shows_only_what_it_exports(name):
    module = import_module(f"headwise.{name}")
    assert [name for name, _ in inspect.getmembers(module)] == sorted(module.__all__)


def test_a_star_import_keeps_torchs_nn():
    names = {}
    exec("from torch import nn\nfrom headwise import *", names)
    assert names["nn"].__name__ == "torch.nn" and names["accelerate"] is headwise.accelerate


def test_dir_loads_nothing_and_help_needs_no_extra():
    run("""
        import pydoc, sys, headwise
        assert "accelerate" in dir(headwise)
        assert not {"torch", "transformers", "triton", "numba"} & set(sys.modules)
        sys.modules["torch"] = None
        assert "accelerate" not in dir(headwise)
        assert "split_heads(x" in pydoc.render_doc(headwise, renderer=pydoc.plaintext)
        from headwise import *
        assert explain is headwise.explain
    """)


def test_the_overload_that_editors_read_has_every_keyword():
    first = inspect.signature(get_overloads(headwise.attention)[0])
    assert list(first.parameters) == list(inspect.signature(headwise.attention).parameters)


@pytest.mark.parametrize(
    ("function", "options"),
    [(functional.attention, functional.AttentionOptions), (entry.attention, entry.RingOptions)],
)
def test_the_overloads_have_every_keyword(function, options):
    parameters = inspect.signature(function).parameters.values()
    keywords = {x.name for x in parameters if x.kind is x.KEYWORD_ONLY}
    assert keywords == {*options.__annotations__, "return_lse"}


def test_the_package_is_marked_as_typed():
    assert resources.files("headwise").joinpath("py.typed").is_file()


def test_the_version_is_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert headwise.__version__ == project["version"]
