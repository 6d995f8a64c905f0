"""Editing, attributing and surveying models that call SDPA themselves, or that need an adapter."""

import pytest
import torch
import transformers
from heads import tiny
from takeover import programs
from torch.nn import functional as F
from torch.testing import assert_close

import headwise

CLOSE = {"atol": 1e-4, "rtol": 1e-3}


def decoder():
    model = programs.Decoder()
    return model, {"x": programs.tokens().detach()}, model.blocks[1].out


def mpnet():
    torch.manual_seed(0)
    model = transformers.MPNetModel(transformers.MPNetConfig(**tiny.TEXT)).eval()
    return model, tiny.inputs("bert"), model.encoder.layer[1].attention.attn.o


@pytest.mark.parametrize("build", [decoder, mpnet])
def test_effects_and_writes_match_hooks_on_the_output_projection(build):
    model, inputs, projection = build()
    real, merged = tiny.real_rows(inputs), []

    def metric(output):
        return getattr(output, "last_hidden_state", output)[real].sin().mean()

    with projection.register_forward_pre_hook(lambda _, args: merged.append(args[0])):
        value = metric(model(**inputs))
    (gradient,) = torch.autograd.grad(value, merged)
    kept = torch.arange(projection.in_features) // 8 != 1
    with projection.register_forward_pre_hook(lambda _, args: args[0] * kept):
        exact = metric(model(**inputs)) - value
    for method, expected in ("patch", exact), ("gradient", -(gradient * merged[0] * ~kept).sum()):
        assert_close(
            headwise.attribute(model, metric, inputs, method=method)[1][1], expected, **CLOSE
        )
    writes = headwise.survey(model, keep_outputs=True, **inputs).layers[1].writes(1)
    assert_close(writes[real], F.linear(merged[0] * ~kept, projection.weight)[real], **CLOSE)


class Attend(torch.nn.Module):
    def forward(self, q, k):
        return F.scaled_dot_product_attention(q, k, k)


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = Attend()

    def forward(self, x, context=None, joint=False):
        if joint:
            x, context = torch.cat([x, context], -2), None
        return self.attend(x, x if context is None else context)


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        ({}, "self"),
        ({"context": torch.ones(1, 3, 8)}, "cross"),
        ({"context": torch.ones(1, 5, 8)}, "cross"),
        ({"context": torch.ones(1, 5, 8), "joint": True}, "self"),
    ],
)
def test_a_context_that_the_parent_gets_makes_cross_attention(given, kind):
    model, x, kinds = Wrapper(), torch.ones(1, 3, 8), []
    with headwise.edit(model, lambda layer, _: kinds.append(layer.kind)):
        assert headwise.survey(model, x=x, **given).layers[0].kind == kind
    assert kinds == [kind]


def test_calls_of_one_module_may_differ_in_their_heads():
    class Uneven(torch.nn.Module):
        def forward(self, x):
            return sum(F.scaled_dot_product_attention(y, y, y).sum() for y in (x[:, :1], x))

    for method in "gradient", "patch":
        found = headwise.attribute(
            Uneven(), torch.sum, {"x": torch.ones(1, 2, 3, 4)}, method=method
        )
        assert_close(found, [torch.tensor([-24.0, -12.0])])


def test_a_chosen_layer_that_attends_by_itself_is_not_passed_over():
    model = programs.Decoder()
    model.blocks[1].fused = False
    with pytest.raises(ValueError, match="were not changed"), headwise.ablate(model, ["1.0"]):
        model(programs.tokens())
