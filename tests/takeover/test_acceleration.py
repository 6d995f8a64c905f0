"""What `accelerate` converts, what it refuses, and undoing it."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from takeover.adapters.test_adapters import tiny as adaptable
from takeover.transformers.pairs import assert_near, assert_same_as_eager, kernel_calls, text, tiny
from torch import nn

import headwise
import headwise.compat.transformers
from headwise.takeover.acceleration import accelerated, attention_modules


def mixed():
    """As a SentenceTransformer or a PEFT model wraps one, with torch's attention besides."""
    return nn.ModuleDict({"text": tiny("bert", "sdpa"), "pool": nn.MultiheadAttention(32, 4)})


def state(model):
    return [
        (type(module), len(module._forward_pre_hooks), vars(module.config).copy())
        if hasattr(module, "config")
        else (type(module), len(module._forward_pre_hooks))
        for module in model.modules()
    ]


def test_a_wrapper_is_converted_in_place():
    model = mixed()
    parameters, before = list(model.parameters()), attention_modules(model)
    assert headwise.accelerate(model) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert attention_modules(model) == before
    assert list(before) == [*(f"text.encoder.layer.{i}.attention.self" for i in (0, 1)), "pool"]
    with kernel_calls(model) as calls:
        x = model["text"](**text())[0]
        model["pool"](x, x, x, need_weights=False)
    assert [module for module, _ in calls] == list(before.values())


@pytest.mark.parametrize("already", [False, True])
def test_accelerated_restores_the_model_even_after_an_error(already):
    model = headwise.accelerate(mixed()) if already else mixed()
    before = state(model)
    with pytest.raises(ZeroDivisionError), accelerated(model):
        assert model["text"].config._attn_implementation == "headwise"
        assert isinstance(model["pool"], headwise.compat.MultiheadAttention)
        raise ZeroDivisionError
    assert state(model) == before


@pytest.mark.parametrize(
    "clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_restore_undoes_every_kind_of_conversion(clone):
    model = mixed()
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model.update({"eager": tiny("llama"), "adapted": adaptable("MPNet")})
    model.update({"nesting": nn.TransformerEncoder(layer, 1)})
    model["drop-in"] = headwise.compat.MultiheadAttention(8, 2)
    before, names = state(model), [set(vars(module)) for module in model.modules()]
    expected = model["text"](**text())[0]
    model = headwise.restore(clone(headwise.accelerate(headwise.accelerate(model))))
    assert state(model) == before
    assert [set(vars(module)) for module in model.modules()] == names
    assert model["nesting"].use_nested_tensor
    assert torch.equal(model["text"](**text())[0], expected)


def test_a_model_that_was_loaded_with_the_backend_is_restored_to_its_default():
    assert headwise.restore(tiny("llama", "headwise")).config._attn_implementation == "sdpa"


@pytest.mark.parametrize("name", ["accelerated", "accelerated-subclass"])
def test_restore_takes_the_first_releases_pickles(name):
    path = Path(__file__).parent.parent / "compatibility" / "format1" / f"{name}.pickle"
    model = headwise.restore(pickle.loads(path.read_bytes()))
    assert b"headwise" not in pickle.dumps(model)


def test_an_encoder_from_an_older_pickle_nests_its_batch_again_once_restored():
    old = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    old.use_nested_tensor = False
    old.layers[0].self_attn.__class__ = headwise.compat.MultiheadAttention
    assert headwise.restore(old).use_nested_tensor


def test_a_shared_module_is_listed_once():
    shared = nn.MultiheadAttention(8, 2)
    assert attention_modules(nn.Sequential(shared, shared)) == {"0": shared}


def test_our_own_layer_needs_no_converting():
    model = nn.Sequential(headwise.nn.MultiHeadAttention(8, 2))
    with accelerated(model), kernel_calls(model) as calls:
        model(torch.ones(1, 3, 8))
    assert [module for module, _ in calls] == list(attention_modules(model).values()) == [model[0]]


def test_a_subclass_without_a_source_file():
    kind = type("Mine", (transformers.LlamaForCausalLM,), {"__module__": "a_notebook"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "a_notebook", type(sys)("a_notebook"))
        model = kind(tiny("llama").config).eval()
        assert_same_as_eager(model, lambda: [model(**text()).logits])


def test_a_model_with_its_own_attention_is_refused_by_name():
    model = tiny("convbert")
    before = state(model)
    with pytest.raises(ValueError, match="ConvBertModel computes its attention itself"):
        headwise.accelerate(model)
    assert state(model) == before
    with pytest.raises(ValueError, match="ConvBertModel computes its attention itself"):
        tiny("convbert", "headwise")


def test_it_keeps_its_padding_even_if_the_name_is_forced_on_it():
    model = tiny("convbert")
    expected = model(**text())[0]
    model.config._attn_implementation = "headwise"
    assert_near(model(**text())[0], expected)


def test_a_part_that_is_left_is_named():
    model = nn.ModuleList([tiny("convbert"), tiny("bert")])
    with pytest.warns(UserWarning, match="left ConvBertModel"):
        headwise.accelerate(model)
    assert [part.config._attn_implementation for part in model] == ["eager", "headwise"]


def test_nothing_to_convert():
    with pytest.raises(ValueError, match="Linear holds no attention"):
        headwise.accelerate(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="not a str; load the model first"):
        headwise.accelerate("gpt2")


def test_a_saved_model_loads_without_headwise(tmp_path):
    model = headwise.accelerate(tiny("llama"))
    model.save_pretrained(tmp_path)
    assert "headwise" not in (tmp_path / "config.json").read_text()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():
        assert_near(model(**text()).logits, loaded(**text()).logits)


def test_torch_modules_need_no_transformers():
    script = """
import sys
sys.modules["transformers"] = None
import torch, headwise
layer = headwise.accelerate(torch.nn.TransformerEncoderLayer(8, 2))
print(isinstance(layer.self_attn, headwise.compat.MultiheadAttention))
import headwise.compat.transformers
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith("True")
    assert "headwise[models]" in done.stderr


def test_torchs_layers_need_no_transformers_backend_even_if_transformers_is_loaded(monkeypatch):
    monkeypatch.setattr(transformers, "__version__", "4.57.1")
    layer = headwise.accelerate(nn.TransformerEncoderLayer(8, 2, 8))
    assert isinstance(layer.self_attn, headwise.compat.MultiheadAttention)
    assert len(headwise.survey(layer, src=torch.randn(3, 1, 8)).layers) == 1
