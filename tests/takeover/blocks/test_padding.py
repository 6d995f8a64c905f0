"""`unpad`."""

import pytest
import torch
import transformers
from takeover.blocks.tiny_families import ENCODERS, accelerated, blocks_ran, randomized, text, tiny
from torch.testing import assert_close

import headwise
from headwise.backends import cpu

LENGTHS = 40, 3, 17
TEXTS = ["Short.", "A somewhat longer sentence, which makes the others padded.", "Four more words."]


@pytest.fixture
def skipped(monkeypatch):
    """For each block that ran whole, how many positions it did not compute."""
    counts, run = [], cpu.run_block

    def counting(weights, x, calls, real):
        if x.shape[0] > 1:  # or else it is a block's trial
            counts.append(0 if real is None else int((~real).sum()))
        return run(weights, x, calls, real)

    monkeypatch.setattr(cpu, "run_block", counting)
    return counts


def after_the_blocks(model, **given):
    states = []
    last = [x for x in model.modules() if type(x).__name__.endswith(("Layer", "Block"))][-1]
    with last.register_forward_hook(lambda _, __, out: states.append(out)):
        model(**given)
    return states[0][0] if isinstance(states[0], tuple) else states[0]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", [*ENCODERS, "llama"])
def test_true_gives_zeros_on_either_path(name, side, skipped):
    plain, given = tiny(name), text(LENGTHS, side) | {"use_cache": False}
    real = given["attention_mask"].bool()
    expected = after_the_blocks(plain, **given) * real[..., None]
    model = accelerated(plain, unpad=True)
    for gradients in False, True:
        with torch.set_grad_enabled(gradients):
            got = after_the_blocks(model, **given)
        assert_close(got, expected, atol=1e-4, rtol=0)
        assert not got[~real].any()
    assert skipped == [int((~real).sum())] * 2


def test_a_mask_with_holes_and_an_empty_text():
    plain, given = tiny("bert"), text(LENGTHS)
    given["attention_mask"][0, 5:30:3] = given["attention_mask"][1] = 0
    expected = plain(**given)[0] * given["attention_mask"][..., None]
    model = accelerated(plain, unpad=True)
    assert_close(model(**given)[0], expected, atol=1e-4, rtol=0)
    given["attention_mask"][:] = 0
    assert not model(**given)[0].any()


def test_with_a_cache_the_padding_is_computed_and_then_zero():
    model, given = accelerated(tiny("llama"), unpad=True), text(LENGTHS, "left")
    result = model.model(**given)
    assert not result.last_hidden_state[given["attention_mask"] == 0].any()
    assert result.past_key_values.layers[1].keys.isfinite().all()


@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_layer(batch_first, skipped):
    layer = randomized(torch.nn.TransformerEncoderLayer(48, 4, 80, batch_first=batch_first))
    x, hidden = torch.randn(5, 5, 48), torch.arange(5) > torch.arange(5)[:, None]
    expected = layer(x, src_key_padding_mask=hidden)
    expected[hidden if batch_first else hidden.T] = 0
    for gradients in False, True:
        with torch.set_grad_enabled(gradients):
            assert_close(accelerated(layer, unpad=True)(x, None, hidden), expected)
    assert skipped == [10]


@pytest.mark.parametrize("unpad", [None, False])
def test_otherwise_padded_positions_hold_the_models_own_values(unpad, skipped):
    plain, given = tiny("bert"), text(LENGTHS)
    model = headwise.accelerate(accelerated(plain, unpad=True), unpad=unpad)
    assert_close(model(**given)[0], plain(**given)[0], atol=1e-4, rtol=0)
    assert skipped == [0, 0]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_classifier_skips_padding_unless_it_could_be_seen(side, skipped):
    plain, given = tiny("bert", "BertForSequenceClassification"), text(LENGTHS, side)
    model = accelerated(plain)
    assert_close(model(**given).logits, plain(**given).logits)
    assert skipped == [60 if side == "right" else 58] * 2  # it reads the first position
    skipped.clear()
    model(**given, output_hidden_states=True)
    model.bert(**given)
    with model.bert.register_forward_hook(lambda *_: None):
        model(**given)
    accelerated(plain, unpad=False)(**given)
    assert skipped == [0] * 8


def test_sentence_transformers_skips_padding_only_where_it_pools(skipped):
    pytest.importorskip("sentence_transformers")
    from sentence_transformers import SentenceTransformer

    plain = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model = accelerated(plain)
    with blocks_ran(6):
        assert_close(model.encode(TEXTS), plain.encode(TEXTS), atol=1e-5, rtol=0)
    assert all(skipped)
    skipped.clear()
    ours, theirs = (x.encode(TEXTS, output_value=None)[0] for x in (model, plain))
    assert_close(ours["token_embeddings"], theirs["token_embeddings"], atol=1e-4, rtol=0)
    assert skipped == [0] * 6


def test_refusals_leave_the_model_as_it_was():
    layer = torch.nn.MultiheadAttention(8, 2)
    with pytest.raises(ValueError, match="whole blocks"):
        headwise.accelerate(layer, unpad=True)
    with pytest.raises(TypeError, match="True, False or None"):
        headwise.accelerate(layer, unpad="yes")
    assert type(layer) is torch.nn.MultiheadAttention


class MeanHead(torch.nn.Module):
    def forward(self, x):
        return x.mean(1)


@pytest.mark.parametrize("head", [MeanHead(), torch.nn.Flatten()])
def test_a_head_of_your_own_may_read_the_padding(head):
    plain = tiny("roberta", "RobertaForSequenceClassification")
    plain.classifier = head
    assert_close(accelerated(plain)(**text()).logits, plain(**text()).logits, atol=1e-4, rtol=0)


def test_a_decoders_classifier_may_read_the_padding():
    plain, given = tiny("llama", "LlamaForSequenceClassification", use_cache=False), text()
    given["inputs_embeds"] = plain.get_input_embeddings()(given.pop("input_ids"))
    assert_close(accelerated(plain)(**given).logits, plain(**given).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("mask", [torch.arange(16)[None] < 9, torch.ones(1, 1, 9, 16).tril() > 0])
def test_a_static_caches_empty_slots_are_not_the_tokens_padding(mask):
    def logits(model):
        cache = transformers.StaticCache(model.config, 16)
        return model(text((9,))["input_ids"], mask, past_key_values=cache).logits

    plain = tiny("llama")
    assert_close(logits(accelerated(plain, unpad=True)), logits(plain), atol=1e-4, rtol=0)
