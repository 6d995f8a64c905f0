"""With whole blocks, `generate` gives the model's own logits at every step."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import assert_accurate
from takeover.blocks.tiny_families import DECODERS, accelerated, blocks_ran, inputs, text, tiny
from torch.testing import assert_close
from transformers import DynamicCache

import headwise
from headwise.backends import cpu
from headwise.takeover.transformers import caches

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

# 12 tokens pass the end of every sliding window.
SETTINGS = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
WAYS = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 5},
    "beams": {"num_beams": 3},
    "static": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
}


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr(caches, "_SPARE_TOKENS", 3)


def logits(model, given, **settings):
    torch.manual_seed(0)
    return torch.stack(model.generate(**given, **SETTINGS | settings).logits)


def assert_near(got, expected):
    assert_close(got, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", DECODERS)
def test_a_left_padded_batch(name, way):
    plain, given = tiny(name), text((7, 3), "left")
    slides = way == "static" and name in ("mistral", "qwen2", "gemma3")
    with blocks_ran(0 if slides and name == "mistral" else None, slides and "StaticSliding"):
        got = logits(accelerated(plain), given, **WAYS[way])
    assert_near(got, logits(plain, given, **WAYS[way]))


@pytest.mark.parametrize("way", ["greedy", "beams", "static"])
def test_whisper(way):
    plain, given = tiny("whisper"), {"input_features": inputs("whisper")["input_features"]}
    with blocks_ran():
        got = logits(accelerated(plain), given, **WAYS[way])
    assert_near(got, logits(plain, given, **WAYS[way]))


@pytest.mark.parametrize("lengths", [(7,), (7, 3)])
@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
def test_under_install(name, lengths):
    model, given = tiny(name), text(lengths, "left")
    expected = logits(model, given)
    with headwise.install(), blocks_ran(24):
        assert_near(logits(model, given), expected)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_assisted_decoding(name):
    plain, given = tiny(name), text((7,))
    assistant = accelerated(tiny("llama", num_hidden_layers=1))
    assistant.generation_config.assistant_confidence_threshold = 0
    for help in {"assistant_model": assistant}, {"prompt_lookup_num_tokens": 3}:
        with blocks_ran():
            got = logits(accelerated(plain), given, **help)
        assert_near(got, logits(plain, given))


def test_a_prefix_is_reused_from_several_threads():
    model, ids = accelerated(plain := tiny("qwen2")), text((9,))["input_ids"]
    prefix = model(ids[:, :6]).past_key_values

    def continued(cache):
        return logits(model, {"input_ids": ids, "past_key_values": cache})

    with ThreadPoolExecutor(3) as pool, blocks_ran(3 * 24):
        results = list(pool.map(continued, [copy.deepcopy(prefix), copy.deepcopy(prefix), prefix]))
    for got in results:
        assert_near(got, logits(plain, {"input_ids": ids}))


def own_loop(model, ids):
    cache = DynamicCache()
    steps = [model(part, past_key_values=cache).logits for part in ids.split([6, 1, 3, 1, 1], 1)]
    return torch.cat(steps, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
def test_a_loop_of_ones_own_is_no_further_from_float64_than_torch(name, dtype):
    plain, ids = tiny(name).to(dtype), text((12, 12))["input_ids"]
    exact = own_loop(copy.deepcopy(plain).double(), ids)
    with blocks_ran(10):
        got = own_loop(accelerated(plain), ids)
    assert_accurate(name, got, exact, theirs := own_loop(plain, ids))
    assert dtype.itemsize == 4 or (got - exact).norm() <= (theirs - exact).norm()


def test_blocks_that_run_whole_and_blocks_that_do_not_share_a_cache():
    model, ids = accelerated(plain := tiny("mistral")), text((12,))["input_ids"]
    cache, steps = DynamicCache(config=plain.config), []
    for index, token in enumerate(ids.split(1, 1)):
        with torch.set_grad_enabled(index % 4 == 3), torch.inference_mode(index % 4 == 1):
            steps.append(model(token, past_key_values=cache).logits.detach())
    assert_near(torch.cat(steps, 1), plain(ids).logits)


def test_the_output_projection_runs_on_the_kernels(monkeypatch):
    model, shapes, project = accelerated(tiny("llama")), [], cpu.project
    monkeypatch.setattr(cpu, "project", lambda w, x: shapes.append(x.shape) or project(w, x))
    model(**text(), logits_to_keep=1)
    assert shapes == [(2, 1, 48)]
