"""Conventions, the three verdicts, and what `check` leaves as it was."""

import copy
import json
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from tutorial.styles import in_numpy, torch_functions, torch_modules
from typer.testing import CliRunner

import headwise
from headwise.cli import app
from headwise.tutorial.grader import instances
from headwise.tutorial.grader.exercises import ExerciseSizes, Task
from headwise.tutorial.grader.mistakes import MISTAKES
from headwise.tutorial.grader.variants import Reading, compute


def text(report):
    return " ".join(str(report).split())


def masked_by(change):
    def attention(q, k, v, mask):
        return in_numpy.softmax(change(q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5, mask)) @ v

    return attention


def test_the_right_answers_are_the_references():
    sizes = ExerciseSizes(n_k=7, d_v=6)
    e = Task().make(sizes, "random")
    expected = headwise.attention(e.q, e.k, e.v, mask=e.mask, backend="reference")
    np.testing.assert_allclose(compute(e, Reading())[0], expected, atol=1e-12)
    e = Task(1, True, "qkvo").make(ExerciseSizes())
    p = headwise.Projections(e.weights.q, e.weights.k, e.weights.v, e.weights.o, e.weights.heads)
    expected = headwise.multi_head_attention(
        e.q, p, mask=headwise.masks.causal(), backend="reference"
    )
    np.testing.assert_allclose(compute(e, Reading("always"))[0], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("code", "condition", "opposite", "mistake"),
    [
        (in_numpy.ones_are_hidden, "True means hidden", {"mask": "visible"}, "mask_inverted"),
        (in_numpy.ones_are_kept, "True means visible", {"mask": "hidden"}, "mask_inverted"),
        (in_numpy.added_mask, "is added", {"mask": "visible"}, "mask_not_minus_infinity"),
        (in_numpy.padded, "(batch, n_k)", {"mask": "hidden"}, "mask_inverted"),
        (in_numpy.stored_like_linear, "(out, in)", {"weights": "in_out"}, "weights_transposed"),
        (in_numpy.head_by_head, "(in, out)", {"weights": "out_in"}, "weights_transposed"),
        (in_numpy.tokens_before_heads, "n, heads, d)", {"layout": "bhnd"}, "heads_tokens_swapped"),
        (
            lambda x, n_heads: x.reshape(*x.shape[:2], n_heads, -1),
            "(batch, n, heads, d)",
            {"layout": "bhnd"},
            "split_without_transpose",
        ),
    ],
)
def test_a_convention_is_no_mistake_until_another_is_fixed(code, condition, opposite, mistake):
    report = headwise.check(code)
    first = str(report).splitlines()[0]
    assert "is right, if" in first
    assert condition in first
    ((name, choice),) = opposite.items()
    assert f'pass {name}="{choice}"' in text(report)
    assert headwise.check(code, **report.conventions).ok
    fixed = headwise.check(code, **opposite)
    assert (fixed.verdict, fixed.mistakes) == ("wrong", (mistake,))
    assert fixed.conventions[name] == choice


@pytest.mark.parametrize("mask", [None, "visible", "hidden", "additive"])
def test_raising_the_visible_scores_is_wrong_in_float64_too(mask):
    report = headwise.check(masked_by(lambda s, m: s + m * 1e9), mask=mask)
    assert report.mistakes == ("mask_wrong_sign",)


def test_a_mask_of_an_unknown_kind_is_not_called_ignored():
    assert headwise.check(masked_by(lambda s, m: s - 2 * (m == 1))).verdict == "unjudged"


def test_a_mask_whose_meaning_does_not_show_is_not_claimed():
    def over_heads(q, k, v, mask):
        return in_numpy.softmax(q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5 + mask * -1e9, 1) @ v

    report = headwise.check(over_heads)
    assert (report.mistakes, report.conventions["mask"]) == (("softmax_wrong_axis",), None)
    assert report.conditions == ("it is meant to take a batch",)


def test_a_scale_that_the_caller_should_pass_is_no_mistake():
    report = headwise.check(lambda q, k, v, scale=1.0: in_numpy.softmax(q @ k.T * scale) @ v)
    assert (report.verdict, report.mistakes) == ("unjudged", ())


@pytest.mark.parametrize(
    "code",
    [
        lambda q, k, v, name=None: in_numpy.ones_are_kept(q, k, v),
        lambda q, k, v, mask=None, return_mask=False, mask_id=0: in_numpy.ones_are_kept(
            q, k, v, mask
        ),
    ],
)
def test_a_parameter_that_is_no_mask_may_be_ignored(code):
    assert headwise.check(code).ok


def test_a_split_of_another_shape_is_unjudged_unless_it_does_nothing():
    assert headwise.check(lambda x, h: np.stack(np.split(x, h, -1)), "split").verdict == "unjudged"
    assert headwise.check(lambda x, h: x, "split").verdict == "wrong"


def test_one_size_for_q_k_and_v_gets_a_note():
    assert "does not take a d_v other than d_k" in text(headwise.check(in_numpy.one_depth))


def test_a_head_size_of_its_own_is_a_condition():
    assert "d_k is 64" in headwise.check(torch_functions.WithTemperature(8.0)).conditions


