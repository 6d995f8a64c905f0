"""Following a number through the explain page, in a browser."""

import re
from dataclasses import replace

import numpy as np
import pytest
from viewer.browser import visit
from viewer.explain.pages import FRAMED, HOSTILE, LAPTOP, PHONE, centre, go, step_shown

import headwise
from headwise import Projections, masks
from headwise.core.rope import Rope
from headwise.tutorial.steps.layer_inputs import Adjustment
from headwise.tutorial.trace import Trace

# The arithmetic's characters from left to right, wherever the browser drew each one.
AS_DRAWN = """() => {
    const texts = document.createTreeWalker(byId("arithmetic"), NodeFilter.SHOW_TEXT);
    const range = new Range(), drawn = [];
    while (texts.nextNode()) [...texts.currentNode.data].forEach((character, at) => {
        range.setStart(texts.currentNode, at);
        range.setEnd(texts.currentNode, at + 1);
        drawn.push([range.getBoundingClientRect().left, character]);
    });
    return drawn.sort((a, b) => a[0] - b[0]).map(([, character]) => character).join("");
}"""

# Visits every step, and lists the matrices with a corner that is off the screen or covered.
OUT_OF_VIEW = """() => [...document.querySelectorAll("nav button")].flatMap((step) => {
    step.click();
    return [...document.querySelectorAll(".pane")].filter((pane) => {
        const { left, top, right, bottom } = pane.getBoundingClientRect();
        const corners = [[left + 1, top + 1], [right - 1, bottom - 1]];
        return !corners.every((corner) => pane.contains(document.elementFromPoint(...corner)));
    }).map((pane) => `${pane.ariaLabel} in ${step.firstChild.textContent}`);
})"""

# Visits every step, and reads the arithmetic of its first number.
FIRST_NUMBERS = """() => [...document.querySelectorAll("nav button")].map((step) => {
    step.click();
    const name = step.firstChild.textContent.split(" ")[1];
    document.querySelector(`figure[data-name="${name}"] .pane`).focus();
    return document.getElementById("arithmetic").textContent;
})"""


def test_pointing_lights_the_numbers_that_made_it(opened, grouped):
    made_from = {
        ("q", "", 2, 4): ["x  2 0 1 7", "W_q  0 4 7 1"],
        ("v", "", 5, 3): ["context  5 0 1 7", "W_v  0 3 7 1"],
        ("q_heads", 2, 1, 1): ["q  1 7 1 1"],
        ("v_heads", 1, 4, 0): ["v  4 2 1 1"],
        ("scores", 0, 3, 5): ["q_heads 0 3 0 1 3", "k_heads 0 0 5 3 1"],  # k is transposed
        ("scaled", 1, 0, 2): ["scores 1 0 2 1 1"],
        ("masked", 1, 2, 1): ["scaled 1 2 1 1 1"],
        ("weights", 3, 4, 2): ["masked 3 4 0 1 6"],
        ("z_heads", 2, 3, 1): ["weights 2 3 0 1 6", "v_heads 1 0 1 6 1"],
        ("concat", "", 4, 5): ["z_heads 2 4 1 1 1"],
        ("output", "", 0, 6): ["concat  0 0 1 8", "W_o  0 6 8 1"],
    }
    page = opened(grouped)
    for (step, head, row, column), sources in made_from.items():
        page.goto(f"{page.url.partition('#')[0]}#step={step}&head={head}")
        page.mouse.move(*centre(page, grouped, step, head, row, column))
        assert page.evaluate(FRAMED, ".lit") == sources
        assert page.evaluate(FRAMED, ".followed") == [f"{step} {head} {row} {column} 1 1"]
        values = grouped[step].values if head == "" else grouped[step].values[head]
        assert f"= {values[row, column]:.3f} " in page.inner_text("#arithmetic")


