"""Pages opened in headless Chromium, with every request and error recorded."""

import os
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from playwright.sync_api import Page, sync_playwright

NAMES = "chromium", "chromium-browser", "google-chrome"


@dataclass
class Visit:
    page: Page
    requests: list[str] = field(default_factory=list)  # all but the page itself
    errors: list[str] = field(default_factory=list)  # console errors, and uncaught exceptions


@contextmanager
def chromium():
    """The browser on PATH. Starting it is slow, so hold it in a fixture of module scope."""
    program = next(filter(None, map(shutil.which, NAMES)), None)
    if program is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("the page tests need chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


@contextmanager
def visit(browser, target, **options):
    """Open a Path, offline, or the URL of a test's own server.

    `options` are those of Playwright's new_context, such as color_scheme="dark".
    """
    is_file = isinstance(target, Path)
    url = target.resolve().as_uri() if is_file else target
    options = {"viewport": {"width": 1280, "height": 800}, "offline": is_file, **options}
    with browser.new_context(**options) as context:
        seen = Visit(context.new_page())

        def on_request(request):
            if request.url.rstrip("/") != url.rstrip("/"):
                seen.requests.append(request.url)

        def on_console(message):
            if message.type == "error":
                seen.errors.append(message.text)

        seen.page.on("request", on_request)
        seen.page.on("console", on_console)
        seen.page.on("pageerror", lambda error: seen.errors.append(str(error)))
        seen.page.goto(url)
        yield seen
