from contextlib import ExitStack

import pytest
from heads import tiny
from viewer.browser import visit
from viewer.explorer.pages import surveyed


@pytest.fixture(scope="session")
def short():
    return surveyed("gpt2", "one two one two")


@pytest.fixture(scope="session")
def long():
    return surveyed("gpt2", tiny.prose(512))


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a saved page, which must then make no request and raise no error."""
    visits = []
    with ExitStack() as stack:

        def open_page(html, **options):
            path = tmp_path / f"page{len(visits)}.html"
            path.write_text(html, "utf-8")
            visits.append(stack.enter_context(visit(browser, path, **options)))
            return visits[-1].page

        yield open_page
    assert [problem for seen in visits for problem in seen.errors + seen.requests] == []
