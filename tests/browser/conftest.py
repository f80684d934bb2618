import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.browser.editor import Editor

PLAYER = "extensions/comfyui-sparsp/player.js"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    names = [os.environ.get("SPARSP_BROWSER", "chromium"), "chromium-browser", "google-chrome", "chrome", "msedge"]
    program = next(filter(None, map(shutil.which, names)), None)
    if not program:
        pytest.fail("These tests need Chromium or Chrome on the PATH, or its path in SPARSP_BROWSER.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, "--disable-gpu"])


@pytest.fixture
def open_editor(browser, server, tmp_path):
    """The server's policy forbids media sources. Unless `strict`, the page is as on a server with no policy."""

    def open_one(strict=False, **settings):
        page = browser.new_page(viewport={"width": 1500, "height": 1000}, bypass_csp=not strict)
        page.route(lambda url: not url.startswith((server.address, "blob:", "data:")), lambda route: route.abort())
        if not strict:
            page.route(
                f"**/{PLAYER}", lambda route: route.fulfill() if route.request.method == "HEAD" else route.fallback()
            )
        pages.append(page)
        return Editor(page, server, tmp_path, **settings)

    pages = []
    yield open_one
    for page in pages:
        page.close()
    server.request("/interrupt", {})