def test_the_pointer_follows_a_number_to_its_token_and_back_retraces_the_way(opened, plain):
    way = [
        ("output", "", 1, 4),
        ("concat", "", 1, 6),
        ("z_heads", 1, 1, 2),
        ("weights", 1, 1, 4),
        ("masked", 1, 1, 5),
        ("scaled", 1, 1, 5),
        ("scores", 1, 1, 5),
        ("k_heads", 1, 5, 3),
        ("k", "", 5, 7),
        ("x", "", 5, 2),
        ("ids", "", 5, 0),
        ("tokens", "", 5, 0),
    ]
    page, pins, lit = opened(plain, "#step=output&head=0"), [], []
    for name, head, row, column in way:
        place = centre(page, plain, name, head, row, column, transposed=name == "k_heads")
        page.mouse.move(*place, steps=3)  # across other numbers of the result
        if lit:
            assert page.evaluate(FRAMED, ".lit") == lit
            assert page.locator("#arithmetic .marked").count() == (name != "concat")  # term 7 of 8
        page.mouse.click(*place)
        pins.append(
            [f"{name} 5" if name in ("ids", "tokens") else f"{name} {head} {row} {column} 1 1"]
        )
        lit = page.evaluate(FRAMED, ".lit")
        assert (step_shown(page), page.evaluate(FRAMED, ".pinned")) == (name, pins[-1])
    assert page.inner_text("#arithmetic") == "tokens[5] = mat"
    for pin in reversed(pins[:-1]):
        page.go_back()
        assert page.evaluate(FRAMED, ".pinned") == pin
    assert page.get_attribute("#back", "aria-disabled") == "true"


def rest_then_cross(page, trace, first, *others):
    """Rests on the first cell, and passes over the others. Gives where the pointer ends."""
    page.mouse.move(*centre(page, trace, *first))
    page.wait_for_timeout(300)
    # All at one time, so that a busy machine cannot turn the crossing into a rest.
    send = page.context.new_cdp_session(page).send
    stamp = page.evaluate("Date.now() / 1000")
    for other in others:
        x, y = centre(page, trace, *other)
        send("Input.dispatchMouseEvent", {"type": "mouseMoved", "x": x, "y": y, "timestamp": stamp})
    return x, y


def test_a_number_that_was_rested_on_stays_lit_across_another_head(opened, plain):
    page = opened(plain, "#step=q_heads")
    way = ("q_heads", 1, 1, 1), ("q_heads", 1, 1, 0), ("q_heads", 0, 1, 2), ("q", "", 1, 5)
    page.mouse.click(*rest_then_cross(page, plain, *way))
    page.go_back()
    assert page.evaluate(FRAMED, ".pinned") == ["q_heads 1 1 1 1 1"]


def test_the_sources_of_a_number_that_was_rested_on_stay_lit_unpinned(opened, plain):
    page = opened(plain, "#step=output")
    way = ("output", "", 1, 4), ("output", "", 2, 2), ("output", "", 3, 0), ("concat", "", 1, 6)
    x, y = rest_then_cross(page, plain, *way)
    assert page.evaluate(FRAMED, ".lit") == ["concat  1 0 1 8", "W_o  0 4 8 1"]
    page.mouse.dblclick(x, y)
    assert (step_shown(page), page.evaluate(FRAMED, ".pinned")) == ("concat", ["concat  1 6 1 1"])
    page.click("#back")
    page.wait_for_url("**#step=output*")
    assert page.evaluate(FRAMED, ".pinned") == ["output  1 4 1 1"]


def test_a_sum_reads_left_to_right_beside_right_to_left_tokens(opened):
    words = ["القطة", "שלום", "\u2069\u202eab"]  # the last tries to end its isolation
    trace = headwise.explain(" ".join(words), Projections.random(6, 2))
    page = opened(trace, "#step=scores")
    for i, j in (0, 1), (2, 0):
        page.mouse.move(*centre(page, trace, "scores", 0, i, j))
        q, k = trace["q_heads"].values[0, i], trace["k_heads"].values[0, j]
        factors = [[f"({x:.3f})" if x < 0 else f"{x:.3f}" for x in row] for row in (q, k)]
        total = " + ".join(f"{a}\u00d7{b}" for a, b in zip(*factors, strict=True))
        drawn = page.evaluate(AS_DRAWN)
        assert (
            re.sub("“.*?”", "*", drawn) == f"scores[head 0, {i} *, {j} *] = {q @ k:.3f} ← {total}"
        )
        assert words[0][::-1] in drawn


