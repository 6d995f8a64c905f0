import io

import pytest
import torch
from torch.testing import assert_close

import headwise
from headwise import masks

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.filterwarnings("ignore")


class Attend(torch.nn.Module):
    def forward(self, q, k, v, real):
        return headwise.attention(q, k, v, mask=masks.causal() & masks.padding(real))


def inputs(n):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, heads, n, 8, generator=generator) for heads in (4, 2, 2))
    return q, k, v, torch.arange(n) >= torch.tensor([[0], [2]])


def test_an_exported_nan_reaches_only_the_queries_that_see_it():
    from onnx.reference import ReferenceEvaluator

    file, names = io.BytesIO(), ["q", "k", "v", "real"]
    axes = {name: {1 if name == "real" else 2: "n"} for name in names}
    torch.onnx.export(Attend(), inputs(5), file, dynamo=False, input_names=names, dynamic_axes=axes)
    q, k, v, _ = given = inputs(9)
    for x in q, k, v:
        x[1, :, :2] = torch.nan  # padding
    v[0, :, 6] = torch.nan
    evaluator = ReferenceEvaluator(onnx.load_from_string(file.getvalue()))
    (out,) = evaluator.run(None, {name: x.numpy() for name, x in zip(names, given, strict=True)})
    assert_close(torch.from_numpy(out), Attend()(*given), equal_nan=True)
    assert torch.from_numpy(out).isnan().sum() == 4 * 3 * 8
