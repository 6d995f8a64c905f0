import pytest
from viewer.browser import visit
from viewer.explain.pages import HOSTILE, LAPTOP

import headwise
from headwise import Projections, masks


@pytest.fixture(scope="module")
def tab(browser, tmp_path_factory):
    blank = tmp_path_factory.mktemp("page") / "blank.html"
    blank.write_text('<link rel="icon" href="data:,">')
    with visit(browser, blank) as seen:
        yield seen


@pytest.fixture
def opened(tab, tmp_path):
    """Opens a trace's page from a file. It must make no request and raise no error."""
    file = tmp_path / "steps.html"

    def open_page(trace, address=""):
        trace.save_html(file)
        tab.page.set_viewport_size(LAPTOP)
        tab.page.mouse.move(0, 0)
        tab.page.goto(file.as_uri() + address)
        return tab.page

    tab.requests.clear()
    tab.errors.clear()
    yield open_page
    assert ({url.partition("#")[0] for url in tab.requests}, tab.errors) == ({file.as_uri()}, [])


@pytest.fixture(scope="module")
def plain():
    return headwise.explain("the cat sat on the mat", Projections.random(8, 2))


@pytest.fixture(scope="module")
def grouped():
    p = Projections.random(7, 4, d_head=3, d_value=2, n_kv_heads=2)
    return headwise.explain(" ".join([*HOSTILE, "e"]), p, "a b c d e f", mask=masks.causal())
