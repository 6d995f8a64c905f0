"""Reading one head in a saved explorer: its tokens, its map, and each way to reach a weight."""

import io
import re

import numpy as np
import pytest
import torch
from heads import tiny
from PIL import Image
from playwright.sync_api import expect
from viewer.explorer.pages import (
    PHONE,
    SMALL_PAGE,
    canvas_texts,
    cell_point,
    choose,
    go_to,
    map_of,
    number_in,
    ranking,
    row_of,
    saved,
    strongest,
    surveyed,
    text_of,
    token,
    view_of,
)

import headwise


def near(weight, within=6e-4):
    return pytest.approx(float(weight), abs=within)


def test_choosing_a_token_shades_where_it_looked(opened):
    text = "</script><b>&amp; [red]x[/red] =1+1 é"
    found = surveyed("gpt2", f"{text}\x1b")
    page = opened(found._page())
    assert page.locator(".text").text_content() == f"{text}\\x1b"
    choose(page, "1.2", 20)
    row = row_of(found, 1, 2, 20)
    assert strongest(page) == (row.argmax(), near(row.max()))
    darkest = token(page, int(row.argmax()))
    expect(darkest).to_have_css("background-color", "rgb(22, 99, 171)")
    assert page.locator(".token.unseen").count() == page.locator(".token").count() - 21
    expect(page.locator("#map-note")).to_contain_text("Exact")
    page.click("#theme")
    expect(darkest).to_have_css("background-color", "rgb(108, 184, 255)")


def test_the_weight_under_a_resting_pointer_follows_the_head(opened):
    found = surveyed("bert", "a few words")
    page = opened(found._page())
    assert page.locator(".text").text_content() == "[CLS]a few words[SEP]"
    choose(page, "0.1", 4)
    np.testing.assert_allclose(map_of(page), found.layers[0].weights(1).flatten(), atol=2e-5)
    token(page, 7).hover()
    for head in 1, 2:
        assert number_in(page, "#readout") == near(row_of(found, 0, head, 4)[7])
        page.keyboard.press("]")
    page.mouse.move(*cell_point(page, 0, 12))
    for head in 3, 2:
        assert text_of(page, "#readout").startswith("“[CLS]” (0) → “[SEP]” (12)")
        assert number_in(page, "#readout") == near(row_of(found, 0, head, 0)[12])
        page.keyboard.press("[")


def test_the_keyboard_alone_moves_among_heads_and_reads_any_weight(opened, short):
    page = opened(short._page())
    page.click("[data-head='0.0']")
    for key in "ArrowDown", "ArrowRight", "]":
        page.keyboard.press(key)
    expect(page.locator(".head:focus")).to_have_attribute("data-head", "1.2")
    expect(page.locator("#head-title")).to_have_text("Layer 1, head 2")
    page.locator(".text").focus()
    for key in "End", "ArrowLeft", ",", "Shift+Home", "Shift+ArrowRight", ">":
        page.keyboard.press(key)
    assert number_in(page, "#pair-weight") == near(row_of(short, 1, 2, 12)[2])
    page.locator("#map").focus()
    for key in "ArrowUp", "ArrowRight", "+":
        page.keyboard.press(key)
    assert text_of(page, "#cell").startswith("“␣” (11) → “␣” (3)")
    assert number_in(page, "#cell") == near(row_of(short, 1, 2, 11)[3])
    assert view_of(page) == [7, 15, 0, 8]
    written = canvas_texts(page, lambda: page.keyboard.press("Shift+ArrowRight"))
    assert view_of(page) == [7, 15, 2, 10]
    assert written[2:6] == ["7", "␣", "8", "o"]  # each row's position, then its token


