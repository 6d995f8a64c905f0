"""The explorer in headless Chromium, saved and served."""

import base64
import re
import signal
import subprocess
import sys
import threading

import httpx
import numpy as np
import pytest
import torch
import uvicorn
from browser import chromium, visit
from heads import tiny
from playwright.sync_api import expect

import headwise
from headwise.heads import explorer_data, server
from headwise.viewer import explorer

SMALL_PAGE = 150_000  # bytes, so that a few hundred tokens are already pooled


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


def surveyed(kind, text, **more):
    tokenizer = tiny.tokenizer(specials=kind != "gpt2")
    ids = tokenizer(text, return_tensors="pt").input_ids
    return headwise.survey(tiny.build(kind), tokenizer=tokenizer, input_ids=ids, **more)


@pytest.fixture(scope="module")
def long():
    return surveyed("gpt2", tiny.prose(512))


@pytest.fixture
def opened(browser, tmp_path, request):
    def open_page(html):
        (tmp_path / "page.html").write_text(html)
        visiting = visit(browser, tmp_path / "page.html")
        seen = visiting.__enter__()

        def close():
            visiting.__exit__(None, None, None)
            assert (seen.errors, seen.requests) == ([], [])

        request.addfinalizer(close)
        return seen.page

    return open_page


def choose(page, head, token):
    page.click(f"[data-head='{head}']")
    page.locator(".text[role=listbox] .token").nth(token).click()


def strongest(page):
    """The key and the weight that the page names first."""
    shown = page.locator("#strongest button").first.inner_text()
    key, weight = re.search(r"\((\d+)\)\D*([\d.]+)$", shown).groups()
    return int(key), float(weight)


def row_of(found, layer, head, query):
    return found.layers[layer].weights(head, [query])[0, 0]


def test_choosing_a_token_shades_where_it_looked(opened):
    text = "</script><b>&amp; [red]x[/red] =1+1 é"
    found = surveyed("gpt2", f"{text}\x1b")
    page = opened(found._page())
    assert page.locator(".text").text_content() == f"{text}·\\x1b"
    choose(page, "1.2", 20)
    row = row_of(found, 1, 2, 20)
    assert strongest(page) == (row.argmax(), pytest.approx(float(row.max()), abs=6e-4))
    tokens = page.locator(".token")
    expect(tokens.nth(int(row.argmax()))).to_have_css("background-color", "rgb(22, 99, 171)")
    assert page.locator(".token.unseen").count() == tokens.count() - 21
    expect(page.locator("#map-note")).to_contain_text("Exact")
    page.click("#theme")
    expect(tokens.nth(int(row.argmax()))).to_have_css("background-color", "rgb(108, 184, 255)")


def test_an_encoder_shows_its_special_tokens_and_its_whole_map(opened):
    found = surveyed("bert", "a few words")
    page = opened(found._page())
    assert page.locator(".text").text_content() == "[CLS]a few words[SEP]"
    page.click("[data-head='0.3']")
    shown = page.evaluate("[...headMap.map.values]")
    np.testing.assert_allclose(shown, found.layers[0].weights(3).flatten(), atol=2e-5)
    corner = page.locator("#map").bounding_box()
    page.mouse.move(corner["x"] + corner["width"] - 4, corner["y"] + 66)
    weight = found.layers[0].weights(3)[0, 0, -1]
    expect(page.locator("#readout")).to_have_text(re.compile(r"\[CLS\].*\[SEP\].*0\.\d{3}"))
    assert float(page.inner_text("#readout")[-5:]) == pytest.approx(float(weight), abs=1e-3)


def test_the_keyboard_alone_sorts_and_moves(opened):
    found = surveyed("gpt2", "one two one two")
    page = opened(found._page())
    page.get_by_role("button", name="entropy").focus()
    page.keyboard.press("Enter")
    order = torch.cat([layer.scores["entropy"] for layer in found.layers]).argsort(descending=True)
    expected = [f"{at // 4}.{at % 4}" for at in order.tolist()]
    assert page.locator(".head .caption b").all_inner_texts() == expected
    for key in "Tab", "Tab", "ArrowRight", "]":
        page.keyboard.press(key)
    expect(page.locator(".head:focus")).to_have_attribute("data-head", expected[2])
    expect(page.locator("#head-title")).to_have_text(
        "Layer {}, head {}".format(*expected[2].split("."))
    )
    page.locator(".text").focus()
    for key in "Home", "ArrowRight", ".", "+":
        page.keyboard.press(key)
    expect(page.locator("#row-title")).to_contain_text("e (2)")
    assert page.evaluate("headMap.view.q1 - headMap.view.q0") == 8


def test_cross_attention_chooses_in_one_text_and_shades_the_other(opened):
    said = tiny.tokenizer()("reply", return_tensors="pt").input_ids
    found = surveyed("t5", "a question", decoder_input_ids=said)
    page = opened(found._page())
    choose(page, "2.1", 3)
    assert page.locator(".text").all_text_contents() == ["reply", "[CLS]a question[SEP]"]
    assert strongest(page)[0] == row_of(found, 2, 1, 3).argmax()


def test_a_patch_shades_the_image(opened):
    found = headwise.survey(tiny.build("vit"), **tiny.inputs("vit"))
    page = opened(found._page(entry=1))
    choose(page, "0.1", 6)
    expect(page.locator("#row-title")).to_contain_text("patch 1,1")
    clearest = int(found.layers[0].weights(1)[1, 6, 1:].argmax())
    patches = page.locator(".picture .token")
    assert patches.count() == 16
    expect(patches.nth(clearest)).to_have_css("background-color", "rgba(8, 12, 24, 0)")


