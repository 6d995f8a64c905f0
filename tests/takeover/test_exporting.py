"""An accelerated model is an ordinary one to torch.export and to both ONNX exporters."""

import io

import pytest
import torch
from takeover.programs import Decoder, tokens
from takeover.transformers.pairs import assert_near, text, tiny
from torch import nn
from torch.export import Dim

import headwise
from headwise import masks
from headwise.autograd import onnx as standard
from headwise.core.options import Options

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.filterwarnings("ignore")


class Text(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = tiny(name, num_hidden_layers=1)

    def forward(self, ids, real):
        return self.model(input_ids=ids, attention_mask=real, use_cache=False)[0]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x, padding):
        return self.attention(x, x, x, padding, need_weights=False)[0]


def example(name, n):
    if name == "sdpa":
        return (tokens(2, n, 16).detach(),)
    if name == "multihead":
        return tokens(2, n, 16).detach(), text(tokens=n)["attention_mask"] == 0
    return tuple(text(tokens=n).values())


def build(name):
    return (
        Decoder() if name == "sdpa" else Encoder() if name == "multihead" else Text(name)
    ).eval()


def evaluate(proto, inputs):
    from onnx.reference import ReferenceEvaluator

    assert {node.domain for node in proto.graph.node} == {""}
    given = {x.name: tensor.numpy() for x, tensor in zip(proto.graph.input, inputs, strict=True)}
    return torch.from_numpy(ReferenceEvaluator(proto).run(None, given)[0])


@pytest.mark.parametrize("name", ["sdpa", "multihead", "mistral"])
def test_the_torchscript_exporter(name):
    model, short, long, file = build(name), example(name, 6), example(name, 13), io.BytesIO()
    expected, names = model(*long), ["a", "b"][: len(short)]
    axes = {name: {1: "n"} for name in names}
    headwise.accelerate(model)
    torch.onnx.export(model, short, file, dynamo=False, input_names=names, dynamic_axes=axes)
    assert_near(evaluate(onnx.load_from_string(file.getvalue()), long), expected)


@pytest.mark.parametrize(("name", "exported_first"), [("mistral", False), ("sdpa", True)])
def test_the_default_exporter(name, exported_first):
    pytest.importorskip("onnxscript")
    model, short, long = build(name), example(name, 6), example(name, 13)
    expected, dynamic = model(*long), {"dynamic_shapes": [{1: Dim.DYNAMIC}] * len(short)}
    headwise.accelerate(model)
    if exported_first:
        model, dynamic = torch.export.export(model, short, **dynamic), {}
        assert "headwise.attention" in str(model.graph)
        assert_near(model.module()(*long), expected)
    program = torch.onnx.export(model, short, dynamo=True, optimize=False, **dynamic)
    assert_near(evaluate(program.model_proto, long), expected)


def test_under_install_an_exported_program_has_only_torchs_operators():
    model, given = build("sdpa"), example("sdpa", 6)
    with headwise.install():
        program = torch.export.export(model, given).run_decompositions({})
    assert "headwise" not in program.graph_module.code
    assert_near(program.module()(*given), model(*given))


@pytest.mark.parametrize(
    "options",
    [
        {"mask": masks.window(2, 1) | masks.prefix(1), "offset": torch.tensor([0, 2])},
        {"mask": masks.lengths([0, 4]), "scale": 0.3, "softcap": 0.5},
        {"mask": masks.documents([[0, 1, 0, 1, 1, 2, 2]] * 2), "offset": 3},
        {"mask": masks.packed([0, 1, 4], [0, 3, 6], causal=True)},
        {"mask": masks.packed([0, 1, 4], [0, 3, 6])},
        {"mask": masks.causal() & masks.padding([[0, 0, 0, 1, 1, 0, 1]] * 2), "sinks": [1.0] * 4},
        {"mask": tokens(5, 7) > 0, "bias": tokens(4, 1, 7), "alibi": [0.1, 0.2, 0.3, 0.4]},
    ],
)
def test_the_standard_operators_follow_every_option(options):
    q, (k, v) = tokens(2, 4, 5, 8), tokens(2, 2, 2, 7, 8)
    expected = headwise.attention(q, k, v, **options, return_lse=True, backend="reference")
    torch.testing.assert_close(standard.attention(q, k, v, Options(**options)), expected)