def test_the_address_keeps_the_view_and_a_sum_can_be_written_whole(opened, plain):
    page = opened(plain, "#step=none&head=9&pin=7,x&zoom=-1")
    assert (step_shown(page), page.locator(".pinned").count()) == ("tokens", 0)
    go(page, "q")
    page.click("#next")
    page.mouse.click(*centre(page, plain, "k", "", 4, 1))
    assert page.locator("#arithmetic > .term").count() == 6
    page.click("#terms")
    page.reload()
    assert page.url.endswith("#step=k&head=all&pin=4,1&terms=all")
    name, total = page.inner_text("#arithmetic").split(" ← ")
    assert name == f"k[4 “the”, 1] = {plain['k'].values[4, 1]:.3f}"
    factors = np.array(re.findall(r"-?\d\.\d+", total), float).reshape(8, 2)
    assert factors.prod(1).sum() == pytest.approx(plain["k"].values[4, 1], abs=0.005)
    page.go_back()
    assert step_shown(page) == "q"


def test_the_keyboard_follows_a_number_and_keeps_its_focus(opened, grouped):
    page = opened(grouped, "#step=q")
    page.focus("#back")
    for key in "Tab", "Tab", "Tab", "ArrowDown", "ArrowRight", "ArrowRight":
        page.keyboard.press(key)
    assert page.evaluate(FRAMED, ".lit") == ["x  1 0 1 7", "W_q  0 2 7 1"]
    for key in "Enter", "Shift+Tab", "Shift+Tab", "ArrowRight", "Enter":
        page.keyboard.press(key)
    assert page.evaluate(FRAMED, ".pinned") == ["x  1 1 1 1"]
    page.keyboard.press("Escape")
    assert page.evaluate(FRAMED, ".pinned") == []
    for key, step in ("p", "ids"), ("n", "x"):
        page.keyboard.press(key)
        assert step_shown(page) == step
    go(page, "concat")
    page.focus("#next")
    for _ in range(2):
        page.keyboard.press("Enter")
    assert step_shown(page) == "output"
    assert page.evaluate("document.activeElement.id") == "next"


@pytest.mark.parametrize(
    ("text", "d_model", "heads"),
    [("the cat chased a mouse", 512, 8), ("internationalisation " * 10, 6, 2)],
    ids=["wide", "long words"],
)
def test_every_matrix_is_in_view_on_small_screens(opened, text, d_model, heads):
    page = opened(headwise.explain(text, Projections.random(d_model, heads)), "#head=1")
    for screen in LAPTOP, PHONE:
        page.set_viewport_size(screen)
        assert page.evaluate(OUT_OF_VIEW) == []
        assert page.evaluate("document.documentElement.scrollWidth") == screen["width"]


def test_zoom_is_about_the_pointer_and_a_cut_is_marked(opened):
    trace = headwise.explain("a b c d e", Projections.random(800, 2, d_head=64))
    page = opened(trace, "#step=q&head=0")
    assert page.locator('figure[data-name="W_q"] .cut.below').is_visible()
    assert "scale" not in page.inner_text("#scale")
    go(page, "scores")
    x, y = centre(page, trace, "q_heads", 0, 2, 50)
    page.mouse.move(x, y)
    page.keyboard.down("Control")
    for level in 1, 2, 3:
        page.mouse.wheel(0, -100)
        page.wait_for_url(f"**zoom={level}")
    page.keyboard.up("Control")
    assert centre(page, trace, "q_heads", 0, 2, 50) == pytest.approx((x, y), abs=2)
    shown = page.locator('figure[data-name="q_heads"][data-head="0"] .numbers').inner_text()
    assert f"{trace['q_heads'].values[0, 2, 50]:.2f}" in shown.split()
    assert page.evaluate(OUT_OF_VIEW.replace("step.click();", "")) == []


