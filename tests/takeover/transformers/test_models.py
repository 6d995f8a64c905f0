"""Whole models against their eager backend."""

from functools import partial

import pytest
import torch
import transformers
from takeover.transformers.pairs import (
    MODELS,
    assert_near,
    assert_same_as_eager,
    generated_logits,
    inputs,
    is_structure,
    kernel_calls,
    output_and_gradients,
    text,
    tiny,
)

import headwise
import headwise.compat.transformers
from headwise.takeover.acceleration import accelerated, attention_modules

CONVERTIBLE = [name for name in MODELS if name != "convbert"]
WITH_BIAS = ("t5", "doge", "falcon")


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_outputs_and_gradients(name):
    model, given = tiny(name), inputs(name)
    calls = assert_same_as_eager(model, lambda: output_and_gradients(model, given))
    assert [module for module, _ in calls] == list(attention_modules(model).values())
    assert name in WITH_BIAS or all(is_structure(options) for _, options in calls)


@pytest.mark.parametrize(
    ("name", "part"), [("t5", "relative_attention_bias"), ("gpt_oss", "sinks")]
)
def test_a_learned_bias_and_sinks_get_their_own_gradients(name, part):
    model = tiny(name)

    def run():
        output_and_gradients(model, inputs(name))
        found = [p.grad for key, p in model.named_parameters() if part in key]
        assert len(found) == 2
        return found

    assert_same_as_eager(model, run)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    "name", ["gpt2", "llama", "mistral", "gemma2", "gpt_oss", "llama4", "t5", "bart"]
)
def test_generate_from_a_left_padded_batch(name, cache):
    if (name, cache) == ("llama4", "static") and transformers.__version__.startswith("5.17."):
        pytest.skip("this release cannot generate so with any backend")
    model = tiny(name)
    calls = assert_same_as_eager(
        model, lambda: generated_logits(model, text("left"), cache_implementation=cache)
    )
    assert name in WITH_BIAS or all(is_structure(options) for _, options in calls)


@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"prefill_chunk_size": 4}])
def test_other_ways_to_generate(settings):
    model = tiny("mistral")
    assert_same_as_eager(model, lambda: generated_logits(model, text("left"), **settings))


def test_decoding_without_padding_passes_no_mask():
    model, prompt = tiny("llama"), {name: x[:1] for name, x in text().items()}
    calls = assert_same_as_eager(model, lambda: generated_logits(model, prompt))
    assert [repr(options["mask"]) for _, options in calls] == ["causal()"] * 2 + ["None"] * 10


def test_all_layers_share_one_mask():
    model = headwise.accelerate(tiny("llama"))
    with kernel_calls(model) as calls:
        model(**text("left"))
    assert calls[0][1]["mask"] is calls[1][1]["mask"]


def test_a_query_that_sees_only_padding_stays_finite():
    model = headwise.accelerate(tiny("llama"))
    assert all(x.isfinite().all() for x in output_and_gradients(model, text("left")))


def test_padding_with_holes():
    model, given = tiny("bert"), text()
    given["attention_mask"][0, [2, 5]] = 0
    assert_same_as_eager(model, lambda: output_and_gradients(model, given))


def test_a_decoder_made_bidirectional():
    model = tiny("llama", is_causal=False)
    assert_same_as_eager(model, lambda: [model(text()["input_ids"]).logits])


