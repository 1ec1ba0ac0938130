import contextlib

import pytest
from playwright.sync_api import expect, sync_playwright
from support.browser import CHROMIUM, launch
from support.dashboards import shown, write_run

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("runs") / "odd #1 ?run")


@pytest.fixture(scope="module")
def window():
    """Tests share it, since it costs three tabs. Not for the session: Playwright holds the event loop."""
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        window = launch(playwright).new_context(viewport={"width": 1400, "height": 900}, has_touch=True)
        window.new_page()  # or it would close with each test's tab
        yield window


@pytest.fixture
def page(window):
    """A test fails if the page raises, or prints anything but that a request found no server."""
    page = window.new_page()
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: "net::ERR_" in message.text or problems.append(message.text))
    yield page
    page.close()
    assert not problems


@pytest.fixture(scope="module", params=["server", "report"])
def medium(request):
    return request.param


@pytest.fixture
def show(medium, tmp_path):
    """Gives the URL of some run folders. A test that takes it runs on the server and on a report."""
    with contextlib.ExitStack() as stack:
        yield lambda *paths: stack.enter_context(shown(medium, tmp_path, *paths))
