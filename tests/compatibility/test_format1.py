"""Programs written against the first release keep working, and the files that it saved load."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compatibility import examples, interface
from fastapi.testclient import TestClient
from torch.testing import assert_close

import headwise
import headwise.autograd
from headwise.heads import server

SAVED = Path(__file__).parent / "format1"
PINNED = json.loads((SAVED / "interface.json").read_text())
RESULTS = torch.load(SAVED / "results.pt")


def load(name):
    return pickle.loads((SAVED / f"{name}.pickle").read_bytes())


def missing(pinned, current):
    gone = {name: sorted(set(items) - set(current.get(name, ()))) for name, items in pinned.items()}
    return {name: items for name, items in gone.items() if items}


def test_exported_names():
    assert missing(PINNED["names"], interface.exported_names()) == {}


def test_signatures_only_gain_optional_parameters():
    current = interface.signatures(examples.make())
    for name, pinned in PINNED["signatures"].items():  # a required one may become optional
        bare = [" ".join(parameter.split()[:2]) for parameter in current[name]]
        current[name] = [x if x in pinned else y for x, y in zip(bare, current[name], strict=True)]
    assert missing(PINNED["signatures"], current) == {}
    for name, pinned in PINNED["signatures"].items():
        positional = [parameter for parameter in pinned if "POSITIONAL" in parameter]
        assert current[name][: len(positional)] == positional, name
        added = set(current[name]) - set(pinned)
        assert [x for x in added if len(x.split()) < 3 and "VAR_" not in x] == [], name


def test_flags():
    assert missing(PINNED["flags"], interface.flags()) == {}


def test_json_keys(tmp_path):
    assert missing(PINNED["json_keys"], interface.json_keys(tmp_path)) == {}


def test_routes():
    client = TestClient(server.create_app(load("survey"), "t"), base_url="http://127.0.0.1/t")
    assert client.get("/").status_code == 200
    query = {"layer": 0, "head": 0, "q0": 0, "q1": 2, "k0": 0, "k1": 2}
    assert {"max", "sum"} <= client.get("/weights", params=query).json().keys()


@pytest.mark.parametrize("name", examples.USES)
def test_a_pickle_loads_works_and_can_be_saved_again(name):
    for loaded in load(name), pickle.loads(pickle.dumps(load(name))):
        assert_close(examples.USES[name](loaded), RESULTS[name])


@pytest.mark.parametrize("name", ["mask", "report"])
def test_a_pickle_loads_before_headwise_is_imported(name):
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)).__name__)"
    saved = (SAVED / f"{name}.pickle").read_bytes()
    out = subprocess.check_output([sys.executable, "-c", code], input=saved)
    assert out.decode().strip() == name.capitalize()


@pytest.mark.parametrize("name", ["accelerated", "accelerated-subclass"])
def test_a_loaded_model_is_still_accelerated(name):
    modules = load(name).modules()
    assert any(isinstance(module, headwise.compat.MultiheadAttention) for module in modules)


def test_a_state_dict_loads():
    layer = headwise.nn.MultiHeadAttention(8, 2, n_kv_heads=1)
    layer.load_state_dict(torch.load(SAVED / "state_dict.pt"))
    assert_close(examples.USES["layer"](layer), RESULTS["layer"])


def test_an_exported_program_runs_and_has_gradients():
    program = torch.export.load(SAVED / "program.pt2").module()
    q, real, bias = examples.PROGRAM_INPUTS
    assert_close(program(q, real, bias), RESULTS["program"])
    q = q.clone().requires_grad_()
    outs = program(q, real, bias), examples.EveryOption()(q, real, bias)
    assert_close(*(torch.autograd.grad(out.square().sum(), q) for out in outs))
