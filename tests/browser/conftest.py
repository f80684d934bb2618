import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.browser.editor import Editor
from tests.server.kit import eventually

PLAYER = "extensions/comfyui-sparsp/player.js"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture(scope="package")
def browser():
    names = [os.environ.get("SPARSP_BROWSER", "chromium"), "chromium-browser", "google-chrome", "chrome", "msedge"]
    program = next(filter(None, map(shutil.which, names)), None)
    if not program:
        pytest.fail("These tests need Chromium or Chrome on the PATH, or its path in SPARSP_BROWSER.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, "--disable-gpu"])


def _new_editor(browser, server, folder, strict=False, size=(1500, 1000), **settings):
    """The server's policy forbids media sources. Unless `strict`, the page is as on a server with no policy."""
    page = browser.new_page(viewport={"width": size[0], "height": size[1]}, bypass_csp=not strict)
    page.route(lambda url: not url.startswith((server.address, "blob:", "data:")), lambda route: route.abort())
    if not strict:
        page.route(
            f"**/{PLAYER}", lambda route: route.fulfill() if route.request.method == "HEAD" else route.fallback()
        )
    return Editor(page, server, folder, **settings)


def _end_the_run(server):
    server.request("/queue", {"clear": True})
    assert eventually(lambda: server.request("/interrupt", {}) or not server.request("/queue")["queue_running"])
    (server.base / "gate").unlink(missing_ok=True)


@pytest.fixture
def open_editor(browser, server, tmp_path):
    def open_one(**settings):
        editors.append(_new_editor(browser, server, tmp_path, **settings))
        return editors[-1]

    editors = []
    yield open_one
    for each in editors:
        each.page.close()
    _end_the_run(server)


@pytest.fixture(scope="package")
def shared_editor(browser, server, tmp_path_factory):
    made = _new_editor(browser, server, tmp_path_factory.mktemp("editor"), size=(1366, 768), minimap=True)
    yield made
    made.page.close()


@pytest.fixture
def editor(shared_editor, server):
    """One page for many tests, in a laptop's window. It is left with an empty workflow, where no video plays."""
    yield shared_editor
    _end_the_run(server)
    shared_editor.open({"version": 0.4, "last_node_id": 0, "last_link_id": 0, "nodes": [], "links": []})
