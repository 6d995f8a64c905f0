"""An accelerated model keeps the backend that it had, for whatever we leave to torch."""

import copy
import sys
from contextlib import nullcontext
from functools import cache

import pytest
import torch
import transformers
from takeover.adapters.test_adapters import tiny as adaptable
from takeover.programs import launches, tokens
from takeover.test_sdpa_callers import ThroughRegistry
from takeover.transformers.pairs import (
    assert_near,
    generated_logits,
    inputs,
    kernel_calls,
    output_and_gradients,
    text,
    tiny,
)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import headwise
import headwise.compat.transformers
from headwise.core import torch_internals
from headwise.takeover import usage
from headwise.takeover.transformers import forward
from headwise.takeover.transformers.lazy_mask import make_mask

MATH = "sdpa_kernel chose the math backend"
BACKENDS = [
    *[(name, "eager") for name in ("llama", "gemma2", "gpt_oss", "t5", "falcon")],
    *[(name, "sdpa") for name in ("llama", "mistral", "bert", "bart", "gpt2")],
]


@pytest.mark.parametrize(("name", "backend"), BACKENDS)
def test_sdpa_kernel_gives_the_bits_of_the_models_own_backend(name, backend):
    model = tiny(name, backend)

    @sdpa_kernel(SDPBackend.MATH)
    def run():
        generated = generated_logits(model, text("left")) if model.can_generate() else ()
        return *output_and_gradients(model, inputs(name)), *generated

    expected = run()
    headwise.accelerate(model)
    with usage.count() as counts:
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    assert (counts.calls, list(counts.declined)) == (0, [MATH])


