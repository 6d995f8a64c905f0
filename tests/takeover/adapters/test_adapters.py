"""MPNet and DeBERTa, against their own attention."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
import transformers
from takeover.transformers.pairs import (
    assert_near,
    assert_same_as_eager,
    kernel_calls,
    output_and_gradients,
    text,
)
from torch.export import Dim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import headwise
from headwise.takeover.acceleration import accelerated, attention_modules

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore::torch.jit.TracerWarning", "ignore:.*gradient_checkpointing"
)

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "max_relative_positions": 9}
V3 = {"position_buckets": 6, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
FAMILIES = {"MPNet": {}, "Deberta": RELATIVE, "DebertaV2": RELATIVE | V3}
each_family = pytest.mark.parametrize("family", FAMILIES)
each_deberta = pytest.mark.parametrize("family", ["Deberta", "DebertaV2"])


def tiny(family, task="Model", **changes):
    kind = getattr(transformers, family + task)
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES | FAMILIES[family] | changes))
    with torch.no_grad():  # default weights give nearly uniform attention, which hides faults
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.eval()


def classes(model):
    return [type(module) for module in model.modules()]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("MPNet", {}),
        ("Deberta", {}),
        ("Deberta", {"pos_att_type": ["c2p"], "max_relative_positions": -1}),
        ("Deberta", {"pos_att_type": "p2c|p2p"}),
        ("Deberta", {"relative_attention": False}),
        ("DebertaV2", {}),
        ("DebertaV2", {"pos_att_type": ["c2p"], "position_buckets": -1}),
        ("DebertaV2", {"pos_att_type": ["p2c"], "share_att_key": False}),
        ("DebertaV2", {"pos_att_type": None}),
        ("DebertaV2", {"relative_attention": False}),
        ("DebertaV2", {"conv_kernel_size": 3, "attention_head_size": 8, "share_att_key": False}),
        ("DebertaV2", {"position_buckets": 64, "max_relative_positions": -1}),
    ],
)
def test_outputs_and_gradients_even_at_padding(family, changes):
    model, given = tiny(family, **changes), text(tokens=150)
    calls = assert_same_as_eager(model, lambda: output_and_gradients(model, given))
    assert [module for module, _ in calls] == list(attention_modules(model).values())
    assert all(options["bias"] is None for _, options in calls)
    with torch.no_grad():
        assert_same_as_eager(model, lambda: model(**given)[:1])


@each_family
@pytest.mark.parametrize(
    "real", [None, [[1], [1]], [[0, 0, 1, 1], [1, 0, 1, 0]], [[1, 1, 0], [0, 0, 0]]]
)
def test_padding_of_any_shape(family, real):
    model, given = tiny(family), {"input_ids": text()["input_ids"]}
    if real:
        given = text(tokens=len(real[0])) | {"attention_mask": torch.tensor(real)}
    assert_same_as_eager(model, lambda: output_and_gradients(model, given))


def test_a_loss_that_counts_padded_positions():
    model, answer = tiny("DebertaV2", "ForQuestionAnswering"), torch.tensor([1, 2])
    given = text() | {"start_positions": answer, "end_positions": answer + 1}
    assert_same_as_eager(model, lambda: output_and_gradients(model, given))


@each_family
def test_output_attentions_and_the_gradient_by_them(family):
    model = tiny(family, output_attentions=True)

    def run():
        out = model(**text())
        return *out.attentions, *torch.autograd.grad(out[0][..., 0].sum(), out.attentions)

    assert_same_as_eager(model, run)


@each_family
def test_a_device_without_score_mod_gets_a_bias(family, monkeypatch):
    monkeypatch.setattr("headwise.takeover.adapters.attention.runs_score_mod", lambda x: False)
    model = tiny(family)
    calls = assert_same_as_eager(model, lambda: output_and_gradients(model, text()))
    assert not any("score_mod" in options for _, options in calls)


@pytest.mark.parametrize("with_weights", [False, True])
@each_deberta
def test_an_encoder_given_its_own_pairs_and_positions(family, with_weights):
    encoder, x = tiny(family).encoder, torch.randn(2, 7, 32, requires_grad=True)
    pairs, positions = torch.rand(2, 7, 7) < 0.6, torch.randint(-12, 12, (1, 7, 7))
    pairs[0, 2] = False

    def run():
        out = encoder(x, pairs.long(), relative_pos=positions, output_attentions=with_weights)[0]
        return out, *torch.autograd.grad(out.sin().sum(), (x, encoder.rel_embeddings.weight))

    assert_same_as_eager(encoder, run)


@pytest.mark.parametrize(("n_q", "terms"), [(7, ["c2p", "p2c"]), (3, ["c2p"]), (12, ["c2p"])])
def test_queries_from_other_states(n_q, terms):
    encoder = tiny("DebertaV2", pos_att_type=terms).encoder
    x, queries, pairs = torch.randn(2, 7, 32), torch.randn(2, n_q, 32), torch.ones(2, n_q, 7)
    assert_same_as_eager(encoder, lambda: encoder(x, pairs, query_states=queries)[:1])


def test_mpnet_with_an_additive_mask_of_ones_own():
    model = tiny("MPNet")
    for mask in torch.randn(2, 1, 11, 11), torch.full((1, 1, 11, 11), -torch.inf).triu(1):
        given = text() | {"attention_mask": mask}
        assert_same_as_eager(model, partial(output_and_gradients, model, given))


@each_family
def test_one_layer_of_a_model_converted_or_restored(family):
    model = tiny(family)
    expected = model(**text())[0]
    headwise.accelerate(model.encoder.layer[0])
    assert_near(model(**text())[0], expected)
    headwise.restore(headwise.accelerate(model).encoder.layer[1])
    assert_near(model(**text())[0], expected)


@each_family
def test_bfloat16_is_as_accurate_as_the_models_own(family):
    exact, model = tiny(family)(**text())[0], tiny(family)

    def error(model):
        return (model(**text())[0] - exact).square().mean().sqrt()

    narrow = copy.deepcopy(model).bfloat16()
    limit = 2 * error(narrow)
    for grad in False, True:
        with torch.set_grad_enabled(grad):
            assert error(headwise.accelerate(narrow)) < limit
            with torch.autocast("cpu", torch.bfloat16):
                assert error(headwise.accelerate(model)) < limit


@each_family
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_is_replayed_by_checkpointing(family, reentrant):
    model = tiny(family, attention_probs_dropout_prob=0.3, norm_rel_ebd="none")
    without = headwise.accelerate(model)(**text())[0]

    def run():
        torch.manual_seed(1)
        return output_and_gradients(model.train(), text())

    expected = run()
    assert not torch.allclose(expected[0], without, atol=0.01)
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    else:
        for layer in model.encoder.layer:
            layer.forward = lambda *x, own=layer.forward, **named: checkpoint(
                partial(own, **named), *x, use_reentrant=reentrant
            )
    for got, wanted in zip(run(), expected, strict=True):
        assert_near(got, wanted)


@each_family
def test_it_stays_an_ordinary_model(family, tmp_path):
    model = tiny(family)
    before, keys, expected = classes(model), list(model.state_dict()), model(**text())[0]
    headwise.accelerate(headwise.accelerate(model)).save_pretrained(tmp_path)
    assert list(model.state_dict()) == keys
    assert [x.__name__ for x in classes(model)] == [x.__name__ for x in before]
    assert torch.equal(transformers.AutoModel.from_pretrained(tmp_path)(**text())[0], expected)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        with kernel_calls(twin) as calls:
            assert_near(twin(**text())[0], expected)
        assert len(calls) == 2
        assert classes(headwise.restore(twin)) == before


class Encoding(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, real):
        return self.model(ids, real)[0]


def exported(model, example):
    program = torch.export.export(model, example, dynamic_shapes=[{1: Dim.DYNAMIC}] * 2)
    assert "headwise" in str(program.graph)
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file).module()


def jit_traced(model, example):
    return torch.jit.trace(model, example, check_trace=False)


@pytest.mark.parametrize("trace", [exported, jit_traced])
@each_family
@torch.no_grad()
def test_a_trace_of_a_short_unpadded_text_serves_a_long_padded_one(family, trace):
    model, long = Encoding(tiny(family, num_hidden_layers=1)), text(tokens=40).values()
    expected, short = model(*long), text(tokens=5)["input_ids"]
    traced = trace(headwise.accelerate(model), (short, torch.ones_like(short)))
    assert_near(traced(*long), expected)


@pytest.mark.parametrize("family", ["MPNet", "DebertaV2"])
def test_training_under_torch_compile(family):
    model = tiny(family, num_hidden_layers=1)
    model.pooler = None  # unused, so only a compiled model gives it gradients
    expected = output_and_gradients(model, text())
    headwise.accelerate(model).compile(fullgraph=True, backend="aot_eager")
    for got, wanted in zip(output_and_gradients(model, text()), expected, strict=True):
        assert_near(got, wanted)


@each_family
@pytest.mark.filterwarnings("ignore")  # the exporter's, and NumPy's for log(0)
def test_an_onnx_export_has_standard_operators(family):
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    model, long = Encoding(tiny(family, num_hidden_layers=1)).eval(), text(tokens=40)
    expected, example, file = model(*long.values()), tuple(text().values()), io.BytesIO()
    names = {"input_names": list(long), "dynamic_axes": {name: {1: "n"} for name in long}}
    torch.onnx.export(headwise.accelerate(model), example, file, dynamo=False, **names)
    (got,) = evaluator(file.getvalue()).run(None, {name: x.numpy() for name, x in long.items()})
    assert_near(torch.from_numpy(got), expected)


@each_family
def test_training_makes_no_square_tensor_but_mpnets_own_mask(family):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    model, n = headwise.accelerate(tiny(family, num_hidden_layers=1)), 500
    with Largest() as largest:
        model(**text(tokens=n))[0].sum().backward()
    assert largest.size <= 2 * n * n if family == "MPNet" else largest.size < n * n


@each_family
def test_survey_gives_the_models_weights(family):
    model, given = tiny(family), text()
    before, weights = classes(model), model(**given, output_attentions=True).attentions
    survey, real = headwise.survey(model, **given), given["attention_mask"].bool()
    assert classes(model) == before
    for layer, expected in zip(survey.layers, weights, strict=True):
        assert_near(layer.weights(3)[real], expected[:, 3][real])


def test_ablating_a_head_zeroes_its_columns():
    model, cut = tiny("DebertaV2"), tiny("DebertaV2")
    cut.encoder.layer[1].attention.output.dense.weight.data[:, 16:24] = 0
    with headwise.ablate(model, [(1, 2)]):
        assert_near(model(**text())[0], cut(**text())[0])


def with_subclass():
    model = tiny("DebertaV2", num_hidden_layers=1)
    module = model.encoder.layer[0].attention.self
    module.__class__ = type("Mine", (type(module),), {})
    return model


def with_own_forward():
    model = tiny("MPNet", num_hidden_layers=1)
    module = model.encoder.layer[0].attention.attn
    module.forward = module.forward
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (partial(tiny, "Deberta", talking_head=True), "and 1 more unconverted: talking_head"),
        (with_subclass, "Mine is a subclass"),
        (with_own_forward, "forward has been replaced"),
    ],
)
def test_what_an_adapter_would_get_wrong_is_refused_by_name(build, reason):
    model = build()
    before = classes(model)
    refused = pytest.raises(ValueError, match="computes its attention itself")
    with pytest.warns(UserWarning, match=reason), refused, accelerated(model):
        pass
    assert classes(model) == before
