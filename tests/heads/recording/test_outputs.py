"""A survey's outputs, writes, counts, rollout and generation, against the eager model."""

import pickle
from functools import reduce
from pathlib import Path

import pytest
import torch
import transformers
from heads import tiny
from torch.testing import assert_close

import headwise
from headwise.heads.recording import rollout
from headwise.heads.recording.capture import Capture

CLOSE = {"atol": 5e-5, "rtol": 1e-4}
each_family = pytest.mark.parametrize("kind", tiny.FAMILIES)
pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@each_family
def test_outputs_values_and_writes_match_the_eager_model(kind):
    model, inputs, own = tiny.build(kind), tiny.inputs(kind), {}
    with tiny.hooked(model, own.__setitem__):
        model(**inputs)
    found = pickle.loads(pickle.dumps(headwise.survey(model, keep_outputs=True, **inputs).layers))
    for layer, projection in zip(found, tiny.projections(model), strict=True):
        mask = inputs.get("decoder_attention_mask" if "decoder" in layer.name else "attention_mask")
        z = own[layer.index] * (1 if mask is None else mask[:, None, :, None])
        assert_close(layer.outputs, z, **CLOSE)
        assert layer.values.shape[1] == (2 if kind == "llama" else 4)
        values = layer.values.repeat_interleave(4 // layer.values.shape[1], 1)
        assert_close(layer.weights() @ values, z, **CLOSE)
        assert_close(layer.weights(rows=[-1])[:, 2], layer.weights(2, [-1]))
        for head in range(4):
            alone = (z * torch.eye(4)[head, :, None, None]).transpose(1, 2).flatten(2)
            assert_close(layer.writes(head), projection(alone) - projection(0 * alone), **CLOSE)


def test_the_writes_of_torchs_own_attention_outlive_its_weights():
    model, x = torch.nn.MultiheadAttention(8, 2, bias=False), torch.randn(5, 3, 8)
    expected = model(x, x, x)[0].transpose(0, 1)
    layer = headwise.survey(model, keep_outputs=True, query=x, key=x, value=x).layers[0]
    model.out_proj.weight.zero_()
    assert_close(layer.writes(0) + layer.writes(1), expected)
    with pytest.raises(ValueError, match="no head 2"):
        layer.writes(2)
    with pytest.raises(ValueError, match="keep_outputs=True"):
        headwise.survey(model, query=x, key=x, value=x).layers[0].writes(0)


class Adapted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.adapter = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x):
        return self.base(x) + self.adapter(x)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("projection", "message"),
    [
        (torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 8)), "no linear map"),
        (Adapted(), "more than one plain matrix"),
        (Doubled(8, 8), "more than one plain matrix"),
    ],
)
def test_writes_need_one_linear_map_of_the_merged_heads(projection, message):
    model = headwise.nn.MultiHeadAttention(8, 2)
    model.o_proj = projection
    layer = headwise.survey(model, keep_outputs=True, x=torch.randn(1, 5, 8)).layers[0]
    with pytest.raises(ValueError, match=message):
        layer.writes(0)


def test_counts_pool_batches_into_the_scores_of_the_whole():
    model, inputs = tiny.build("gpt2"), tiny.inputs("gpt2")
    whole = headwise.survey(model, **inputs).layers[1]
    parts = [
        headwise.survey(model, **{name: x[[entry]] for name, x in inputs.items()}).layers[1]
        for entry in range(2)
    ]
    assert (whole.counts["entropy"], whole.counts["previous_token"]) == (18, 16)
    for name, score in whole.scores.items():
        total = sum(part.scores[name] * part.counts[name] for part in parts)
        assert_close(total / sum(part.counts[name] for part in parts), score)


def dense_rollout(attentions):
    steps = [(x.mean(1) + torch.eye(x.shape[-1])) / 2 for x in attentions]
    return reduce(torch.matmul, reversed(steps))


@pytest.mark.parametrize("kind", [*tiny.FAMILIES, "albert"])
def test_rollout_matches_the_product_of_the_eager_weights(kind, monkeypatch):
    monkeypatch.setattr(rollout, "_CHUNK_ELEMENTS", 400)
    model, inputs = tiny.build(kind), tiny.inputs(kind)
    if kind == "t5":
        model.config.num_layers = 3
        model = type(model)(model.config).eval()
    plain = model(**inputs, output_attentions=True)
    expected = dense_rollout(plain.encoder_attentions if kind == "t5" else plain.attentions)
    expected *= inputs.get("attention_mask", torch.ones(1))[..., None]
    found = headwise.survey(model, **inputs)
    assert_close(found.rollout(), expected, **CLOSE)
    assert_close(found.rollout(rows=[-1, 4, 4]), expected[:, [-1, 4, 4]], **CLOSE)