@cache
def lazy_device():
    """It stands in for the devices that we lack, such as MPS."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    return "lazy"


def encoder_layer():
    return nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()


@pytest.mark.parametrize(
    ("build", "given"),
    [
        (lambda: tiny("llama", "sdpa"), text()),
        (lambda: tiny("llama", "sdpa"), {"input_ids": text()["input_ids"]}),
        (lambda: tiny("llama", "headwise"), text()),
        (lambda: tiny("bert"), text()),
        (lambda: adaptable("MPNet"), text()),
        (encoder_layer, {"src": tokens().detach()}),
        (ThroughRegistry, {"x": tokens(1, 2, 5, 8).detach()}),
    ],
)
@torch.no_grad()
def test_a_device_that_we_lack(build, given):
    model = build()
    if hasattr(model, "generate") and transformers.__version__.startswith("5.17."):
        pytest.skip("this release's RoPE fails on the lazy device")
    expected = model(**given)[0]
    headwise.accelerate(model).to(lazy_device())
    given = {name: x.to("lazy") for name, x in given.items()}
    with usage.count() as counts:
        assert_near(model(**given)[0].cpu(), expected)
    assert (counts.calls, list(counts.declined)) == (0, ["tensors on lazy"])
    refused = pytest.raises(NotImplementedError, match=r"cannot watch or edit.*tensors on lazy")
    with refused, headwise.ablate(model, [(0, 0)]):
        model(**given)


def test_off_the_cpu_a_model_that_slices_a_causal_mask_gets_one():
    config = headwise.accelerate(tiny("llama", "sdpa")).config
    mask = make_mask(1, 3, 3, device=lazy_device(), config=config, allow_is_causal_skip=True)
    assert mask.structure.for_backend("sdpa") is None
    assert (mask[0, 0, 1:].cpu() == 0).tolist() == [[True, True, False], [True, True, True]]


@pytest.mark.parametrize("math", [False, True])
def test_a_compiled_model_returns_weights_and_follows_sdpa_kernel(math):
    model, given = tiny("llama", num_hidden_layers=1), text() | {"output_attentions": not math}
    expected = model(**given)
    headwise.accelerate(model).compile(backend="eager", fullgraph=math)
    with sdpa_kernel(SDPBackend.MATH) if math else nullcontext(), launches() as count:
        actual = model(**given)
    assert_near(actual.logits, expected.logits)
    torch.testing.assert_close(actual.attentions, expected.attentions)
    assert count() == 0


def test_only_sdpa_is_left_to_a_matrix_unit(monkeypatch):
    monkeypatch.setattr(torch_internals, "has_amx", lambda dtype: True)
    for backend, calls in ("sdpa", 0), ("eager", 2):
        with usage.count() as counts:
            headwise.accelerate(tiny("llama", backend).bfloat16())(**text())
        assert counts.calls == calls


@pytest.mark.parametrize("name", ["halved", "sdpa"])
def test_a_users_backend_is_not_replaced(name, monkeypatch):
    def halved(*args, **kwargs):
        return sdpa_attention_forward(*args, **kwargs)[0] / 2, None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, name, halved)
    monkeypatch.setitem(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, name, sdpa_mask)
    model, refused = tiny("llama", name), pytest.raises(ValueError, match=f"backend '{name}'")
    expected = model(**text()).logits
    with refused:
        headwise.accelerate(model)
    with refused:
        headwise.survey(model, **text())
    model.set_attn_implementation("eager")
    with refused, headwise.ablate(model, [(0, 0)]):
        model.set_attn_implementation(name)
    headwise.accelerate(model).set_attn_implementation(name)
    assert torch.equal(model(**text()).logits, expected)


@pytest.mark.parametrize("privately", [False, True])
def test_choosing_a_backend_ends_the_acceleration(privately):
    model = headwise.accelerate(tiny("llama", "sdpa"))
    if privately:
        model.config._attn_implementation = "eager"
    else:
        model.set_attn_implementation("eager")
    assert type(model.config) is model.config_class
    assert model.config._attn_implementation == "eager"


def test_a_converted_config_is_an_ordinary_one(tmp_path):
    model = tiny("llama")
    plain = copy.deepcopy(model.config)
    config = headwise.accelerate(model).config
    assert (config, config.to_dict(), repr(config)) == (plain, plain.to_dict(), repr(plain))
    assert {type(plain): 1}[type(config)] == 1
    config.output_attentions = True
    assert len(model(**text()).attentions) == 2
    model.save_pretrained(tmp_path)
    assert type(transformers.AutoModel.from_config(config)) is transformers.LlamaModel


def test_a_model_on_flash_attention_keeps_it_until_it_is_watched():
    model = tiny("llama")
    model.config._attn_implementation = "flash_attention_2"
    assert headwise.accelerate(model).config._attn_implementation == "flash_attention_2"
    assert len(headwise.survey(model, **text()).layers) == 2


@torch.no_grad()
def test_whispers_timestamps_end_neither_an_edit_nor_the_acceleration():
    model, seen = tiny("whisper", "sdpa"), set()
    settings = model.generation_config
    settings.alignment_heads, settings.no_timestamps_token_id = [[0, 1], [1, 0]], 40
    settings.suppress_tokens, settings.eos_token_id = None, 2

    def run():
        features = inputs("whisper")["input_features"]
        out = model.generate(features, return_token_timestamps=True, max_new_tokens=4)
        return out["sequences"], out["token_timestamps"]

    with headwise.edit(model, lambda layer, z: seen.add(layer.index)):
        edited = run()
    assert seen == set(range(6))
    torch.testing.assert_close(edited, run())
    headwise.accelerate(model)
    torch.testing.assert_close(edited, run())
    assert model.config._attn_implementation == "headwise"


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "t5"])
def test_returned_weights_get_eagers_gradient(name):
    model = tiny(name)

    def run():
        out = model(**inputs(name), output_attentions=True)
        weights = [x for key in out if "attentions" in key for x in out[key]]
        for x in weights:
            x.retain_grad()
        out.logits.sin().sum().backward()
        return [x.grad for x in weights]

    expected = run()
    headwise.accelerate(model)
    for got, wanted in zip(run(), expected, strict=True):
        assert_near(got, wanted)


@pytest.mark.parametrize("option", ["score_mod", "mask", "bias", "alibi"])
def test_our_own_options_are_refused_in_a_models_call(option):
    with pytest.raises(TypeError, match=rf"{option}= has no effect.*headwise\.edit"):
        headwise.accelerate(tiny("llama"))(**text(), **{option: torch.zeros(1)})


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:`past_key_values`")
def test_layers_whose_caches_differ_in_length():
    model, ids = tiny("llama", "sdpa"), text()["input_ids"]

    def run():
        cache = model(ids).past_key_values
        layer = cache.layers[1]
        layer.keys, layer.values = layer.keys[:, :, 4:], layer.values[:, :, 4:]
        return model(ids[:, :1], past_key_values=cache).logits

    expected = run()
    headwise.accelerate(model)
    assert_near(run(), expected)


def test_a_transformers_without_its_collector_or_falcon(monkeypatch):
    monkeypatch.setattr(forward, "_collector", None)
    monkeypatch.setitem(sys.modules, "transformers.models.falcon.modeling_falcon", None)
    model = headwise.accelerate(tiny("llama"))
    assert len(model(**text(), output_attentions=True).attentions) == 2


def test_an_old_transformers_is_told_of_install(monkeypatch):
    model = tiny("bert")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.raises(ImportError, match=r"4\.57\.1 is installed.*headwise\.install\(\)"):
        headwise.accelerate(model)


def test_falcon_by_name_returns_its_weights():
    assert tiny("falcon", "headwise")(**text(), output_attentions=True).attentions[0] is not None


@pytest.mark.skipif(torch.cuda.is_available(), reason="flash_attn is left alone")
@torch.no_grad()
def test_a_script_that_names_flash_attention(tmp_path):
    plain, ids = tiny("llama"), text()["input_ids"][:1]
    plain.save_pretrained(tmp_path)
    expected = torch.cat([plain(part).logits for part in ids.split([7, 4], 1)], 1)
    with headwise.install(flash_attn=True):
        model = type(plain).from_pretrained(tmp_path, attn_implementation="flash_attention_2")
    positions = torch.tensor([[*range(7), *range(4)]])
    with kernel_calls(model), launches() as count:
        assert_near(model(ids, position_ids=positions).logits, expected)
    assert count() == 2
    assert_near(model(**text()).logits, plain(**text()).logits)
    with pytest.raises(ImportError):
        type(plain).from_pretrained(tmp_path, attn_implementation="flash_attention_2")
