"""`survey` against the dense weights that each model writes out itself."""

import copy
import math

import numpy as np
import pytest
import torch
import transformers
from heads import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import headwise
from headwise.heads.models import pretrained
from headwise.heads.recording import scores

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
KINDS = "gpt2", "llama", "mistral", "gemma2", "bert", "t5", "bart", "whisper", "vit"


def scores_by_definition(weights, real_queries, real_keys, ids, cross):
    """One query at a time, over the sequence with its padding taken out."""
    found = {name: [] for name in scores.NAMES}
    for entry, query in real_queries.nonzero().tolist():
        row, keys = weights[entry, :, query].double(), real_keys[entry].nonzero()[:, 0].tolist()
        found["first_token"].append(row[:, keys[0]])
        found["entropy"].append(torch.special.entr(row).sum(-1))
        if cross:
            continue
        found["distance"].append(row @ (torch.arange(row.shape[1]) - query).abs().double())
        at = keys.index(query)
        if at > 0:
            found["previous_token"].append(row[:, keys[at - 1]])
        if at + 1 < len(keys):
            found["next_token"].append(row[:, keys[at + 1]])
        same = [
            i for i in range(at) if ids is not None and ids[entry, keys[i]] == ids[entry, query]
        ]
        if same:
            found["duplicate_token"].append(row[:, keys[same[-1]]])
            found["induction"].append(row[:, keys[same[-1] + 1]])
    nothing = [torch.full((weights.shape[1],), math.nan)]
    return {name: torch.stack(rows or nothing).mean(0).float() for name, rows in found.items()}


def check_layer(layer, dense, real_queries, real_keys, ids):
    dense = dense * real_queries[:, None, :, None]
    mine = torch.stack([layer.weights(head) for head in range(layer.heads)], 1)
    assert_close(mine, dense, **CLOSE)
    assert_close(layer.summary.received, dense.sum(2), **CLOSE)
    assert_close(layer.summary.top_weights[..., 0], dense.amax(-1), **CLOSE)
    expected = scores_by_definition(dense, real_queries, real_keys, ids, layer.kind == "cross")
    assert_close(layer.scores, expected, equal_nan=True, **CLOSE)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_every_layer_matches_the_models_own_weights(kind):
    model, inputs = tiny.build(kind), tiny.inputs(kind)
    found = headwise.survey(model, **inputs)
    plain = model(**inputs, output_attentions=True)

    def side(prefix, dense):
        real = inputs.get(f"{prefix}attention_mask", torch.ones(2, dense.shape[2])).bool()
        return real, inputs.get(f"{prefix}input_ids")

    if model.config.is_encoder_decoder:
        dense = plain.encoder_attentions + plain.decoder_attentions + plain.cross_attentions
        source, target = side("", dense[0]), side("decoder_", dense[1])
        sides = [(source[0], *source), (target[0], *target), (target[0], *source)]
        assert [layer.kind for layer in found.layers] == ["self", "self", "cross"]
    else:
        dense = plain.attentions
        source = target = side("", dense[0])
        sides = [(source[0], *source)] * 2
    for layer, weights, tokens in zip(found.layers, dense, sides, strict=True):
        check_layer(layer, weights, *tokens)
    assert_close(found.output[0][target[0]], plain[0][target[0]], atol=1e-4, rtol=1e-4)


@settings(max_examples=12)
@given(kind=st.sampled_from(["gpt2", "bert"]), n=st.integers(1, 90), seed=st.integers(0, 99))
@torch.no_grad()
def test_scores_step_over_padding_wherever_it_lies(kind, n, seed):
    model, ids = tiny.build(kind), tiny.ids(2, n, seed=seed)
    real = torch.rand(2, n, generator=torch.Generator().manual_seed(seed)) < 0.7
    real[:, seed % n] = True
    inputs = {"input_ids": ids, "attention_mask": real.long()}
    dense = model(**inputs, output_attentions=True).attentions[1]
    check_layer(headwise.survey(model, layers=[1], **inputs).layers[1], dense, real, real, ids)


def test_an_additive_mask_marks_padding_too():
    model, inputs = tiny.build("llama"), tiny.inputs("llama")
    shown = torch.ones(11, 11).tril().bool() & inputs["attention_mask"].bool()[:, None, None]
    additive = torch.where(shown, 0, torch.finfo(torch.float32).min)
    theirs = headwise.survey(model, **inputs | {"attention_mask": additive})
    assert_close(theirs.layers[1].scores, headwise.survey(model, **inputs).layers[1].scores)