@pytest.mark.parametrize("described_by", ["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_packed_sequences_equal_separate_ones(name, described_by):
    model, ids = tiny(name), text()["input_ids"][:1]
    expected = torch.cat([model(part).logits for part in ids.split([7, 4], 1)], 1)
    given = {"position_ids": torch.tensor([[*range(7), *range(4)]]), "use_cache": False}
    if described_by == "cu_seq_lens":  # with a cache, transformers does not look at the positions
        ends = torch.tensor([0, 7, 11], dtype=torch.int32)
        given |= {"use_cache": True, "cu_seq_lens_q": ends, "cu_seq_lens_k": ends}
    with accelerated(model), kernel_calls(model) as calls:
        assert_near(model(ids, **given).logits, expected)
    assert all(is_structure(options) for _, options in calls)


def test_a_decoder_layer_called_without_a_mask_is_causal_as_with_sdpa():
    model, x = tiny("llama", "sdpa").model, torch.randn(1, 6, 32)
    rotation = model.rotary_emb(x, torch.arange(6)[None])
    assert_same_as_eager(model, lambda: [model.layers[0](x, position_embeddings=rotation)])


def test_a_users_own_mask():
    model, ids = tiny("llama"), text()["input_ids"]
    visible = (torch.rand(2, 1, 11, 11) < 0.5) | torch.eye(11, dtype=torch.bool)
    additive = torch.where(visible, 0, torch.finfo(torch.float32).min)
    expected = model(ids, attention_mask=additive).logits
    headwise.accelerate(model)
    for mask in additive, visible:
        assert_near(model(ids, attention_mask=mask).logits, expected)
    with pytest.raises(TypeError, match="or additive floats"):
        model(ids, attention_mask=visible.long())


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("name", ["bert", "falcon", "gemma2", "gpt_oss", "t5", "vit"])
def test_output_attentions(name, gradients):
    model = tiny(name)

    @torch.set_grad_enabled(gradients)
    def run():
        output = model(**inputs(name), output_attentions=True)
        weights = [w for key in output if "attentions" in key for w in output[key]]
        assert len(weights) == len(attention_modules(model))
        if gradients:  # as when attention maps are distilled
            loss = sum(w.square().sum() for w in weights)
            found = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
            weights.append(torch.cat([gradient.flatten() for gradient in found]))
        return weights

    assert_same_as_eager(model, run)


def test_dropout_applies_in_training_only():
    model = headwise.accelerate(tiny("llama", attention_dropout=0.5))
    settled = model(**text()).logits

    def trained(seed):
        torch.manual_seed(seed)
        return model.train()(**text()).logits

    assert torch.equal(model(**text()).logits, settled)
    assert torch.equal(trained(0), trained(0))
    assert not torch.allclose(trained(0), trained(1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(reentrant):
    model = headwise.accelerate(tiny("gpt2")).train()
    torch.manual_seed(0)
    expected = output_and_gradients(model, text())[1]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(0)
    with kernel_calls(model) as calls:
        assert_near(output_and_gradients(model, text())[1], expected)
    assert all(is_structure(options) for _, options in calls)


@pytest.mark.parametrize("how", ["weights", "autocast"])
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_bfloat16_is_as_close_to_float32_as_eager_is(name, how):
    model, given = tiny(name), inputs(name)
    exact = model(**given).logits
    if how == "weights":
        model.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        eager = model(**given).logits
        ours = headwise.accelerate(model)(**given, output_attentions=True).logits
    assert ours.dtype == eager.dtype
    assert (ours - exact).norm() < 2 * (eager - exact).norm()


def test_compiled_whole_with_a_static_cache():
    model = tiny("llama", num_hidden_layers=1)
    settings = {"cache_implementation": "static", "max_new_tokens": 3}
    expected = generated_logits(model, text("left"), **settings)
    logits = model(**text()).logits
    headwise.accelerate(model)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert_near(
        torch.stack(generated_logits(model, text("left"), **settings)), torch.stack(expected)
    )
    assert_near(model(**text()).logits, logits)  # here the mask is made inside the graph


SENTENCES = ["Hello there", "The quick brown fox jumps over the lazy dog, and then"]


@torch.no_grad()
def test_pretrained_encoder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    given = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="headwise")
    with kernel_calls(model) as calls:
        actual = model(**given).last_hidden_state
    assert [repr(options["mask"])[:7] for _, options in calls] == ["padding"] * 6
    model.set_attn_implementation("eager")
    assert_near(actual, model(**given).last_hidden_state)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
def test_pretrained_decoder(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    given = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="eager", dtype=torch.float32
    )

    def run():
        real = model(**given).logits[given.attention_mask.bool()]
        return real, *generated_logits(model, given, max_new_tokens=3)

    assert len(assert_same_as_eager(model, run)) == 4 * model.config.num_hidden_layers


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["bert", "llama", "gemma2", "t5"])
def test_on_a_gpu(name):
    model = tiny(name).cuda()
    given, prompt = ({key: x.cuda() for key, x in d.items()} for d in (inputs(name), text("left")))
    assert_same_as_eager(model, lambda: output_and_gradients(model, given))
    for cache in ("dynamic", "static") if model.can_generate() else ():
        settings = {"cache_implementation": cache, "disable_compile": True}
        assert_same_as_eager(model, partial(generated_logits, model, prompt, **settings))
