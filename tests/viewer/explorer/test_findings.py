"""Comparing all heads in a saved explorer, and taking a finding out of it."""

import re

import numpy as np
import pytest
import torch
from heads import tiny
from PIL import Image
from playwright.sync_api import expect
from viewer.explorer.pages import (
    BLUE,
    SMALL_PAGE,
    canvas_texts,
    choose,
    go_to,
    pair_of,
    ranking,
    row_of,
    saved,
    saved_table,
    surveyed,
    text_of,
    token,
    view_of,
)

import headwise


def test_a_pair_or_a_score_ranks_the_heads_and_the_chosen_head_stays(opened, short):
    page = opened(short._page())
    choose(page, "0.2", 10)
    token(page, 4).click(modifiers=["Shift"])
    weights, shown = pair_of(short, 10, 4), ranking(page)
    assert list(shown) == sorted(weights, key=weights.get, reverse=True)
    numbers = {name: float(text.split()[-1]) for name, text in shown.items()}
    assert numbers == pytest.approx(weights, abs=6e-4)
    page.get_by_role("button", name="by layer").click()
    assert list(ranking(page)) == list(weights)
    strongest = page.locator(f"[data-head='{next(iter(shown))}'] .caption")
    expect(strongest).to_have_css("background-color", BLUE)
    token(page, 12).click(modifiers=["Shift"])
    assert text_of(page, "#pair-weight") == "hidden"
    assert set(ranking(page).values()) == {""}

    page.get_by_role("button", name="ranked").click()
    page.get_by_role("button", name="entropy").click()
    order = torch.cat([layer.scores["entropy"] for layer in short.layers]).argsort(descending=True)
    assert list(ranking(page)) == [f"{at // 4}.{at % 4}" for at in order.tolist()]
    expect(page.locator("#head-title")).to_have_text("Layer 0, head 2")

    page.keyboard.press("Escape")
    page.get_by_role("button", name="query → key").click()
    expect(page.locator("#measure-note")).to_contain_text("Choose a key")
    token(page, 4).click()
    assert ranking(page) == shown


def test_a_pooled_page_gives_estimates_and_true_bounds_for_a_pair(opened, long):
    page = opened(long._page(size=SMALL_PAGE))
    key = int(row_of(long, 1, 3, 400).argmax())
    go_to(page, "query", 400)
    go_to(page, "key", key)
    weights, shown = pair_of(long, 400, key), ranking(page)
    assert {text[0] for text in shown.values()} == {"≈", "<"}
    for name, text in shown.items():
        number = float(text[2:])
        assert weights[name] < number if text[0] == "<" else abs(weights[name] - number) < 0.01
    expect(page.locator("#measure-note")).to_contain_text("only a bound")

    go_to(page, "query", 3)
    for later in False, True:  # both pairs are in the first pooled cell
        go_to(page, "key", 5 if later else 3)
        assert {text == "hidden" for text in ranking(page).values()} == {later}
    go_to(page, "query", 400)
    page.click("[data-head='1.3']")
    cells, dense = saved_table(page, "#save-map"), long.layers[1].weights(3)[0]
    for cell in cells[::37]:
        rows, keys = (
            slice(int(cell[f"first_{x}"]), int(cell[f"last_{x}"]) + 1) for x in ("query", "key")
        )
        assert abs(float(cell["largest_weight"]) - dense[rows, keys].max()) < 0.01
    kept = saved_table(page, "#save-row")
    assert int(kept[0]["key"]) == key and len(kept) <= 16
    assert {line["precision"] for line in cells + kept} == {"to 0.01"}


def test_the_address_keeps_the_view(opened, short):
    page = opened(short._page())
    choose(page, "1.2", 9)
    token(page, 3).click(modifiers=["Shift"])
    page.keyboard.press("+")
    page.fill("#search", "e t&")
    page.get_by_role("button", name="by layer").click()
    expect(page).to_have_url(re.compile("#head=1.2&query=9&key=3&.*order=layer"))
    before = page.inner_text("main"), view_of(page)
    page.reload()
    assert (page.inner_text("main"), view_of(page)) == before
    assert page.input_value("#search") == "e t&"

    page.evaluate("location.hash = 'head=0.1&query=99&key=-1&keys=9-2&measure=effect&order=x'")
    expect(page).to_have_url(re.compile("#head=0.1&query=14$"))
    assert view_of(page) == [0, 15, 0, 15]


def test_a_new_address_is_not_lost_to_a_delayed_write_of_the_old_one(opened, short):
    page = opened(short._page())
    choose(page, "1.2", 9)
    expect(page).to_have_url(re.compile("#head=1.2&query=9"))
    page.evaluate("""() => {
        const old = location.href;
        location.hash = "head=0.1&query=4";
        history.replaceState(null, "", old);
    }""")
    expect(page).to_have_url(re.compile("#head=0.1&query=4$"))


def test_a_head_is_saved_as_a_labelled_figure_and_as_numbers(opened):
    text = "a=+-@7,\"\n'é"
    found = surveyed("gpt2", text)
    page = opened(found._page())
    choose(page, "1.2", 9)
    weights, lines = found.layers[1].weights(2)[0], saved_table(page, "#save-map")
    assert len(lines) == 12 * 13 // 2  # no hidden pair
    for line in lines:
        assert abs(float(line["weight"]) - weights[int(line["query"]), int(line["key"])]) < 1e-4
    spelled = ["a", "'=", "'+", "'-", "'@", "'7", ",", '"', "'\n", "''", "é 1/2", "é 2/2"]
    assert [line["key_token"] for line in lines[-12:]] == spelled
    assert saved_table(page, "#save-row") == [line for line in lines if line["query"] == "9"]

    files = []
    written = canvas_texts(page, lambda: files.append(saved(page, "#save-figure")))
    assert {"Layer 1, head 2", "keys →", "@", "11", "Text: a=+-@7,\"↵'é"} <= set(written)
    assert "square-root" in " ".join(written) and "GPT2LMHeadModel" in " ".join(written)
    colours = np.asarray(Image.open(files[0]).convert("RGB"))
    assert (colours == (22, 99, 171)).all(-1).sum() > 90**2  # the first cell's weight is 1


def test_it_runs_in_a_notebooks_frame_with_padding_marked(opened):
    inputs = {name: x.flip(0) for name, x in tiny.inputs("llama").items()}
    page = opened(headwise.survey(tiny.build("llama"), **inputs)._repr_html_())
    frame = page.frames[1]
    expect(frame.locator(".token.padding")).to_have_count(4)
    expect(frame.locator("#facts")).to_contain_text("entry 0 of a batch of 2")
    choose(frame, "1.1", 6)
    expect(frame.locator("#head-title")).to_have_text("Layer 1, head 1")
    frame.wait_for_function("() => location.hash === '#head=1.1&query=6'")
    assert "#" not in page.url
    with page.expect_download() as download:
        frame.click("#save-row")
    assert download.value.suggested_filename == "LlamaForCausalLM-head-1.1-query-6.csv"
