"""One of each public object that can be saved, and a use of it that gives comparable results."""

import numpy as np
import torch

import headwise
from headwise import masks

X = torch.linspace(-2, 2, 2 * 6 * 8).reshape(2, 6, 8).mul(7).sin()
HEADS = headwise.split_heads(X, 2)
REAL = torch.arange(6) < torch.tensor([[6], [4]])


class SubclassedAttention(torch.nn.MultiheadAttention):
    pass


class EveryOption(torch.nn.Module):
    def forward(self, q, real, bias):
        mask = masks.window(2, 0) & masks.padding(real) | masks.prefix(1)
        per_head = {"alibi": torch.tensor([0.1, 0.2]), "sinks": torch.tensor([0.5, -0.5])}
        numbers = {"offset": 0, "scale": 0.3, "softcap": 4.0, "dropout": 0.25, "seed": 7}
        return headwise.attention(q, q, q, mask=mask, bias=bias, **per_head, **numbers)


PROGRAM_INPUTS = HEADS, REAL, X[0, :, :6]


def make():
    torch.manual_seed(0)
    cache = headwise.KVCache()
    cache.append(HEADS, -HEADS)
    encoder = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    mask = masks.causal() & masks.lengths([6, 4]) | masks.documents([0, 1, 0, 1, 2, 2])
    mask |= masks.padding(REAL) & masks.packed([0, 2, 6]) & np.tri(6, dtype=bool) | masks.prefix(1)
    projections = headwise.Projections.random(8, 2, n_kv_heads=1)
    return {
        "layer": headwise.nn.MultiHeadAttention(8, 2, n_kv_heads=1),
        "drop-in": headwise.compat.MultiheadAttention(8, 2, batch_first=True),
        "accelerated": headwise.accelerate(encoder),
        "accelerated-subclass": headwise.accelerate(SubclassedAttention(8, 2, batch_first=True)),
        "cache": cache,
        "mask": mask,
        "projections": projections,
        "summary": headwise.summarize(HEADS, HEADS, top_k=2, grid=(2, 3)),
        "survey": headwise.survey(encoder, src=X, src_key_padding_mask=~REAL),
        "trace": headwise.explain(X[0].numpy(), projections, mask=masks.causal(), softcap=3.0),
        "report": headwise.check(lambda x, n: x.reshape(len(x), n, x.shape[1], -1), "split"),
    }


USES = {
    "layer": lambda layer: layer(X, mask=masks.causal()),
    "drop-in": lambda layer: layer(X, X, X, need_weights=False)[0],
    "accelerated": lambda encoder: encoder(X, src_key_padding_mask=~REAL),
    "accelerated-subclass": lambda layer: layer(X, X, X, need_weights=False)[0],
    "cache": lambda cache: headwise.attention(HEADS, *cache.append(HEADS, HEADS)),
    "mask": lambda mask: headwise.attention(HEADS, HEADS, HEADS, mask=mask),
    "projections": lambda projections: headwise.multi_head_attention(X, projections),
    "summary": lambda summary: {name: x for name, x in vars(summary).items() if x is not None},
    "survey": lambda survey: [
        survey.output,
        survey.layers[0].weights(1),
        survey.layers[0].scores["entropy"],
        survey.layers[0].summary.top_weights,
        "<iframe" in survey._repr_html_(),
    ],
    "trace": lambda trace: [
        torch.tensor(trace["output"].values),
        trace.costs.parameters,
        len(trace.to_dict()["steps"]),
        all(map(len, [str(trace), trace.why("all"), trace.follow(1), trace._repr_html_()])),
    ],
    "report": lambda report: [
        report.ok,
        report.mistake in report.to_dict()["mistakes"],
        torch.tensor(report.example.expected),
        all(map(len, [report.mend, str(report)])),
    ],
}