def test_a_long_text_is_pooled_and_says_so(opened, long):
    html = long._page(size=SMALL_PAGE)
    assert len(html.encode()) <= SMALL_PAGE
    page = opened(html)
    choose(page, "1.3", 400)
    expect(page.locator("#map-note")).to_contain_text("Pooled")
    expect(page.locator("#row-note")).to_contain_text("only its strongest")
    row = row_of(long, 1, 3, 400)
    assert strongest(page) == (row.argmax(), pytest.approx(float(row.max()), abs=0.008))
    cells = page.evaluate("headMap.map.rows")
    dense = long.layers[1].weights(3).reshape(cells, 512 // cells, cells, -1)
    hidden = np.triu(np.ones((cells, cells), bool), 1)
    for pooling, values in ("max", dense.amax((1, 3))), ("sum", dense.sum(3).mean(1)):
        page.select_option("#pooling", pooling)
        shown = np.reshape(page.evaluate("[...headMap.map.values]"), (cells, cells))
        np.testing.assert_allclose(shown, np.where(hidden, -1, values), atol=0.004)


def test_it_runs_in_a_notebooks_frame_with_padding_marked(opened):
    found = headwise.survey(
        tiny.build("llama"), **{k: x.flip(0) for k, x in tiny.inputs("llama").items()}
    )
    frame = opened(found._repr_html_()).frame_locator("iframe")
    expect(frame.locator(".token.padding")).to_have_count(4)
    expect(frame.locator("#facts")).to_contain_text("entry 0 of a batch of 2")


@pytest.mark.parametrize(
    "shape", [(9, 8_000, 8_000), (32, 80_000, 80_000), (9, 1, 8_000), (9, 250, 250)]
)
def test_thirty_layers_fit_the_file_at_any_length(shape):
    plan = explorer.plan([shape] * 30, explorer.FILE_SIZE)[-1]
    heads, n_q, n_k = shape
    if plan.dense:
        arrays = [explorer.encode(np.zeros(shape), False, plan.dense)]
    else:
        top = np.zeros((heads, n_q, plan.top_k))
        arrays = [explorer.encode(np.zeros((heads, *plan.grid)), False, "uint8")] * 2
        arrays += explorer.encode_top(top, top, n_k).values()
    assert 30 * sum(len(base64.b64encode(x.tobytes())) for x in arrays) <= 24_000_000
    if shape == (9, 8_000, 8_000):
        assert plan == explorer.Plan(grid=(64, 64), top_k=2)


def test_a_zoom_pools_uneven_cells_from_several_batches_of_rows(long, monkeypatch):
    monkeypatch.setattr(explorer_data, "_ZOOM_BATCH", 512 * 37)
    cells = explorer_data.zoom(long.layers[0], 2, 0, range(100, 500), range(7, 307))
    dense = long.layers[0].weights(2)[0, 100:500, 7:307].numpy()
    expected = np.zeros((256, 256))
    np.maximum.at(expected, np.ix_(np.arange(400) * 256 // 400, np.arange(300) * 256 // 300), dense)
    np.testing.assert_allclose(cells["max"].clip(0), expected, atol=1e-6)


@pytest.fixture(scope="module")
def address(long):
    with pytest.MonkeyPatch.context() as patch, server.listen(0) as listener:
        patch.setattr(long, "_page", lambda live, page=long._page: page(0, SMALL_PAGE, live))
        running = uvicorn.Server(uvicorn.Config(server.create_app(long), log_level="warning"))
        thread = threading.Thread(target=running.run, args=[[listener]])
        thread.start()
        assert listener.getsockname()[0] == "127.0.0.1"
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        running.should_exit = True
        thread.join()


def test_the_served_page_zooms_to_exact_weights(browser, address, long):
    with visit(browser, address) as seen:
        page = seen.page
        choose(page, "1.3", 400)
        expect(page.locator("#row-note")).to_contain_text("every key")
        row = row_of(long, 1, 3, 400)
        assert strongest(page) == (row.argmax(), pytest.approx(float(row.max()), abs=6e-4))
        box = page.locator("#map").bounding_box()
        page.mouse.move(box["x"] + 100, box["y"] + 300)
        page.mouse.down()
        page.mouse.move(box["x"] + 140, box["y"] + 330)
        page.mouse.up()
        expect(page.locator("#map-note")).to_contain_text("Exact")
        q0, q1, k0, k1 = page.evaluate("Object.values(headMap.view)")
        shown = page.evaluate("[...headMap.map.values]")
        expected = long.layers[1].weights(3)[0, q0:q1, k0:k1].flatten()
        np.testing.assert_allclose(shown, expected, atol=1e-6)
        assert not seen.errors and all(url.startswith(address) for url in seen.requests)


def test_the_server_refuses_other_hosts_and_bad_ranges(address):
    good = {"layer": 0, "head": 0, "q0": 0, "q1": 2, "k0": 0, "k1": 2}
    with httpx.Client(base_url=address, trust_env=False) as client:
        assert client.get("weights", params=good).status_code == 200
        for path in "", "weights":
            assert client.get(path, params=good, headers={"Host": "other.test"}).status_code == 400
        for bad in {"layer": 2}, {"layer": -1}, {"head": 4}, {"q1": 513}, {"k0": 2}, {"q0": "x"}:
            assert client.get("weights", params=good | bad).status_code == 422
        assert client.get("docs").status_code == 404


def test_the_command_serves_until_it_is_interrupted(tmp_path):
    tiny.build("gpt2").save_pretrained(tmp_path)
    program = "from headwise.cli import main; main()"
    command = [sys.executable, "-c", program, "survey", tmp_path, "--serve"]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(line.split()[1] for line in process.stderr if line.startswith("Open "))
            assert '"live":true' in httpx.get(url, trust_env=False, timeout=60).text
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
