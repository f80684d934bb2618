"""The switch beside Run, the card that shows what the pool did, and the menu's Make it long."""

import pytest

from tests.server.test_switch import stock_job

_IN_A_SUBGRAPH = """() => {
    app.canvas.selectItems(app.graph.findNodesByType("KSampler"));
    app.extensionManager.command.execute("Comfy.Graph.ConvertToSubgraph");
}"""


@pytest.fixture
def stock_editor(open_editor, server):
    def open_one(seed, **look):
        server.request("/settings", {"SparSP.Pool.devices": "cpu,cpu"})
        editor = open_editor(**look)
        graph = stock_job(server, seed).nodes
        editor.page.evaluate("graph => app.loadApiJson(graph, 'stock')", dict(list(graph.items())[:-2]))
        editor.open(editor.page.evaluate("({ ...app.graph.serialize(), id: undefined })"))
        editor.page.evaluate(_IN_A_SUBGRAPH)
        return editor

    yield open_one
    server.request("/settings", {"SparSP.Switch": False, "SparSP.Pool.devices": "auto"})


@pytest.mark.parametrize(("vue", "palette"), [(False, "dark"), (True, "light")])
def test_the_switch_runs_a_subgraph_on_the_pool_and_the_page_shows_it_also_after_a_reload(stock_editor, vue, palette):
    editor = stock_editor(10 + vue, vue=vue, palette=palette)
    toggle, card = editor.page.get_by_role("switch", name="SparSP"), editor.page.locator(".sparsp-summary")
    assert toggle.get_attribute("aria-checked") == "false"
    editor.dismiss()
    toggle.click()
    editor.queue()
    for _ in range(2):
        card.filter(has_text="one card (estimate)").wait_for()
        assert card.locator("section").first.locator(".workers > div").count() == 2
        editor.screenshot("summary")
        assert "SparSPAuto" not in editor.page.evaluate("JSON.stringify(app.graph.serialize())")
        editor.page.reload()
        editor.wait_until_ready()
    assert toggle.get_attribute("aria-checked") == "true"


def test_make_it_long_from_a_subgraphs_menu_and_undo(stock_editor):
    editor = stock_editor(12)
    kinds = "async () => Object.values((await app.graphToPrompt()).output).map((node) => node.class_type)"
    editor.page.evaluate("""() => {
        const node = app.graph.nodes.find((each) => each.subgraph);
        app.canvas.getNodeMenuOptions(node).find((item) => item?.content === "Make it long").callback();
    }""")
    editor.page.get_by_role("dialog").get_by_role("textbox").fill("2,5")
    editor.page.keyboard.press("Enter")
    editor.page.get_by_text("Ready to run").wait_for()
    assert "SparSPSampler" in editor.page.evaluate(kinds)
    assert editor.edit("return app.graph.findNodesByType('EmptyHunyuanLatentVideo')[0].widgets[2].value") == 73
    editor.page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")
    assert "KSampler" in editor.page.evaluate(kinds)
