import copy
import pickle

import pytest
import torch
import transformers
from takeover.transformers.pairs import assert_near, assert_same_as_eager, text, tiny
from transformers import DynamicCache, StoppingCriteria

import headwise
from headwise.takeover.transformers import caches

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

SETTINGS = {
    "max_new_tokens": 12,
    "do_sample": False,
    "pad_token_id": 0,
    "output_logits": True,
    "return_dict_in_generate": True,
}


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    """Even a tiny cache is appended to, and it soon outgrows its buffer."""
    monkeypatch.setattr(caches, "_MIN_BYTES", 1)
    monkeypatch.setattr(caches, "_SPARE_TOKENS", 3)


class EachStep(StoppingCriteria):
    def __init__(self, act):
        self.act = act

    def __call__(self, ids, scores, **_):
        self.act(ids)
        return torch.zeros(len(ids), dtype=torch.bool)


def tensors(cache):
    layers = getattr(cache, "self_attention_cache", cache).layers
    return [x for layer in layers for x in (layer.keys, layer.values)]


def assert_ordinary(cache):
    assert b"headwise" not in pickle.dumps(cache)
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        for x in () if layer.is_sliding else (layer.keys, layer.values):
            assert x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral", "gemma2", "t5"])
def test_the_logits_and_the_cache_are_eagers(name, beams):
    model = tiny(name)

    def run():
        result = model.generate(**text("left"), **SETTINGS, num_beams=beams)
        assert_ordinary(result.past_key_values)
        recent = [x[:, :, -3:] for x in tensors(result.past_key_values)]  # those of no padding
        return *result.logits, *recent

    assert_same_as_eager(model, run)


# Gemma 2's blocks run their own forward, and Llama's run whole.
@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
def test_a_loop_of_ones_own_appends_in_place(name, monkeypatch):
    monkeypatch.setattr(caches, "_SPARE_TOKENS", 20)
    model, cache, seen = headwise.accelerate(tiny(name)), DynamicCache(), []
    for token in text()["input_ids"].split(1, 1):
        model(token, past_key_values=cache)
        seen.append(cache.layers[1]._buffers)
    assert len({id(buffers[0]) for buffers in seen[2:]}) == 1


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_what_a_caller_reads_never_changes_and_what_it_writes_counts(name):
    def decode(model):
        cache, kept, logits = DynamicCache(), [], []
        for index, token in enumerate(text(tokens=24)["input_ids"].split(1, 1)):
            logits.append(model(token, past_key_values=cache).logits)
            if index % 6 == 3:
                kept.append((keys := cache.layers[0].keys, keys.clone()))
                cache.layers[1].values[0].neg_()
            if index % 3 == 0 and index:
                cache.crop(-1)
            if index % 5 == 4:
                cache.reorder_cache(torch.tensor([1, 1]))
            if index == 20:
                views = cache.update(*[torch.ones(2, 2, 1, 8)] * 2, 0)
                cache.update(*[torch.ones(2, 2, 1, 8)] * 2, 1)
                kept.append((views[0], views[0].clone()))
        assert all(torch.equal(*pair) for pair in kept)
        return torch.cat(logits, 1)

    assert_near(decode(headwise.accelerate(tiny(name))), decode(tiny(name)))


def test_transformers_own_methods_are_not_patched():
    headwise.accelerate(tiny("llama"))
    for method in transformers.GenerationMixin.generate, transformers.DynamicLayer.update:
        assert "headwise" not in method.__code__.co_filename


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_assisted_decoding(name):
    model, prompt = tiny(name), text()["input_ids"][:1]
    expected = model.generate(prompt, **SETTINGS)
    assistant = headwise.accelerate(tiny("llama", num_hidden_layers=1))
    assistant.generation_config.assistant_confidence_threshold = 0
    headwise.accelerate(model)
    for help in {"assistant_model": assistant}, {"prompt_lookup_num_tokens": 3}:
        result = model.generate(prompt, **SETTINGS, **help)
        assert torch.equal(result.sequences, expected.sequences)
        assert_near(torch.stack(result.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_cache_is_reused_copied_and_saved(name):
    model, prompt = tiny(name), text()["input_ids"]
    expected = model.generate(prompt, **SETTINGS | {"max_new_tokens": 24}).logits[12:]
    headwise.accelerate(model)
    cache, copies = DynamicCache(config=model.config), []
    watch = EachStep(lambda _: copies.append(copy.deepcopy(cache)))
    with torch.inference_mode():
        first = model.generate(prompt, **SETTINGS, past_key_values=cache, stopping_criteria=[watch])
    assert first.past_key_values is cache
    held = tensors(cache)
    before = [x.clone() for x in held]
    for same in copies[-1], pickle.loads(pickle.dumps(cache)), copy.deepcopy(cache), cache:
        assert_ordinary(same)
        given = {"attention_mask": torch.ones_like(first.sequences), "past_key_values": same}
        logits = model.generate(first.sequences, **SETTINGS, **given).logits
        assert_near(torch.stack(logits), torch.stack(expected))
    assert all(map(torch.equal, held, before))


def test_an_interrupted_generate_leaves_an_ordinary_cache():
    model, prompt = headwise.accelerate(tiny("llama")), text()["input_ids"]
    cache = DynamicCache(config=model.config)

    def interrupt(ids):
        if ids.shape[1] == 15:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.generate(
            prompt, **SETTINGS, past_key_values=cache, stopping_criteria=[EachStep(interrupt)]
        )
    assert_ordinary(cache)
    assert cache.get_seq_length() == 14


def test_continuous_batching_under_install():
    model, prompts = tiny("llama", "sdpa"), [[5, 6, 7, 8, 9], [4, 3], [*range(3, 40)]]

    def run():
        results = model.generate_batch(
            prompts,
            transformers.GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1),
            transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32),
            progress_bar=False,
        )
        return [result.generated_tokens for result in results.values()]

    expected = run()
    with headwise.install() as usage:
        assert run() == expected
    assert [len(tokens) for tokens in expected] == [8] * 3
    assert usage.calls >= 8 * model.config.num_hidden_layers and not usage.declined
