"""The served explorer: exact weights, its routes, and a server that stops or is replaced."""

import secrets
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import pytest
import uvicorn
from heads import tiny
from playwright.sync_api import expect
from viewer.browser import visit
from viewer.explorer.pages import (
    SMALL_PAGE,
    cell_point,
    choose,
    go_to,
    map_of,
    number_in,
    pair_of,
    ranking,
    row_of,
    saved_table,
    strongest,
    text_of,
    token,
    view_of,
)

from headwise.heads import server


@contextmanager
def serving(found, port=0):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(found, "_page", lambda live, page=found._page: page(0, SMALL_PAGE, live))
        secret = secrets.token_hex(4)
        app = server.create_app(found, secret)
    running = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with server.listen(port) as listener:
        thread = threading.Thread(target=running.run, args=[[listener]])
        host, port = listener.getsockname()
        assert host == "127.0.0.1"
        thread.start()
        try:
            yield f"http://{host}:{port}/{secret}/"
        finally:
            running.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def address(long):
    with serving(long) as url:
        yield url


def answered(page):
    page.wait_for_selector("body[aria-busy=false]")


def test_the_served_page_gives_exact_rows_pairs_and_zooms(browser, address, long):
    with visit(browser, address) as seen:
        page = seen.page
        choose(page, "1.3", 400)
        go_to(page, "key", 77)
        answered(page)
        expect(page.locator("#row-note")).to_contain_text("every key")
        row = row_of(long, 1, 3, 400)
        assert strongest(page) == (row.argmax(), pytest.approx(float(row.max()), abs=6e-4))
        lines = saved_table(page, "#save-row")
        np.testing.assert_allclose([float(x["weight"]) for x in lines], row[:401], rtol=1e-4)
        weights = pair_of(long, 400, 77)
        assert list(ranking(page)) == sorted(weights, key=weights.get, reverse=True)

        start, end = cell_point(page, 300, 50), cell_point(page, 350, 120)
        page.mouse.move(*start)
        page.mouse.down()
        page.mouse.move(*end)
        page.mouse.up()
        expect(page.locator("#map-note")).to_contain_text("Exact")
        q0, q1, k0, k1 = view_of(page)
        assert [q0, q1, k0, k1] == pytest.approx([300, 351, 50, 121], abs=2)
        expected = long.layers[1].weights(3)[0, q0:q1, k0:k1].flatten()
        np.testing.assert_allclose(map_of(page), expected, atol=1e-6)
        assert not seen.errors and all(url.startswith(address) for url in seen.requests)


