"""Finding a module's matrices by experiment."""

import json

import pytest
import torch
from torch import nn
from tutorial.grader.faults import text
from tutorial.grader.styles import torch_functions, torch_modules

import headwise


class Rotary(torch_modules.FourLinears):
    def forward(self, x):
        angles = torch.arange(x.shape[1])[:, None] * 0.1 ** torch.arange(self.d_k // 2)

        def rotated(t):
            a, b = t.chunk(2, -1)
            cos, sin = angles.cos(), angles.sin()
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

        q, k, v = (self.split(w(x)) for w in (self.W_q, self.W_k, self.W_v))
        z, _ = torch_functions.zero_is_hidden(rotated(q), rotated(k), v)
        return self.W_o(z.transpose(1, 2).flatten(2))


class Gated(torch_modules.FourLinears):
    """Plain attention as it is initialised, and something else once it is trained."""

    def __init__(self, d_model, num_heads):
        super().__init__(d_model, num_heads)
        self.gain = nn.Parameter(torch.ones(d_model))

    def forward(self, x):
        return super().forward(x, x, x) * self.gain


@pytest.mark.parametrize("cls", [Rotary, Gated])
def test_what_is_not_modelled_is_unjudged(cls):
    report = headwise.check(cls)
    assert (report.verdict, report.mistakes) == ("unjudged", ())
    assert "def forward(self, x):" in str(report)
    assert f"x {report.example.inputs['x'].shape}" in text(report)
    json.dumps(report.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("split", "merge", "mistakes"),
    [
        ((0, 3, 1, 2), (0, 2, 3, 1), ()),  # the columns of its own matrices may be in any order
        ((0, 3, 1, 2), (0, 2, 1, 3), ("heads_interleaved",)),
    ],
)
def test_a_module_may_interleave_its_heads_throughout(split, merge, mistakes):
    class Interleaved(torch_modules.FourLinears):
        def forward(self, x):
            parts = (
                w(x).unflatten(-1, (-1, 2)).permute(split) for w in (self.W_q, self.W_k, self.W_v)
            )
            return self.W_o(torch_functions.zero_is_hidden(*parts)[0].permute(merge).flatten(2))

    report = headwise.check(Interleaved(12, 2))
    assert (report.ok, report.mistakes) == (not mistakes, mistakes)


def test_a_module_must_have_the_heads_that_it_declares():
    class Unsplit(torch_modules.FourLinears):
        def split(self, x):
            return x[:, None]

    assert headwise.check(Unsplit(12, 2)).mistakes == ("heads_not_split",)


def test_matrices_are_found_by_what_they_do():
    class Misnamed(torch_modules.FourLinears):
        def forward(self, x):
            q, k, v = (self.split(w(x)) for w in (self.W_o, self.W_v, self.W_q))
            return self.W_k(torch_functions.zero_is_hidden(q, k, v)[0].transpose(1, 2).flatten(2))

    said = "W_q is W_o.weight; W_k is W_v.weight; W_v is W_q.weight; W_o is W_k.weight."
    assert said in text(headwise.check(Misnamed(12, 2)))
