"""The explain page, in a browser."""

import numpy as np
import pytest
from browser import chromium, visit

import headwise
from headwise import Projections, masks

HOSTILE = ["</script><b>", "<!--", "[red]", "<img/src=//x/onerror=alert(1)>"]

# Each lit region as (matrix, head, top, left, height, width), in cells, from the page's layout.
LIT = """kind => [...document.querySelectorAll(kind)].map((box) => {
    const { name, head } = box.closest("figure").dataset;
    const canvas = box.parentNode.querySelector("canvas");
    const all = canvas.getBoundingClientRect(), own = box.getBoundingClientRect();
    const down = canvas.height / all.height, across = canvas.width / all.width;
    const cells = [(own.top - all.top) * down, (own.left - all.left) * across,
                   own.height * down, own.width * across];
    return [name, head, ...cells.map(Math.round)].join(" ");
})"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def trace():
    p = Projections.random(7, 4, d_head=3, d_value=2, n_kv_heads=2)
    return headwise.explain(" ".join([*HOSTILE, "e"]), p, "a b c d e f", mask=masks.causal())


@pytest.fixture(scope="module")
def file(trace, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "steps.html"
    trace.save_html(path)
    return path


def go(page, step):
    page.locator(f'nav span:text-matches(" {step}$")').dispatch_event("click")


def point(page, trace, step, head, row, column):
    cells = page.locator(f'figure[data-name="{step}"][data-head="{head}"] .cells')
    cells.evaluate("cells => cells.scrollIntoView({block: 'center'})")
    box, (rows, columns) = cells.bounding_box(), trace[step].shape[-2:]
    x, y = (column + 0.5) / columns * box["width"], (row + 0.5) / rows * box["height"]
    page.mouse.move(box["x"] + x, box["y"] + y)


def test_pointing_lights_the_numbers_that_made_it(browser, trace, file):
    # A key head is drawn beside both of the query heads that share it, and k is transposed.
    made_from = {
        ("q", "", 2, 4): ["x  2 0 1 7", "W_q  0 4 7 1"],
        ("v", "", 5, 3): ["context  5 0 1 7", "W_v  0 3 7 1"],
        ("q_heads", 2, 1, 1): ["q  1 7 1 1"],
        ("v_heads", 1, 4, 0): ["v  4 2 1 1"],
        ("scores", 0, 3, 5): ["q_heads 0 3 0 1 3", *["k_heads 0 0 5 3 1"] * 2],
        ("scaled", 1, 0, 2): ["scores 1 0 2 1 1"],
        ("masked", 1, 2, 1): ["scaled 1 2 1 1 1"],
        ("weights", 3, 4, 2): ["masked 3 4 0 1 6"],
        ("z_heads", 2, 3, 1): ["weights 2 3 0 1 6", *["v_heads 1 0 1 6 1"] * 2],
        ("concat", "", 4, 5): ["z_heads 2 4 1 1 1"],
        ("output", "", 0, 6): ["concat  0 0 1 8", "W_o  0 6 8 1"],
    }
    with visit(browser, file) as seen:
        for (step, head, row, column), sources in made_from.items():
            go(seen.page, step)
            point(seen.page, trace, step, head, row, column)
            assert sorted(seen.page.evaluate(LIT, ".lit")) == sorted(sources)
            assert seen.page.evaluate(LIT, ".pointed") == [f"{step} {head} {row} {column} 1 1"]
            values = trace[step].values if head == "" else trace[step].values[head]
            assert f"= {values[row, column]:.3f} " in seen.page.inner_text("#readout")
        assert (seen.requests, seen.errors) == ([], [])


def test_the_keyboard_reaches_every_step_and_number(browser, trace, file):
    with visit(browser, file) as seen:
        page = seen.page
        page.focus("#larger")
        for key in "Tab", "Tab", "Tab", "ArrowDown", "ArrowRight", "ArrowRight":
            page.keyboard.press(key)
        assert page.evaluate(LIT, ".lit") == ["x  1 0 1 7", "W_q  0 2 7 1"]
        for key in "n", "n", "n", "Shift+Tab", "ArrowDown", "Enter":
            page.keyboard.press(key)
        assert page.inner_text("#name").endswith(". q")
        assert page.evaluate(LIT, ".pointed") == ["q  1 0 1 1"]
        for _ in trace:
            page.keyboard.press("p")
        for number, step in enumerate(trace, 1):
            assert page.text_content("#name") == f"{number}. {step.name}"
            page.keyboard.press("n")
        assert seen.errors == []


def test_text_stays_text_in_light_and_dark(browser, file):
    with visit(browser, file, color_scheme="dark") as seen:
        page = seen.page
        go(page, "tokens")
        assert page.locator(".numbers span").all_text_contents() == [*HOSTILE, "e"]
        assert page.locator("img, #stage span b").count() == 0
        background = "getComputedStyle(document.body).backgroundColor"
        assert page.evaluate(background) == "rgb(20, 23, 28)"
        page.click("#theme")
        assert page.evaluate(background) == "rgb(255, 255, 255)"
        assert (seen.requests, seen.errors) == ([], [])


def test_a_large_trace_in_a_notebook_is_abridged_and_still_right(browser, tmp_path):
    x = np.random.default_rng(0).standard_normal((2, 70, 40))
    trace = headwise.explain(x, Projections.random(40, 20), softcap=2.0, alibi=np.ones(20))
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f'<link rel="icon" href="data:,">{trace._repr_html_()}', "utf-8")
    with visit(browser, notebook) as seen:
        frame = seen.page.frames[1]
        frame.wait_for_selector("figure", state="attached")
        assert "Abridged" in frame.text_content("#notes")
        for step in trace:
            go(frame, step.name)
            frame.locator(f'figure[data-name="{step.name}"] .cells').first.focus()
            assert f"= {step.values.flat[0]:.3f}" in frame.text_content("#readout")
        assert (seen.requests, seen.errors) == ([], [])
