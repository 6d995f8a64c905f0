"""Every family agrees with its own forward, and models that only look like one are left alone."""

import copy
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from cases import assert_accurate
from takeover.blocks.tiny_families import (
    MODELS,
    accelerated,
    blocks_ran,
    inputs,
    randomized,
    text,
    tiny,
)
from torch.testing import assert_close

import headwise
from headwise.backends.cpu import plan
from headwise.takeover.blocks import forward, reading


def assert_within_the_rule(name, dtype, lengths):
    model = tiny(name).to(dtype)
    exact = copy.deepcopy(model).double()(**inputs(name, lengths, torch.float64))[0]
    given = inputs(name, lengths, dtype)
    with blocks_ran(2):
        got = accelerated(model)(**given)[0]
    assert got.dtype == dtype
    assert_accurate(name, got, exact, model(**given)[0])


@pytest.mark.parametrize("name", MODELS)
def test_a_family_meets_the_accuracy_rule(name, width):
    for lengths in (3,), (37, 37, 20):
        assert_within_the_rule(name, torch.float32, lengths)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["bert", "mpnet", "dinov2", "gemma3", "gpt2", "whisper"])
def test_16_bit_weights(name, dtype):
    for lengths in (3,), (30, 20):
        assert_within_the_rule(name, dtype, lengths)


@pytest.mark.parametrize("name", MODELS)
def test_under_install(name):
    model, given = tiny(name), inputs(name)
    expected = model(**given)[0]
    with headwise.install(), blocks_ran(2):
        assert_close(model(**given)[0], expected, atol=1e-4, rtol=0)
    with blocks_ran(0):
        assert torch.equal(model(**given)[0], expected)


def test_install_and_accelerate_together():
    model = accelerated(tiny("bert"))
    model.encoder.layer[0].output.register_forward_hook(lambda *_: None)
    with headwise.install() as counts, blocks_ran(1, "a hook"):
        model(**text())
    assert counts._own_forwards() == {"a hook on output": 1}


@pytest.mark.parametrize("how", ["accelerate", "install"])
def test_gradient_checkpointing_still_recomputes(how):
    model, calls = tiny("llama").train(), []
    model.gradient_checkpointing_enable()
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    with headwise.install() as installed, torch.enable_grad():
        if how == "accelerate":
            installed.remove()
            headwise.accelerate(model)
        model(**text()).logits.sum().backward()
    assert len(calls) == 2


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("activation", ["relu", torch.nn.GELU(), torch.nn.SiLU()])
def test_torchs_encoder_layer(norm_first, batch_first, activation):
    settings = {"norm_first": norm_first, "batch_first": batch_first, "activation": activation}
    layer = randomized(torch.nn.TransformerEncoderLayer(48, 4, 80, **settings))
    x = torch.randn((3, 21, 48) if batch_first else (21, 3, 48))
    hidden = torch.arange(21) >= torch.tensor([[21], [9], [14]])
    causal = torch.nn.Transformer.generate_square_subsequent_mask(21)
    for given, masks in [
        (x, {}),
        (x, {"src_key_padding_mask": hidden, "src_mask": causal.isneginf()}),
        (x, {"src_mask": causal, "is_causal": True}),
        (x[0] if batch_first else x[:, 0], {"src_key_padding_mask": hidden[1]}),
    ]:
        expected = layer(given, **masks)
        with blocks_ran(1):
            assert_close(accelerated(layer)(given, **masks), expected, atol=1e-4, rtol=0)


def test_torchs_fast_path_takes_any_gelu_for_the_exact_one():
    activation = torch.nn.GELU("tanh")
    layer = randomized(torch.nn.TransformerEncoderLayer(48, 4, 80, 0, activation, batch_first=True))
    x = torch.randn(2, 9, 48)
    expected = layer(x)
    with headwise.install(), blocks_ran(0, "activation"):
        assert_close(layer(x), expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("nests", [False, True])
def test_torchs_encoder_gives_zeros_exactly_where_torch_does(nests):
    layer = torch.nn.TransformerEncoderLayer(48, 4, 80, batch_first=True)
    encoder = randomized(torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=nests))
    x, hidden = torch.randn(2, 9, 48), torch.arange(9) >= torch.tensor([[9], [4]])
    expected = encoder(x, src_key_padding_mask=hidden)
    assert expected[hidden].any() != nests
    with blocks_ran(2):
        assert_close(accelerated(encoder)(x, src_key_padding_mask=hidden), expected)
    with headwise.install(), blocks_ran(2):
        assert_close(encoder(x, src_key_padding_mask=hidden), expected)