@torch.no_grad()
def test_torchs_own_transformer_with_equally_long_sides():
    torch.manual_seed(0)
    model = torch.nn.Transformer(16, 2, 1, 1, 16, batch_first=True)
    src, tgt = torch.randn(2, 2, 6, 16)
    real = torch.arange(6) < torch.tensor([[6], [4]])
    padding = dict.fromkeys(["src_key_padding_mask", "memory_key_padding_mask"], ~real)
    found = headwise.survey(model, src=src, tgt=tgt, tgt_key_padding_mask=~real.flip(0), **padding)
    assert [layer.kind for layer in found.layers] == ["self", "self", "cross"]
    attention = model.eval().encoder.layers[0].self_attn
    assert type(attention) is torch.nn.MultiheadAttention
    _, dense = attention(src, src, src, ~real, average_attn_weights=False)
    check_layer(found.layers[0], dense, real, real, None)
    assert_close(found.layers[2].weights(1).sum(-1), real.flip(0).float())
    assert "position" in found._repr_html_()


@torch.no_grad()
def test_an_appended_key_does_not_shift_the_positions():
    torch.manual_seed(0)
    model, x = torch.nn.MultiheadAttention(8, 2, add_bias_kv=True), torch.randn(5, 8)
    _, dense = model(x, x, x, average_attn_weights=False)
    layer = headwise.survey(model, query=x, key=x, value=x).layers[0]
    assert_close(layer.scores["previous_token"], dense.diagonal(-1, 1, 2).mean(-1))


def test_audio_frames_are_padded_as_the_model_pads_them():
    config = transformers.Wav2Vec2Config(**tiny.WIDTHS, num_hidden_layers=1, conv_dim=[8] * 7)
    real = (torch.arange(8000) < torch.tensor([[8000], [4000]])).long()
    inputs = {"input_values": torch.randn(2, 8000), "attention_mask": real}
    layer = headwise.survey(transformers.Wav2Vec2Model(config), **inputs).layers[0]
    assert_close(layer.summary.received[:, 0].sum(-1), torch.tensor([24.0, 12.0]))


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_queries_after_a_cache_stand_at_their_own_positions(cache):
    model, ids = tiny.build("llama"), tiny.ids(1, 9)
    static = cache == "static"
    past = transformers.StaticCache(model.config, 16) if static else transformers.DynamicCache()
    model(ids[:, :6], past_key_values=past)
    later = headwise.survey(model, input_ids=ids[:, 6:], past_key_values=past).layers[1]
    past.layers[1].keys.zero_()
    whole = headwise.survey(model, input_ids=ids, rows=[6, 7, 8]).layers[1]
    assert_close(later.weights(3)[..., :9], whole.weights(3, [6, 7, 8]), **CLOSE)
    for name in "previous_token", "first_token", "distance":
        assert_close(later.scores[name], whole.scores[name], **CLOSE)


def test_rows_limit_the_summary_and_the_scores_but_not_the_weights():
    model, inputs = tiny.build("gpt2"), tiny.inputs("gpt2")
    layer = headwise.survey(model, rows=[3, -1], top_k=2, grid=(2, 3), **inputs).layers[0]
    dense = layer.weights(2)
    assert dense.shape == (2, 11, 11)
    assert_close(layer.summary.received[:, 2], dense[:, [3, 10]].sum(1))
    assert_close(layer.scores["previous_token"][2], (dense[:, 3, 2].sum() + dense[0, 10, 9]) / 3)
    assert layer.summary.top_keys.shape == (2, 4, 2, 2)
    assert layer.summary.grid_max.shape == (2, 4, 2, 3)


def test_a_selection_keeps_each_layers_index():
    model = tiny.build("t5")
    found = headwise.survey(model, layers=[-1, "encoder.block.0.layer.0.SelfAttention"])
    assert [layer.index for layer in found.layers] == [0, 2]
    assert found.layers[2] is found.layers[-1] is found.layers[found.layers[2].name]
    assert 2 in found.layers and 1 not in found.layers
    with pytest.raises(IndexError, match="left out"):
        found.layers[1]
    with pytest.raises(KeyError, match="no layer 'nothing'"):
        found.layers["nothing"]


@torch.no_grad()
def test_a_shared_module_gives_a_layer_for_each_call():
    model, ids = tiny.build("albert"), tiny.ids(1, 7)
    layers = list(headwise.survey(model, input_ids=ids).layers)
    assert [(layer.index, layer.call) for layer in layers] == [(0, 0), (0, 1)]
    for layer, dense in zip(layers, model(ids, output_attentions=True).attentions, strict=True):
        assert_close(layer.weights(1), dense[:, 1], **CLOSE)


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(accelerated, fails):
    model = tiny.build("gpt2").train()
    model.transformer.drop.eval()
    if accelerated:
        headwise.accelerate(model)

    def state():
        hooks = [(m.training, dict(m._forward_pre_hooks)) for m in model.modules()]
        return model.config._attn_implementation, hooks

    before = state()
    if fails:
        with pytest.raises(headwise.ShapeError, match="rows holds 50"):
            headwise.survey(model, rows=[50], input_ids=tiny.ids(1, 5))
    else:
        output = headwise.survey(model, input_ids=tiny.ids(1, 5)).output
        assert_close(output.logits, copy.deepcopy(model).eval()(tiny.ids(1, 5)).logits, **CLOSE)
    assert state() == before