def test_a_phone_reads_a_weight_by_a_tap_and_scrolls_by_a_swipe(opened, short):
    page = opened(short._page(), **PHONE)
    page.tap("[data-head='1.0']")
    page.locator("#map").scroll_into_view_if_needed()
    page.touchscreen.tap(*cell_point(page, 9, 4))
    assert number_in(page, "#cell") == near(row_of(short, 1, 0, 9)[4])

    (x, y), before = cell_point(page, 8, 8), page.evaluate("scrollY")
    touch = page.context.new_cdp_session(page)
    for kind, down in ("Start", 0), ("Move", 30), ("Move", 60), ("Move", 90), ("End", None):
        points = [] if down is None else [{"x": x, "y": y + down}]
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    assert page.evaluate("scrollY") < before
    assert (view_of(page), page.input_value("#query-position")) == ([0, 15, 0, 15], "9")

    page.check("#picks-key")
    token(page, 1).tap()
    assert number_in(page, "#pair-weight") == near(row_of(short, 1, 0, 9)[1])
    line = page.locator("#row-line")
    assert line.evaluate("line => line.scrollWidth <= line.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_an_encoder_decoder_names_its_parts_and_its_two_texts(opened):
    said = tiny.tokenizer()("reply", return_tensors="pt").input_ids
    found = surveyed("t5", "a question", decoder_input_ids=said)
    page = opened(found._page())
    layers = page.locator(".axis.layer").all_text_contents()
    assert [name.split()[0] for name in layers] == ["encoder", "decoder", "cross"]
    assert text_of(page, "#head-kind") == "cross-attention in decoder block 0"
    choose(page, "2.1", 3)
    assert page.locator(".text").all_text_contents() == ["reply", "[CLS]a question[SEP]"]
    expect(page.locator("figcaption")).to_have_text([re.compile("^Target"), re.compile("^Source")])
    assert "predicts the next token, here “y” (4)" in text_of(page, "#row-note")
    assert strongest(page)[0] == row_of(found, 2, 1, 3).argmax()

    token(page, 9, panel=1).click()
    shown = ranking(page)
    assert [name[0] for name, text in shown.items() if text != "\N{EN DASH}"] == ["2"] * 4
    assert float(shown["2.1"].split()[-1]) == near(row_of(found, 2, 1, 3)[9])
    page.click("[data-head='1.0']")  # the same queries, but other keys
    assert [page.input_value(f"#{role}-position") for role in ("query", "key")] == ["3", ""]
    page.click("[data-head='0.0']")
    page.click("[data-head='2.1']")
    for _ in range(5):  # more than the heads that have this pair
        page.keyboard.press("]")
    assert text_of(page, "#head-kind").startswith("cross") and ranking(page) == shown
    written = "".join(canvas_texts(page, lambda: saved(page, "#save-figure")))
    for part in "Source: [CLS]a question[SEP]", "Target: reply", "predicts the next token":
        assert part in written


def test_two_texts_do_not_cover_the_controls_on_a_phone(opened):
    said = tiny.tokenizer()("reply", return_tensors="pt").input_ids
    page = opened(surveyed("t5", tiny.prose(200), decoder_input_ids=said)._page(), **PHONE)
    source, controls = (page.locator(part).last.bounding_box() for part in (".text", "#pair-line"))
    assert source["y"] + source["height"] <= controls["y"]


def test_every_narrow_token_takes_its_own_click_and_only_whole_keys_are_listed(opened):
    page = opened(surveyed("gpt2", "il'é.,'|I")._page(), viewport={"width": 880, "height": 800})
    for index in 2, 1, 0, 5, 6, 7, 8, 9, 8, 7, 6, 5, 3, 2:
        box = token(page, index).bounding_box()
        assert box["width"] >= 5
        page.mouse.click(box["x"] + box["width"] * 0.4, box["y"] + box["height"] / 2)
        assert page.input_value("#query-position") == str(index)
    go_to(page, "query", 9)
    line = page.locator("#row-line").bounding_box()
    for box in (key.bounding_box() for key in page.locator("#strongest button").all()):
        assert box["x"] + box["width"] <= line["x"] + line["width"]
        assert box["y"] < line["y"] + 5 or box["y"] >= line["y"] + line["height"]


def test_search_ignores_accents_and_escape_leaves_it(opened):
    page = opened(surveyed("gpt2", "cafe, Café")._page())
    page.fill("#search", "café")
    expect(page.locator("#match-count")).to_have_text("2 found")
    page.keyboard.press("Escape")
    page.keyboard.press(",")
    assert (page.input_value("#search"), page.input_value("#query-position")) == ("", "9")


def test_the_strongest_patch_is_the_brightest_even_if_it_is_black(opened):
    pixels = torch.ones(2, 3, 32, 32)
    pixels[1, :, :, :24] = -1
    found = headwise.survey(tiny.build("vit"), pixel_values=pixels)
    weights = torch.stack([found.layers[0].weights(head)[1, 0, 1:] for head in range(4)])
    head = next(head for head in range(4) if weights[head].argmax() % 4 < 3)
    page = opened(found._page(entry=1))
    choose(page, f"0.{head}", 0)
    shot = Image.open(io.BytesIO(page.locator(".picture").first.screenshot()))
    brightness = np.asarray(shot.convert("L").resize((4, 4), Image.Resampling.NEAREST))
    assert brightness.argmax() == weights[head].argmax()
    token(page, 6).click()
    assert text_of(page, "#query-name") == "patch 1,1"
    original = page.locator(".original")
    side = original.bounding_box()["width"]
    original.click(position={"x": 0.9 * side, "y": 0.6 * side})
    assert text_of(page, "#query-name") == "patch 2,3"
    colours = np.asarray(Image.open(saved(page, "#save-figure")).convert("RGB"))
    frames = np.argwhere((colours[1500:] == (194, 84, 0)).all(-1))  # below the map
    assert len(frames) > 1000 and np.ptp(frames[:, 0]) < 200 < np.ptp(frames[:, 1])


def test_split_characters_read_as_text_and_arabic_keeps_the_numbers_in_order(opened):
    text = "天气好 مرحبا 天气"
    found = surveyed("gpt2", text)
    page = opened(found._page())
    assert page.locator(".text").text_content() == text
    assert page.evaluate("find('天气好')")  # the browser's own search
    assert "cut into several tokens" in text_of(page, "#row-note")
    page.fill("#search", "气")
    assert page.locator(".found").all_text_contents() == ["气", "气"]
    box = token(page, 3).bounding_box()
    page.mouse.click(box["x"] + box["width"] - 2, box["y"] + box["height"] / 2)
    assert (page.input_value("#query-position"), text_of(page, "#query-name")) == ("5", "气 3/3")

    go_to(page, "query", 19)
    lefts = page.locator("#strongest button").evaluate_all("""chips => chips
        .filter((chip) => /[\u0600-\u06ff]/.test(chip.textContent))
        .map((chip) => [...chip.childNodes].map((part) => {
            const range = new Range();
            range.selectNodeContents(part);
            return range.getBoundingClientRect().left;
        }))""")
    assert lefts and all(name < position < weight for name, position, weight in lefts)


def test_a_long_text_is_pooled_and_says_so(opened, long):
    html = long._page(size=SMALL_PAGE)
    assert len(html.encode()) <= SMALL_PAGE
    page = opened(html)
    choose(page, "1.3", 400)
    expect(page.locator("#map-note")).to_contain_text("Pooled")
    expect(page.locator("#row-note")).to_contain_text("only its strongest")
    row = row_of(long, 1, 3, 400)
    assert strongest(page) == (row.argmax(), near(row.max(), 0.008))
    cells = page.evaluate("shownMap(state).queries.cells")
    size = 512 // cells
    dense = long.layers[1].weights(3).reshape(cells, size, cells, size)
    hidden = np.triu(np.ones((cells, cells), bool), 1)
    for pooling, values in ("max", dense.amax((1, 3))), ("sum", dense.sum(3).mean(1)):
        page.select_option("#pooling", pooling)
        shown = np.reshape(map_of(page), (cells, cells))
        np.testing.assert_allclose(shown, np.where(hidden, -1, values), atol=0.004)

    written = canvas_texts(page, lambda: [page.keyboard.press("+") for _ in range(8)])
    assert all(text.isdigit() or text[-1] in "→↓" for text in written)  # no token is named
    expect(page.locator("#zoom-in")).to_be_disabled()
    q0, q1, k0, k1 = (edge / size for edge in view_of(page))
    assert (q1 - q0, k1 - k0, q0 % 1, k0 % 1) == (4, 4, 0, 0)
    peak = float(values[int(q0) : int(q1), int(k0) : int(k1)].max())
    assert peak < 0.8 * values.max()
    assert number_in(page, "#peak") == near(peak, 0.008)
    assert number_in(page, "#quarter") == near(peak / 4, 0.008)
    expect(page.locator("#legend")).to_contain_text("square-root")


def test_search_and_positions_lead_the_text_and_the_map(opened, long):
    page = opened(long._page(size=SMALL_PAGE))
    page.keyboard.press("+")
    page.keyboard.press("+")
    page.keyboard.press("/")
    page.keyboard.type("Z a")
    expect(page.locator("#match-count")).to_have_text("17 found")
    for key in "Enter", "Enter", "Shift+Enter", "Shift+Enter":
        page.keyboard.press(key)
    expect(page.locator("#match-count")).to_have_text("17 of 17")
    assert page.input_value("#query-position") == str(16 * 27 + 25)
    page.fill("#search", "a.[0")  # neither a pattern nor shortcuts
    expect(page.locator("#match-count")).to_have_text("0 found")

    for query, key in (300, 290), (9999, 20):
        go_to(page, "query", query)
        go_to(page, "key", key)
        q0, q1, k0, k1 = view_of(page)
        assert q0 <= min(query, 511) < q1 == q0 + 128 and k0 <= key < k1 == k0 + 128
        expect(token(page, key)).to_be_in_viewport()
    assert page.input_value("#query-position") == "511"
    small = page.locator(".text").bounding_box()["height"]
    page.click("#enlarge")
    assert page.locator(".text").bounding_box()["height"] > 2.5 * small
    expect(page.locator("#map")).to_be_in_viewport(ratio=1)