def test_rollout_takes_consecutive_layers_of_one_stack():
    config = tiny.build("t5").config
    config.num_layers = config.num_decoder_layers = 3
    model, inputs = transformers.T5Model(config).eval(), tiny.inputs("t5")
    dense = model(**inputs, output_attentions=True).decoder_attentions
    decoder = headwise.survey(model, layers=[5, 7], **inputs)  # 6 is cross-attention
    assert_close(decoder.rollout([2]), dense_rollout(dense[1:])[:, [2]], **CLOSE)
    with pytest.raises(headwise.ShapeError, match="rows="):
        decoder.rollout(max_bytes=100)
    for layers, message in ([0, 2], "left out layer 1"), ([4], "has none"):
        with pytest.raises(ValueError, match=message):
            headwise.survey(model, layers=layers, **inputs).rollout()


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_rollout_refuses_two_towers_and_a_cache():
    class Towers(torch.nn.ModuleDict):
        def forward(self, x):
            return [tower(x) for tower in self.values()]

    towers = Towers({x: torch.nn.Sequential(headwise.nn.MultiHeadAttention(8, 2)) for x in "ab"})
    with pytest.raises(ValueError, match="has 'a' and 'b'"):
        headwise.survey(towers, x=torch.randn(1, 3, 8)).rollout()
    model = tiny.build("llama")
    cache = model(tiny.ids(1, 4)).past_key_values
    with pytest.raises(ValueError, match="2 queries and 6 keys"):
        headwise.survey(model, input_ids=tiny.ids(1, 2), past_key_values=cache).rollout()


def test_one_row_of_a_long_rollout_holds_few_weights_at_a_time(monkeypatch):
    n, held, weights = 8000, [], Capture.weights

    def counted(*given):
        held.append((result := weights(*given)).numel())
        return result

    monkeypatch.setattr(Capture, "weights", counted)
    model = torch.nn.Sequential(*(headwise.nn.MultiHeadAttention(4, 1) for _ in range(2)))
    row = headwise.survey(model, top_k=0, grid=None, input=torch.randn(1, n, 4)).rollout([-1])
    assert_close(row.sum(), torch.tensor(1.0))
    assert row.shape == (1, 1, n) and max(held) < n * n / 10


def test_a_survey_saved_by_the_first_release_has_what_it_can():
    saved = Path(__file__).parents[2] / "compatibility/format1/survey.pickle"
    found = pickle.loads(saved.read_bytes())
    layer = found.layers[0]
    assert layer.outputs is layer.values is layer.counts is None
    expected = dense_rollout([layer.weights() for layer in found.layers])
    assert_close(found.rollout([0]), expected[:, [0]])


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", "whisper"])
def test_generate_surveys_the_greedy_continuation(kind):
    model, inputs = tiny.build(kind), tiny.inputs("llama" if kind == "gpt2" else kind)
    inputs = {name: x for name, x in inputs.items() if "decoder" not in name}
    model.generation_config.update(repetition_penalty=5.0, eos_token_id=list(range(260)))
    found = headwise.survey(model, generate=4, **inputs)
    assert model.generation_config.repetition_penalty == 5

    alone = {name: x[1:] for name, x in inputs.items()}
    if model.config.is_encoder_decoder:
        name, ids = "decoder_input_ids", torch.tensor([[model.config.decoder_start_token_id]])
    else:
        name, ids, alone = "input_ids", alone["input_ids"][:, 4:], {}
    for _ in range(4):
        ids = torch.cat([ids, model(**alone, **{name: ids}).logits[:, -1:].argmax(-1)], 1)
    expected = model(**alone, **{name: ids}).logits
    assert_close(found.output.logits[1:, -ids.shape[1] :], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "changed", "message"),
    [
        ("gpt2", tiny.inputs("gpt2"), "padding on the left"),
        ("gpt2", {"generate": 598}, "601 tokens"),
        ("gpt2", {"generate": -1}, "at least 0"),
        ("gpt2", {"labels": tiny.ids(1, 3)}, "cannot continue labels"),
        ("bert", {}, "a model that generates text"),
    ],
)
def test_generate_refuses_what_it_cannot_continue(kind, changed, message):
    with pytest.raises(ValueError, match=message):
        headwise.survey(tiny.build(kind), **{"generate": 2, "input_ids": tiny.ids(1, 3)} | changed)