@pytest.mark.parametrize(("interleaved", "pair"), [(False, (1, 3)), (True, (2, 3))])
def test_rope_is_drawn_and_kv_heads_name_their_query_heads(opened, interleaved, pair):
    p = Projections.random(6, 4, d_head=5, n_kv_heads=2)
    setting = headwise.explain("a b c d e f", p)._record.setting
    angles = np.arange(6)[:, None] * [1.0, 0.8]
    rope = Rope(np.cos(angles), np.sin(angles), interleaved)
    trace = Trace(replace(setting, adjustments=(Adjustment("rotated", rope, rope),)))
    page = opened(trace, "#step=k_rotated&pin=1,5,3")
    assert page.evaluate(FRAMED, ".lit") == [f"k_heads 1 5 {j} 1 1" for j in pair] + [
        "angle  5 1 1 1"
    ]
    a, b = trace["k_heads"].values[1, 5, list(pair)]
    written = f"{a:.3f}\u00d7sin4.000 + {b:.3f}\u00d7cos4.000"
    assert re.sub("[()]", "", page.inner_text("#arithmetic")).endswith(written)
    for kind, step in ("before", "k_heads"), ("after", "k_rotated"):
        line = page.locator(f".rotation .{kind} line")
        x, y = (float(line.get_attribute(name)) for name in ("x2", "y2"))
        a, b = trace[step].values[1, 5, list(pair)]
        assert np.arctan2(-y, x) == pytest.approx(np.arctan2(b, a), abs=1e-4)
    assert "serves heads 2\u20133" in page.inner_text('figure[data-name="k_rotated"] figcaption')
    assert page.get_by_role("group", name="KV head 1").get_by_role("button").count() == 2
    page.mouse.click(*centre(page, trace, "k_rotated", 1, 5, 4))
    assert "leaves this feature" in page.inner_text("#arithmetic")


def test_a_hidden_score_says_why(opened):
    mask = masks.window(1, 0) & masks.lengths([4])
    trace = headwise.explain("a b c d e", Projections.random(6, 2), mask=mask)
    page = opened(trace, "#step=masked")
    for (i, j), why in {(1, 2): "later token", (1, 4): "padding", (3, 0): "by the mask"}.items():
        page.mouse.move(*centre(page, trace, "masked", 1, i, j))
        assert why in page.inner_text("#arithmetic")


def test_text_stays_text_in_light_and_dark(opened, grouped):
    page = opened(grouped, "#step=tokens")
    assert page.locator(".numbers span").all_text_contents() == [*HOSTILE, "e"]
    go(page, "q")
    assert page.locator("img, #stage span b").count() == 0
    clipped = (
        "label => [label.scrollWidth > label.clientWidth, getComputedStyle(label).textOverflow]"
    )
    assert page.locator(".row-labels bdi").nth(3).evaluate(clipped) == [True, "ellipsis"]
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) == "rgb(255, 255, 255)"
    for colour in "rgb(20, 23, 28)", "rgb(255, 255, 255)":
        page.click("#theme")
        page.reload()
        assert page.evaluate(background) == colour


def test_a_large_trace_in_a_notebook_is_abridged_and_still_right(browser, tmp_path):
    x = np.random.default_rng(0).standard_normal((2, 70, 40))
    trace = headwise.explain(x, Projections.random(40, 20), softcap=2.0, alibi=np.ones(20))
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f'<link rel="icon" href="data:,">{trace._repr_html_()}', "utf-8")
    with visit(browser, notebook, color_scheme="dark") as seen:
        frame, entries = seen.page.frames[1], seen.page.evaluate("history.length")
        frame.wait_for_selector("figure", state="attached")
        assert "Abridged" in frame.text_content("#notes")
        assert frame.get_attribute("html", "data-theme") == "dark"
        for step, line in zip(trace, frame.evaluate(FIRST_NUMBERS), strict=True):
            assert f"= {step.values.flat[0]:.3f}" in line
        frame.dispatch_event("#back", "click")
        assert step_shown(frame) == "concat"
        assert seen.page.evaluate("history.length") == entries
        assert (seen.requests, seen.errors) == ([], [])
