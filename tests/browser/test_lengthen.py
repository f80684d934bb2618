"""Make it long, on ComfyUI's own templates."""

import json
import sys

import av
import pytest
import torch
from PIL import Image

from sparsp_core.cli.templates import installed
from sparsp_core.models.templates import judge
from sparsp_core.prompt import SAMPLERS, is_link, upstream
from sparsp_core.ui.lengthen.samplers import STOCK
from tests.server.kit import eventually, frames_in, outputs_of, path_of
from tests.server.tiny import shrink

pytestmark = pytest.mark.newer
_PROMPT = "async () => (await app.graphToPrompt()).output"
_CONVERT = """async ([id, seconds]) => {
    const { makeLong } = await import("/extensions/comfyui-sparsp/lengthen.js");
    const { nodeAt } = await import("/extensions/comfyui-sparsp/graphs.js");
    return makeLong(nodeAt(id), seconds).then(() => "", (error) => error.message);
}"""
JOINED_CLIPS = (
    "templates-6-key-frames templates_mjm_looped_restyler video_wan21_scail2_character_replacement "
    "video_wan21_scail2_character_replacement_int8 video_wan2_1_infinitetalk video_wan2_2_14B_s2v"
)


def templates():
    """Those of this very Python, which may see an older ComfyUI's too."""
    return {path.stem: json.loads(path.read_bytes()) for path in installed() if path.is_relative_to(sys.prefix)}


def needed(prompt):
    return upstream(prompt, [key for key, node in prompt.items() if "Save" in str(node["class_type"])])


def samplers(prompt, kinds):
    found = [key for key, node in needed(prompt).items() if node["class_type"] in kinds]
    return sorted(found, key=lambda key: len(upstream(prompt, [key])))


def values(node):
    return {name: value for name, value in node["inputs"].items() if not is_link(value)}


def findings(editor, info, workflow):
    editor.open(workflow)
    before = editor.page.evaluate(_PROMPT)
    if not (stock := samplers(before, STOCK)):
        return ["no stock sampler"]
    if refusal := editor.page.evaluate(_CONVERT, [stock[-1], 31]):
        assert editor.page.evaluate(_PROMPT) == before
        editor.errors[:] = [error for error in editor.errors if "status of 400" not in error]
        return [refusal]
    after = editor.page.evaluate(_PROMPT)
    found = [] if samplers(after, SAMPLERS) and stock[-1] not in after else ["not converted"]
    for key, node in needed(after).items():
        wanted = before[key]["inputs"] if key in before else info[node["class_type"]]["input"]["required"]
        found += [f"{key} lacks {name}" for name in wanted.keys() - node["inputs"].keys()]
        old = values(before.get(key, node))
        changed = {name: value for name, value in values(node).items() if value != old.get(name)}
        found += [
            f"{key}.{name} is {value}" for name, value in changed.items() if value != 31 and not 490 < value < 960
        ]
    editor.page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")
    return found + ["Undo failed"] * (not eventually(lambda: editor.page.evaluate(_PROMPT) == before, 5))


def test_every_template_that_can_be_long_is_converted_or_says_why_not(editor, server):
    info = server.request("/object_info")
    long = {name: each for name, each in templates().items() if "nodes" in each and (v := judge(each)) and v.long}
    found = {name: findings(editor, info, workflow) for name, workflow in long.items()}
    assert len(found) > 40
    for name, faults in found.items():
        assert "clips that are joined" in faults[0] if name in JOINED_CLIPS.split() else not faults, (name, faults)


def tiny(prompt, name, server, kinds):
    prompt = json.loads(json.dumps(prompt))
    prompt["latents"] = {"class_type": "TestSaveTensor", "inputs": {"value": [samplers(prompt, kinds)[-1], 0]}}
    prompt["latents"]["inputs"]["name"] = f"{kinds[0]}.pt"
    for node in prompt.values():
        shrink(node, name, server.base / "models")
    return prompt


def run_in_the_browser(editor, server, name):
    def with_tiny_models(route):
        body = route.request.post_data_json
        body["extra_data"]["sparsp"] = {"auto": True, "pool": {"devices": "cpu,cpu"}}
        route.continue_(post_data=json.dumps(body | {"prompt": tiny(body["prompt"], name, server, SAMPLERS)}))

    editor.page.route("**/api/prompt", with_tiny_models, times=1)
    with editor.page.expect_response(lambda r: r.url.endswith("/prompt") and r.request.method == "POST") as answer:
        editor.queue()
    return outputs_of(server, answer.value.json())


def the_video(server, outputs):
    (file,) = (file for output in outputs.values() for file in output.get("images", ()) if file["type"] == "output")
    with av.open(str(path_of(server, file))) as video:
        return frames_in(path_of(server, file)), video.streams.video[0].average_rate, len(video.streams.audio)


@pytest.mark.parametrize(
    ("name", "frames"),
    [
        ("video_minimax_h3_i2v", 481),
        ("video_minimax_h3_r2v", 481),
        ("video_ltx2_3_i2v", 497),
        ("video_wan2_2_14B_i2v", 321),
    ],
)
def test_a_converted_template_equals_stock_at_its_own_length_and_can_be_long(editor, server, comfy_base, name, frames):
    Image.new("RGB", (80, 60), "teal").save(server.base / "input" / "example.png")
    editor.open(workflow := templates()[name])
    prompt = editor.page.evaluate(_PROMPT)
    stock = the_video(
        server, outputs_of(server, server.request("/prompt", {"prompt": tiny(prompt, name, server, STOCK)}))
    )
    assert not editor.page.evaluate(_CONVERT, [samplers(prompt, STOCK)[0], 5])
    assert the_video(server, run_in_the_browser(editor, server, name)) == stock
    ours, theirs = (torch.load(server.base / "output" / f"{kinds[0]}.pt") for kinds in (SAMPLERS, STOCK))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    editor.open(workflow)
    assert not editor.page.evaluate(_CONVERT, [samplers(prompt, STOCK)[0].partition(":")[0], 20])
    assert the_video(server, run_in_the_browser(editor, server, name)) == (frames, *stock[1:])