def test_a_click_on_a_pooled_cell_chooses_its_strongest_pair(browser, address, long):
    with visit(browser, address) as seen:
        page, weights = seen.page, long.layers[1].weights(3)[0]
        page.click("[data-head='1.3']")
        answered(page)
        for near in (300, 100), (450, 31):
            page.mouse.click(*cell_point(page, *near))
            answered(page)
            query, key = (int(page.input_value(f"#{x}-position")) for x in ("query", "key"))
            assert (query, key) == pytest.approx(near, abs=3)
            assert weights[query, key] == weights[query // 2 * 2 :, key // 2 * 2 :][:2, :2].max()
            assert number_in(page, "#cell") == number_in(page, "#pair-weight")


def test_trying_a_stopped_server_again_keeps_the_notice_and_the_zoom(browser, long):
    with ExitStack() as stack:
        with serving(long) as url:
            page = stack.enter_context(visit(browser, url)).page
            page.click("[data-head='1.2']")
            for _ in range(6):
                page.keyboard.press("+")
            answered(page)
            zoomed = view_of(page)
        page.keyboard.press("]")
        expect(page.locator("#failure")).to_contain_text("has stopped")
        page.keyboard.press("[")  # all that this head needs has already come
        with page.expect_event("requestfailed"):
            page.click("#failure-action")
        expect(page.locator("#failure")).to_be_visible()
        assert view_of(page) == zoomed and zoomed[1] - zoomed[0] == 8


def test_a_stopped_or_replaced_server_is_announced(browser, long, short):
    with ExitStack() as stack:
        with serving(long) as url:
            page = stack.enter_context(visit(browser, url)).page
            answered(page)
        notice = page.locator("#failure")
        choose(page, "1.3", 400)
        expect(notice).to_contain_text("has stopped")
        token(page, 5).click()
        expect(notice).to_be_visible()
        expect(page.locator("#row-note")).to_contain_text("server is not available")

        with serving(short, httpx.URL(url).port) as new_url:
            notice.get_by_role("button", name="Try again").click()
            expect(notice).to_contain_text("Open its new address")
            row = row_of(long, 1, 3, 5)
            assert strongest(page) == (row.argmax(), pytest.approx(float(row.max()), abs=0.008))
            assert (
                "≈" in text_of(page, "#strongest")
                and text_of(page, "#map-kind") == "Pooled weights."
            )
            expect(notice.get_by_role("button")).to_be_hidden()
            page.reload()
            expect(page.locator("body")).to_contain_text("Open the whole address")
            page.goto(new_url)
            expect(page.locator(".text")).to_have_text("one two one two")
            answered(page)
            expect(notice).to_be_hidden()


def test_a_server_that_hangs_times_out_and_can_be_tried_again(browser, address):
    with visit(browser, address) as seen:
        page, held = seen.page, []
        answered(page)
        page.route("**/weights?*", lambda route: held.append(route))
        page.evaluate("""() => {
            const timeout = AbortSignal.timeout;
            AbortSignal.timeout = () => {
                AbortSignal.timeout = timeout;
                return AbortSignal.timeout(200);
            };
        }""")
        token(page, 30).click()
        expect(page.locator("#failure")).to_contain_text("did not answer in time")
        assert "only its strongest" in text_of(page, "#row-note")
        page.unroute_all(behavior="ignoreErrors")
        page.click("#failure-action")
        expect(page.locator("#row-note")).to_contain_text("every key")
        expect(page.locator("#failure")).to_be_hidden()


def test_the_server_refuses_other_hosts_and_bad_ranges(address):
    good = {"layer": 0, "head": 0, "q0": 0, "q1": 2, "k0": 0, "k1": 2}
    with httpx.Client(base_url=address, trust_env=False) as client:
        assert client.get("weights", params=good).status_code == 200
        for path in "", "weights":
            assert client.get(path, params=good, headers={"Host": "other.test"}).status_code == 400
        for bad in {"layer": 2}, {"layer": -1}, {"head": 4}, {"q1": 513}, {"k0": 2}, {"q0": "x"}:
            assert client.get("weights", params=good | bad).status_code == 422
        pair = {"layer": [0, 1], "query": 3, "key": 2}
        assert len(client.get("pair", params=pair).json()) == 2
        for bad in {"layer": [0, 2]}, {"layer": []}, {"query": 512}, {"key": -1}:
            assert client.get("pair", params=pair | bad).status_code == 422
        assert client.get("docs").status_code == 404


def test_the_server_tells_nothing_to_a_user_without_the_token(address):
    url = httpx.URL(address)
    secret, query = url.path.strip("/"), "?layer=0&head=0&q0=0&q1=2&k0=0&k1=2&query=1&key=1"
    for prefix in "/", f"/{secret[:-1]}/", f"/{secret}0/", "/é/", "//":
        for route in "", "weights", "pair":
            reply = httpx.get(
                f"http://{url.netloc.decode()}{prefix}{route}{query}", trust_env=False
            )
            assert reply.status_code == 403 and reply.text.startswith("Open the whole address")
            assert secret not in str(reply.headers)


def test_the_command_serves_until_it_is_interrupted(tmp_path):
    tiny.build("gpt2").save_pretrained(tmp_path)
    program = "from headwise.cli import main; main()"
    command = [sys.executable, "-c", program, "survey", tmp_path, "--serve"]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(line.split()[1] for line in process.stderr if line.startswith("Open "))
            reply = httpx.get(url, trust_env=False, timeout=60)
            assert f'"live":"{reply.headers["Headwise-Run"]}"' in reply.text
            assert len(httpx.URL(url).path) > 32
            assert httpx.get(httpx.URL(url).join("/"), trust_env=False).status_code == 403
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