def test_half_precision_and_autocast():
    model, ids = tiny.build("llama"), tiny.ids(1, 9)
    exact = headwise.survey(model, input_ids=ids).layers[0]
    with torch.autocast("cpu", torch.bfloat16):
        mixed = headwise.survey(model, input_ids=ids).layers[0]
    for layer in mixed, headwise.survey(model.bfloat16(), input_ids=ids).layers[0]:
        assert_close(layer.weights(1), exact.weights(1), atol=0.05, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["llama", "t5", "vit"])
def test_a_gpu_gives_what_the_cpu_does(kind, tmp_path):
    model, inputs = tiny.build(kind), tiny.inputs(kind)
    here = headwise.survey(model, **inputs)
    there = headwise.survey(model.cuda(), **{name: x.cuda() for name, x in inputs.items()})
    for mine, theirs in zip(here.layers, there.layers, strict=True):
        assert_close(theirs.scores, mine.scores, equal_nan=True, atol=5e-3, rtol=0)
        assert_close(theirs.weights(3).cpu(), mine.weights(3), atol=5e-3, rtol=0)
    there.save_html(tmp_path / "page.html", entry=1)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("gpt2", {"input_ids": tiny.ids(1, 601)}, "601 tokens.* 600 positions"),
        ("roberta", {"input_ids": tiny.ids(1, 33)}, "33 tokens.* 32 positions"),
        ("gpt2", {"input_ids": tiny.ids(1, 0)}, "empty"),
        ("gpt2", {"input_ids": [[1, 2]]}, "return_tensors"),
        ("gpt2", {"input_ids": tiny.ids(3)}, "give .batch, tokens."),
        ("gpt2", {"layers": [2]}, "no layer 2; the model has 0 to 1"),
        ("gpt2", {"top_k": -1}, "top_k"),
        ("vit", {}, "give it an image"),
    ],
)
def test_mistakes_name_their_mend(kind, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        headwise.survey(tiny.build(kind), **options)


def leaders(found, score, count):
    table = np.stack([layer.scores[score] for layer in found.layers])
    return {divmod(int(at), 12) for at in np.argsort(-table, axis=None)[:count]}


def test_gpt2_has_its_published_heads_and_needs_them():
    """The figures are those of TransformerLens's Exploratory Analysis Demo, on the same tokens."""
    model = pretrained.load_model("openai-community/gpt2")
    found = headwise.survey(model)
    assert found.layers[4].scores["previous_token"][11] == pytest.approx(0.992, abs=5e-4)
    assert found.layers[4].labels[11] == ["previous_token"]
    assert found.layers[0].scores["duplicate_token"][5] == pytest.approx(0.703, abs=5e-4)
    assert leaders(found, "duplicate_token", 2) == {(0, 5), (3, 0)}
    induction = {(5, 1), (6, 9), (5, 5), (7, 10), (7, 2)}
    assert leaders(found, "induction", 5) == induction

    torch.manual_seed(0)
    ids = torch.randint(100, 20000, (2, 100)).repeat(1, 2)[:1]

    def loss(logits):
        return torch.nn.functional.cross_entropy(logits[0, -100:-1], ids[0, -99:])

    @torch.no_grad()
    def rise(heads):
        with headwise.ablate(model, heads):
            return loss(model(ids, logits_to_keep=100).logits) - loss(found.output.logits)

    random = [divmod(int(at), 12) for at in np.random.default_rng(0).choice(144, 5, replace=False)]
    assert rise(induction) > max(rise(random), 0) + 0.5


def test_bert_has_the_next_token_head_that_clark_and_others_found():
    name = "google-bert/bert-base-uncased"
    text = pretrained.load_tokenizer(name)(
        "The ferry left the harbour at dawn.", return_tensors="pt"
    )
    layer = headwise.survey(pretrained.load_model(name), layers=[2], **text).layers[2]
    assert layer.labels[0] == ["next_token"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("layer", "layers"), ("row", "rows"), ("topk", "top_k"), ("tokeniser", "tokenizer")],
)
def test_a_near_miss_of_a_keyword_is_refused(typed, meant):
    with pytest.raises(TypeError, match=f"{typed!r}; did you mean {meant!r}"):
        headwise.survey(tiny.build("gpt2"), input_ids=tiny.ids(1, 4), **{typed: 1})


def test_other_keywords_and_those_that_forward_names_reach_the_model():
    class Echo(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = headwise.nn.MultiHeadAttention(4, 1)

        def forward(self, layer, **rest):
            self.attention(torch.ones(1, 2, 4))
            return layer, rest

    assert headwise.survey(Echo(), layer=3, labels=1).output == (3, {"labels": 1})
