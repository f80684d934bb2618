import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.browser.editor import Editor

PLAYER = "extensions/comfyui-sparsp/player.js"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic", "--no-first-run"]


@pytest.fixture(scope="package")
def browser():
    names = [os.environ.get("SPARSP_BROWSER", "chromium"), "chromium-browser", "google-chrome", "chrome", "msedge"]
    program = next(filter(None, map(shutil.which, names)), None)
    if not program:
        pytest.fail("These tests need Chromium or Chrome on the PATH, or its path in SPARSP_BROWSER.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, "--disable-gpu"])


@pytest.fixture
def open_editor(browser, server, tmp_path):
    """The server's policy forbids media sources, as with --disable-api-nodes. Without `strict`, the page never sees it."""
    context = browser.new_context(viewport={"width": 1500, "height": 1000})
    context.route(lambda url: not url.startswith((server.address, "blob:", "data:")), lambda route: route.abort())

    def without_policy(route):
        response = route.fetch()
        route.fulfill(response=response, headers={k: v for k, v in response.headers.items() if k != "content-security-policy"})

    def open_one(strict=False, **settings):
        if not strict:
            context.route(lambda url: url in (f"{server.address}/", f"{server.address}/{PLAYER}"), without_policy)
        return Editor(context.new_page(), server, tmp_path, **settings)

    yield open_one
    context.close()
    server.request("/interrupt", {})
