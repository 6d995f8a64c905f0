"""`ablate` against the same change by hand, at the input of the output projection."""

import pytest
import torch
from heads import tiny
from torch.testing import assert_close

import headwise

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
HEAD_3 = slice(24, 32)


@torch.no_grad()
def test_heads_can_be_named_as_a_survey_prints_them():
    model, ids = tiny.build("gpt2"), tiny.ids(1, 5)
    with headwise.ablate(model, [(0, 1), (1, 3)]):
        expected = model(ids).logits
    with headwise.ablate(model, "0.1"), headwise.ablate(model, ["transformer.h.1.attn.3"]):
        assert torch.equal(model(ids).logits, expected)


def test_zeroing_a_head_is_zeroing_its_part_of_the_projection():
    model, by_hand, ids = tiny.build("llama"), tiny.build("llama"), tiny.ids(2, 9)
    before = model(ids).logits
    by_hand.model.layers[1].self_attn.o_proj.weight.data[:, HEAD_3] = 0
    by_hand.model.layers[0].self_attn.o_proj.weight.data[:, :8] = 0
    with headwise.ablate(model, [(1, 3), ("model.layers.0.self_attn", 0)]):
        ours = model(ids, labels=ids)
    theirs = by_hand(ids, labels=ids)
    assert_close(ours.logits, theirs.logits, **CLOSE)
    ours.loss.backward()
    theirs.loss.backward()
    assert_close(*(m.model.embed_tokens.weight.grad for m in (model, by_hand)), **CLOSE)
    assert model.config._attn_implementation == "eager"
    assert torch.equal(model(ids).logits, before)


@torch.no_grad()
def test_the_mean_is_taken_once_over_the_real_tokens_of_the_reference():
    model, reference, ids = tiny.build("llama"), tiny.inputs("llama"), tiny.ids(3, 5, seed=4)
    projection, written = model.model.layers[1].self_attn.o_proj, []
    with projection.register_forward_pre_hook(lambda _, args: written.append(args[0])):
        model(**reference)
    mean = written[0][reference["attention_mask"].bool()].mean(0)

    def put_mean(_, args):
        args[0][..., HEAD_3] = mean[HEAD_3]

    with projection.register_forward_pre_hook(put_mean):
        expected = model(ids).logits
    with headwise.ablate(model, [(1, 3)], mode="mean", reference=reference):
        model(ids[:1])
        assert_close(model(ids).logits, expected, **CLOSE)


def test_a_survey_sees_an_ablation_around_it():
    model, ids = tiny.build("gpt2"), tiny.ids(1, 9)
    whole = headwise.survey(model, input_ids=ids)
    with headwise.ablate(model, [(0, 0)]), headwise.ablate(model, [(0, 1)]):
        nested = headwise.survey(model, input_ids=ids)
    with headwise.ablate(model, [(0, 0), (0, 1)]):
        assert_close(nested.output.logits, model(ids).logits)
    assert_close(nested.layers[0].weights(0), whole.layers[0].weights(0))
    assert not torch.allclose(nested.layers[1].weights(0), whole.layers[1].weights(0), atol=0.01)


@torch.no_grad()
def test_torchs_own_attention_can_be_ablated():
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(32, 4, 16, batch_first=True).eval()
    x = torch.randn(2, 5, 32)
    with headwise.ablate(model, [(0, 3)]):
        ablated = model(x)
    model.self_attn.out_proj.weight[:, HEAD_3] = 0
    assert_close(ablated, model(x), **CLOSE)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("heads", "options", "message"),
    [
        ([(2, 0)], {}, "no layer 2"),
        ([(0, 4)], {}, "no head 4; layer 0 has 0 to 3"),
        ([(0, -1)], {}, "at least 0"),
        ((0, 1), {}, "pairs"),
        ([1.1], {}, "pairs"),
        (["1"], {}, "strings such as"),
        (["0.4"], {}, "no head 4"),
        (["0#1.2"], {}, "give '0.2'"),
        ([(0, 0)], {"mode": "median"}, "'zero' or 'mean'"),
        ([(0, 0)], {"mode": "mean"}, "needs reference"),
        ([(0, 0)], {"reference": {}}, "only for mode='mean'"),
    ],
)
def test_mistakes_are_refused_and_change_nothing(kind, heads, options, message):
    model = tiny.build(kind)
    with (
        pytest.raises((ValueError, TypeError), match=message),
        headwise.ablate(model, heads, **options),
    ):
        model(tiny.ids(1, 3))
    assert model.config._attn_implementation == "eager"


def test_an_ablated_model_compiles_as_one_graph():
    model = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    x = torch.randn(1, 4, 8)
    with headwise.ablate(model, "0.1"):
        assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