@pytest.mark.parametrize(
    ("kind", "whole"),
    [("arcee", 0), ("cohere", 0), ("gemma", 2), ("granite", 0), ("helium", 0), ("olmo", 0)],
)
def test_only_true_copies_of_llama_run_whole(kind, whole):
    sizes = MODELS["qwen3"][1] | {"head_dim": 12}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    with blocks_ran(whole, "code"):
        assert_close(accelerated(model)(**text()).logits, model(**text()).logits, atol=1e-4, rtol=0)


def test_a_block_that_computes_something_else_fails_its_trial(monkeypatch):
    monkeypatch.setitem(reading._ACTIVATIONS, "GELUActivation", "silu")
    monkeypatch.setattr(forward, "_agreeing", set())
    model = tiny("bert")
    with blocks_ran(0, "on a trial input"):
        assert_close(accelerated(model)(**text())[0], model(**text())[0])


@pytest.mark.parametrize("unpad", [False, True])
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_nan_in_one_text_reaches_no_other(name, unpad):
    model, given = accelerated(tiny(name), unpad=unpad), text((30, 9, 20))
    x = model.get_input_embeddings()(given.pop("input_ids"))
    expected = model(inputs_embeds=x, **given, use_cache=False)[0]
    x[0] = torch.nan
    for _ in range(2):  # the second call finds NaN in its workspace
        with blocks_ran(2):
            got = model(inputs_embeds=x, **given, use_cache=False)[0]
        assert got[0].isnan().all() and torch.equal(got[1:], expected[1:])


def test_several_threads_share_one_model():
    model = accelerated(tiny("bert").requires_grad_(False), unpad=True)
    batches = [text((n, 1 + n // 2)) for n in range(2, 50)]
    with ThreadPoolExecutor(4) as pool, blocks_ran(2 * len(batches)):
        results = list(pool.map(lambda batch: model(**batch)[0], batches))
    assert all(torch.equal(x, model(**b)[0]) for x, b in zip(results, batches, strict=True))


def test_extra_memory_is_linear_in_the_tokens_and_holds_no_weights(monkeypatch):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval()
    headwise.accelerate(layer)(torch.ones(1, 99, 64))
    peaks = []
    for n in 1, 512, 5120:
        monkeypatch.setattr(plan, "_idle_workspaces", [])
        tracemalloc.start()
        with blocks_ran(1):
            layer(torch.ones(1, n, 64))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] < sum(parameter.nbytes for parameter in layer.parameters()) / 2
    assert peaks[2] < 10.5 * peaks[1] < 10.5 * 6 * 512 * 64 * 4


def test_a_wrong_causal_hint_is_left_to_torch():
    layer = randomized(torch.nn.TransformerEncoderLayer(48, 4, 80, batch_first=True))
    x, hidden = torch.randn(2, 9, 48), ~torch.ones(9, 9, dtype=torch.bool).tril().triu(-1)
    expected = layer(x, hidden, is_causal=True)
    with headwise.install(), blocks_ran(0, "not causal"):
        assert_close(layer(x, hidden, is_causal=True), expected, atol=1e-4, rtol=0)


def test_in_place_of_flash_attention_packed_sequences_stay_apart(tmp_path):
    plain, ids = tiny("llama"), text((9,))["input_ids"]
    expected = torch.cat([plain(part).logits for part in ids.split([4, 5], 1)], 1)
    plain.save_pretrained(tmp_path)
    with headwise.install(flash_attn=True), blocks_ran(2):
        model = type(plain).from_pretrained(tmp_path, attn_implementation="flash_attention_2")
        got = model(ids, position_ids=torch.cat([torch.arange(4), torch.arange(5)])[None]).logits
    assert_close(got, expected, atol=1e-4, rtol=0)


def test_a_cache_that_was_filled_in_place_can_be_flattened_for_export():
    from transformers.integrations.executorch import _get_cache_dict

    plain = tiny("gemma3")
    ours, theirs = (x(**text((9, 9))).past_key_values for x in (accelerated(plain), plain))
    assert_close(_get_cache_dict(ours), _get_cache_dict(theirs), atol=1e-4, rtol=0)
