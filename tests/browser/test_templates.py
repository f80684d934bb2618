"""How the shipped workflows look when they are opened in a laptop's window."""

import itertools

import pytest
from PIL import Image

from tests.browser.editor import shipped
from tests.server.test_workflows import NAMES

_BOXES = """() => {
    const { scale, offset } = app.canvas.ds;
    const origin = app.canvas.canvas.getBoundingClientRect();
    const edges = ({ left, top, right, bottom }) => [left, top, right, bottom];
    const onScreen = ([x, y, width, height]) =>
        [x, y, x + width, y + height].map((at, i) => (at + offset[i % 2]) * scale + [origin.x, origin.y][i % 2]);
    const drawn = (node) => {
        const element = document.querySelector(`[data-node-id="${node.id}"]`);
        if (LiteGraph.vueNodesMode) return edges(element.getBoundingClientRect());
        const [width, height] = node.collapsed ? [node._collapsed_width, 0] : node.size;
        return onScreen([node.pos[0], node.pos[1] - 30, width, height + 30]);
    };
    return {
        nodes: app.graph.nodes.map((node) => [node.type, drawn(node)]),
        groups: app.graph.groups.map((group) => onScreen([...group.pos, ...group.size])),
        minimap: edges(document.querySelector(".litegraph-minimap").getBoundingClientRect()),
    };
}"""


def overlap(a, b):
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def inside(a, b):
    return b[0] <= a[0] + 1 and b[1] <= a[1] + 1 and a[2] <= b[2] + 1 and a[3] <= b[3] + 1


def assert_tidy(editor, name):
    """The editor measures and moves nodes over its first few frames."""
    editor.page.wait_for_function(
        "!LiteGraph.vueNodesMode || document.querySelectorAll('.lg-node').length === app.graph.nodes.length"
    )
    boxes, earlier = None, ()
    while boxes != earlier:
        editor.page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        boxes, earlier = editor.page.evaluate(_BOXES), boxes
    if name in (
        "toy_film",
        "wan22_film",
        "minimax_h3_film",
        "minimax_h3_references",
        "wan22_i2v_five_seconds",
        "ltx2_from_image",
    ):
        editor.screenshot(f"{name} {editor.page.evaluate('LiteGraph.vueNodesMode')}")
    assert not [(a, b) for a, b in itertools.combinations(boxes["nodes"], 2) if overlap(a[1], b[1])]
    for kind, box in boxes["nodes"]:
        assert kind == "MarkdownNote" or any(inside(box, group) for group in boxes["groups"]), (name, kind, box)
        assert kind not in ("SparSPSampler", "SaveVideo") or not overlap(box, boxes["minimap"])
    return boxes


@pytest.mark.parametrize("name", NAMES)
def test_a_template_opens_readable_and_says_what_to_do(editor, name):
    editor.open_template(name)
    assert all(inside(box, (60, 38, 1366, 768)) for _, box in assert_tidy(editor, name)["nodes"])
    assert editor.page.evaluate("app.canvas.ds.scale >= app.canvas.min_font_size_for_lod / LiteGraph.NODE_TEXT_SIZE")
    step = editor.page.locator(".comfy-markdown li").first
    assert step.evaluate("step => parseFloat(getComputedStyle(step).fontSize) * app.canvas.ds.scale") >= 10
    nodes = shipped(name)["nodes"]
    (note,) = (node["widgets_values"][0] for node in nodes if node["type"] == "MarkdownNote")
    assert "Press **Run**" in note
    assert name.startswith("toy") or "Write your prompt in **" in note
    assert ("Choose an image" in note) == any(node["type"] == "LoadImage" for node in nodes)
    assert all(model["url"] in note for node in nodes for model in node["properties"].get("models", ()))


@pytest.mark.newer
def test_in_nodes_2_no_node_overlaps_another_or_leaves_its_group(open_editor, server):
    Image.new("RGB", (64, 64), "teal").save(server.base / "input" / "example.png")  # which every ComfyUI has
    editor = open_editor(vue=True, size=(1366, 768), minimap=True)
    for (name,) in (parameter.values for parameter in NAMES):
        editor.open_template(name)
        assert_tidy(editor, name)