def test_code_that_raises_is_unjudged_with_its_line_and_our_shapes():
    def attention(q, k, v):
        scores = q @ k.T
        return scores.softmaks(-1) @ v

    report = headwise.check(attention, library="numpy")
    assert (report.verdict, report.ok, bool(report)) == ("unjudged", False, False)
    assert str(report).startswith("attention could not be run")
    assert "return scores.softmaks(-1) @ v" in str(report)  # not the error of k.T on a batch
    assert "q (5, 8), k (5, 8), v (5, 8)" in text(report)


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


class Residual(torch_modules.FourLinears):
    def forward(self, x):
        return x + super().forward(x, x, x)


class Gated(torch_modules.FourLinears):
    """Plain attention as it is initialised, and something else once it is trained."""

    def __init__(self, d_model, num_heads):
        super().__init__(d_model, num_heads)
        self.gain = nn.Parameter(torch.ones(d_model))

    def forward(self, x):
        return super().forward(x, x, x) * self.gain


@pytest.mark.parametrize("cls", [Rotary, Residual, Gated])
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


def test_each_mask_of_a_module_is_tried():
    report = headwise.check(nn.MultiheadAttention(12, 2))
    assert "q is (n, batch, d_model)" in report.conditions
    assert "With attn_mask it is right too, if True means hidden" in text(report)

    def forgets_one(q, k, v, mask=None, padding_mask=None):
        return in_numpy.ones_are_kept(q, k, v, mask)

    assert headwise.check(forgets_one).mistakes == ("mask_ignored",)


def test_the_module_and_the_random_states_stay_as_they_were():
    module = torch_modules.ListOfLinears(2, 12).double()
    module.register_buffer("steps", torch.zeros(()))
    module.register_forward_hook(lambda m, *_: setattr(m, "steps", m.steps.add_(torch.rand(()))))
    x = torch.ones(1, 3, 12, dtype=torch.float64)
    module(x, x, x).sum().backward()  # this leaves `attn` with a history, which deepcopy refuses

    def state():
        tensors = [*module.state_dict().values(), *(p.grad for p in module.parameters())]
        arrays = [t.detach().numpy() for t in (*tensors, module.attn, torch.get_rng_state())]
        modes = (
            [m.training for m in module.modules()],
            [p.requires_grad for p in module.parameters()],
        )
        return copy.deepcopy([arrays, modes, np.random.get_state(), random.getstate()])

    before = state()
    assert headwise.check(module).ok
    assert headwise.check(module.forward).ok
    assert headwise.check(in_numpy.WithoutTorch).ok  # its constructor draws from np.random
    np.testing.assert_equal(state(), before)


def test_attention_weights_kept_from_a_call_are_not_taken_for_matrices():
    module = torch_functions.DotProduct(0.5)
    module(*torch.randn(3, 2, 4, 6, generator=torch.Generator().manual_seed(0)))
    report = headwise.check(module)
    assert (report.verdict, report.kind) == ("right", "attention")


def test_a_class_that_cannot_be_built_asks_for_an_instance():
    report = headwise.check(torch_functions.WithTemperature)
    assert report.verdict == "unjudged"
    assert "check(WithTemperature(...))" in text(report)
    assert "no value for temperature" in report.example.problem


def test_a_huge_module_is_not_copied(monkeypatch):
    monkeypatch.setattr(instances, "MAX_WEIGHTS", 100)
    assert "check takes up to 100" in text(headwise.check(torch_modules.FourLinears(12, 2)))


def test_the_page_lists_every_mistake():
    page = (Path(__file__).parents[2] / "docs" / "check.md").read_text("utf-8")
    assert [name for name in MISTAKES if f"`{name}`" not in page] == []


def test_refuses_an_unknown_convention():
    with pytest.raises(ValueError, match="mask must be one of visible, hidden"):
        headwise.check(in_numpy.padded, mask="causal")


def test_a_format_1_report_has_a_verdict():
    saved = Path(__file__).parents[1] / "compatibility" / "format1" / "report.pickle"
    report = pickle.loads(saved.read_bytes())
    assert (report.verdict, report.ok) == ("wrong", False)
    assert report.conventions == {"mask": None, "layout": "bhnd", "weights": None}


def test_the_command_takes_classes_instances_and_conventions(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "from tutorial.styles.torch_modules import FourLinears\n"
        "layer = FourLinears(12, 3)\n"
        "def broken(q, k, v):\n    print('noise')\n    return 1 / 0\n"
    )

    def run(name, *flags):
        result = CliRunner().invoke(app, ["check", f"{file}:{name}", "--json", *flags])
        report = json.loads(result.stdout)
        return result.exit_code, report["verdict"], report["conventions"]["mask"]

    assert run("FourLinears") == (0, "right", "visible")
    assert run("layer", "--mask", "hidden") == (1, "wrong", "hidden")
    assert run("broken") == (1, "unjudged", None)


def test_numpy_code_needs_no_torch():
    code = (
        "import sys, headwise\n"
        "sys.modules['torch'] = None\n"
        "from tutorial.styles.in_numpy import WithoutTorch, padded\n"
        "assert headwise.check(WithoutTorch).ok and headwise.check(padded).ok\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])
