"""How the explain page draws a step: its stages, colours, labels and totals."""

from dataclasses import replace

import numpy as np
import pytest
from viewer.explain.pages import FRAMED, centre, go

import headwise
from headwise import Projections
from headwise.tutorial.steps import untrained
from headwise.tutorial.steps.layer_inputs import Embeddings
from headwise.tutorial.trace import Trace

COLOURS = """(canvas) =>
    [...canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data]"""


def numbers_in(page, figure):
    return np.array(page.locator(f"{figure} .numbers span").all_text_contents(), float)


@pytest.mark.parametrize(("step", "flat"), [("q_heads", "q"), ("concat", "concat")])
def test_the_reshape_is_drawn_between_the_matrix_and_its_heads(opened, plain, step, flat):
    page = opened(plain, f"#step={step}")
    assert "6\u00d72\u00d74" in page.inner_text(".reshaped figcaption")
    np.testing.assert_allclose(numbers_in(page, ".reshaped"), plain[flat].values.ravel(), atol=6e-3)
    words = page.locator(".sign small").all_text_contents()
    assert words == ["reshape", "transpose"][:: 1 if step == "q_heads" else -1]
    page.locator(".reshaped .numbers span").nth(8 + 4 + 2).click(force=True)
    name = "q_heads" if step == "q_heads" else "z_heads"
    assert page.inner_text("#arithmetic").startswith(f"{name}[head 1, 1 “cat”, 2] = ")


def test_weights_have_row_totals_and_the_scale_reads_as_in_the_formula(opened):
    trace = headwise.explain("a b c d", Projections.random(6, 2), sinks=[0.0, 1.0])
    page = opened(trace, "#step=weights&head=1&pin=1,2,0")
    totals = trace["weights"].values[1].sum(-1)
    np.testing.assert_allclose(numbers_in(page, "[data-name=sum]"), totals, atol=6e-3)
    assert page.inner_text("#arithmetic").endswith(f"adds up to {totals[2]:.3f}")
    page.get_by_text("exp(").locator(".leads-on").first.click()
    page.locator("#arithmetic .leads-on").click()
    assert page.inner_text("#arithmetic")[-7:] == page.inner_text("#formula")[-7:] == "/ 1.732"


def test_many_keys_keep_their_colour_and_many_heads_fill_the_stage(opened):
    x = np.random.default_rng(0).standard_normal((40, 24))
    page = opened(headwise.explain(x, Projections.random(24, 12)), "#step=weights&head=all")
    canvases = page.locator("[data-name=weights] canvas")
    reds = np.reshape(canvases.first.evaluate(COLOURS), (-1, 4))[:, 0]
    assert np.median(reds) < 200  # zero is 247
    stage = page.locator("#stage").bounding_box()
    boxes = [canvas.bounding_box() for canvas in canvases.all()]
    assert len(boxes) == 12 and min(box["width"] for box in boxes) > 120
    assert max(box["y"] + box["height"] for box in boxes) <= stage["y"] + stage["height"]


def test_column_labels_are_never_upside_down(opened):
    text = "我们 今天 在 图书馆 学习 Wissensvermittlung 😀 👍"  # one word is wide in any font
    trace = headwise.explain(text, Projections.random(6, 2))
    label = opened(trace, "#step=weights").locator(".upright > span").last
    turns = "(label) => ['rotate', 'transform'].map((name) => getComputedStyle(label)[name])"
    assert (label.text_content(), label.evaluate(turns)) == ("7👍", ["none", "none"])


def test_padding_ids_are_marked(opened):
    sizes = dict.fromkeys(["d_model", "n_heads", "n_kv_heads", "d_head"])
    page = opened(Trace(untrained.setting([0, 54], sizes, None, 4, False, 0)), "#pin=2,0")
    marks = page.locator(".numbers span").evaluate_all("all => all.map((x) => x.className)")
    assert marks == ["", "", "padding", "padding"]
    assert page.inner_text("#arithmetic") == "ids[2] = 0 ← padding"


def test_a_first_layers_input_comes_from_its_embeddings(opened, plain):
    setting = plain._record.setting
    x, positions = setting.x.vectors, np.linspace(1, 2, 48).reshape(6, 8)
    parts = {"token_embedding": x - positions, "position_embedding": positions}
    trace = Trace(replace(setting, embeddings=Embeddings(parts, normed=False)))
    page = opened(trace)
    go(page, "x")
    page.mouse.click(*centre(page, trace, "x", "", 1, 2))
    assert page.evaluate(FRAMED, ".lit") == [f"{name}  1 2 1 1" for name in parts]
    assert f"+ {positions[1, 2]:.3f} of position_embedding" in page.inner_text("#arithmetic")
