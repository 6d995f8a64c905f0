"""Accelerated models, a survey and an exported program that the second release saved."""

import pickle
from pathlib import Path

import pytest
import torch
import transformers
from compatibility import format2_examples as examples
from packaging.version import Version
from torch.testing import assert_close

import headwise
import headwise.autograd

SAVED = Path(__file__).parent / "format2"
RESULTS = torch.load(SAVED / "results.pt")
RESTORED_BACKENDS = {"bert": "sdpa", "llama": "eager", "llama-by-name": "sdpa"}
OF_TRANSFORMERS = [*RESTORED_BACKENDS, "mpnet", "deberta", "deberta-v2"]


def load(name):
    if name in OF_TRANSFORMERS and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("transformers cannot load the modules of a later release")
    return pickle.loads((SAVED / f"{name}.pickle").read_bytes())


def is_accelerated(model):
    return b"headwise" in pickle.dumps(model)


@pytest.mark.parametrize("name", [*OF_TRANSFORMERS, "sdpa", "survey"])
@torch.no_grad()
def test_a_pickle_loads_works_and_can_be_saved_again(name):
    for loaded in load(name), pickle.loads(pickle.dumps(load(name))):
        assert_close(examples.use(name, loaded), RESULTS[name])


@pytest.mark.parametrize("name", [*OF_TRANSFORMERS, "sdpa"])
@torch.no_grad()
def test_a_loaded_model_can_be_surveyed_and_restored(name):
    model = load(name)
    inputs = {"x": examples.X} if name == "sdpa" else examples.TEXT
    assert len(headwise.survey(model, **inputs).layers) == 1
    assert is_accelerated(model)
    assert not is_accelerated(headwise.restore(model))
    assert_close(examples.use(name, model), RESULTS[name])
    if name in RESTORED_BACKENDS:
        assert model.config._attn_implementation == RESTORED_BACKENDS[name]


def test_an_exported_program_with_users_functions_runs_and_has_gradients():
    program = torch.export.load(SAVED / "program.pt2").module()
    assert_close(program(*examples.PROGRAM_INPUTS), RESULTS["program"])
    inputs = [x.clone().requires_grad_() for x in examples.PROGRAM_INPUTS]
    outs = program(*inputs), examples.WithScoreMod()(*inputs)
    assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in outs))
