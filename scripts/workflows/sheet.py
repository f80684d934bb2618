"""A workflow for the editor: its nodes in groups, and a note that says what to do."""

import re
from collections.abc import Mapping
from typing import Any

from scripts.workflows import layout
from sparsp_core.prompt import SAMPLERS
from testkit.graph import Graph, Output, inputs_of

_SAMPLER_WIDTH, _NOTE_SIZE = 440, [296, 420]
_EXTRA_HEIGHT = {
    "LoadImage": 270,
    "LoadVideo": 290,
    "LoadAudio": 90,
    "SaveVideo": 200,
    "MiniMaxH3ReferenceToVideo": 100,
}
_EXTRA_HEIGHT |= dict.fromkeys(SAMPLERS, 340)
_SHORT_LABELS = {"AUDIO_ENCODER_OUTPUT": "speech"}  # by type; the editor widens a node to fit its sockets' names
_UPLOADS = {"LoadImage": "an image", "LoadVideo": "a video", "LoadAudio": "a recording"}


class Sheet(Graph):
    """`downloads` maps a model's file name to its folder and address. `note` opens the note, whose steps follow."""

    def __init__(self, info: Mapping[str, Any], name: str, downloads: Mapping[str, tuple[str, str]]) -> None:
        super().__init__(info)
        self.name, self.note, self._downloads = name, "", downloads
        self.folding, self._folded = False, set[str]()  # nodes that are added while it is set show only their titles
        self._groups: dict[str, list[str]] = {}

    def group(self, title: str) -> None:
        self._current = self._groups.setdefault(title, [])

    def add(self, kind: str, title: str = "", /, **given: Any) -> Output:
        output = super().add(kind, title, **given)
        self._current.append(output.node)
        self._folded |= {output.node} if self.folding else set()
        return output

    def _box(self, key: str) -> layout.Box:
        kind, given = self.nodes[key]["class_type"], self.nodes[key]["inputs"]
        info, values, height = self.info[kind], [], _EXTRA_HEIGHT.get(kind, 0)
        sockets: list[dict[str, Any]] = []
        for entry in inputs_of(info):
            if entry.kind == "COMFY_AUTOGROW_V3":
                continue
            if not entry.is_widget:
                sockets.append({"name": entry.name, "type": entry.kind, "link": None})
                continue
            if linked := isinstance(given[entry.name], list):
                sockets.append({"name": entry.name, "type": entry.kind, "widget": {"name": entry.name}, "link": None})
            values.append(entry.default if linked else given[entry.name])
            values += ["fixed"] * bool(entry.options.get("control_after_generate"))
            height += 70 * bool(entry.options.get("multiline"))
        for name in given if kind == "MiniMaxH3ReferenceToVideo" else ():  # its groups of sockets grow
            sockets += [{"name": name, "label": name.partition(".")[2], "type": "IMAGE", "link": None}] * ("." in name)
        outputs = [
            {"name": name, "type": type_, "links": []}
            for name, type_ in zip(info["output_name"], info["output"], strict=True)
        ]
        for socket in (*sockets, *outputs):
            socket |= {"label": _SHORT_LABELS[socket["type"]]} if socket["type"] in _SHORT_LABELS else {}
        files = [value for value in values if value in self._downloads]
        models = [
            {"name": file, "directory": self._downloads[file][0], "url": self._downloads[file][1]} for file in files
        ]
        height += 14 + 20 * max(sum("widget" not in socket for socket in sockets), len(outputs)) + 24 * len(values)
        node = {
            "id": int(key),
            "type": kind,
            "title": self.nodes[key]["_meta"]["title"],
            "size": [_SAMPLER_WIDTH if kind in SAMPLERS else layout.WIDTH, height],
            "flags": {},
            "order": int(key),
            "mode": 0,
            "inputs": sockets,
            "outputs": outputs,
            "properties": {"Node name for S&R": kind, **({"models": models} if models else {})},
            "widgets_values": values,
        }
        if key in self._folded:
            return layout.Box(node | {"flags": {"collapsed": True}, "size": [layout.WIDTH, 30]}, layout.FOLDED)
        marks = (kind.startswith("SparSP") or "Loader" in kind) + bool(info.get("experimental"))
        badges = (8, 36, 48)[marks]
        return layout.Box(node, layout.TITLE + height + 4 * len(values) + badges)

    def _link(self, nodes: dict[str, dict[str, Any]]) -> list[list[Any]]:
        links: list[list[Any]] = []
        for key, node in nodes.items():
            for slot, socket in enumerate(node["inputs"]):
                if source := self.nodes[key]["inputs"].get(socket["name"]):
                    socket["link"] = len(links) + 1
                    nodes[source[0]]["outputs"][source[1]]["links"].append(socket["link"])
                    links.append([socket["link"], int(source[0]), source[1], int(key), slot, socket["type"]])
        return links

    def _decodes(self, node: dict[str, Any]) -> bool:
        return "vae" in self.nodes[str(node["id"])]["inputs"]

    def _steps(self, nodes: list[dict[str, Any]]) -> list[str]:
        def titles(wanted: Any) -> str:
            return ", ".join(f"**{node['title']}**" for node in nodes if wanted(node))

        def takes_a_prompt(node: dict[str, Any]) -> bool:
            return bool({"text", "prompt"} & self.nodes[str(node["id"])]["inputs"].keys())

        steps = ["Get the models that are listed below, and press R."] * any("models" in n["properties"] for n in nodes)
        steps += [f"Choose {_UPLOADS[n['type']]} in **{n['title']}**." for n in nodes if n["type"] in _UPLOADS]
        if written := titles(lambda node: takes_a_prompt(node) and "Negative" not in node["title"]):
            steps.append(f"Write your prompt in {written}.")
        if chosen := titles(lambda node: node["type"] == "SparSPToyPrompt"):
            steps.append(f"Choose what to draw in {chosen}.")
        saver = titles(lambda node: node["type"] == "SaveVideo")
        if sampler := titles(lambda node: node["type"] in SAMPLERS and self._decodes(node)):
            watch = f"A draft plays in {sampler} first, and then the video. After **Stop and keep**, Run goes on."
            sound = f" The video with its sound appears in {saver}." * bool(saver)
            return [*steps, f"Press **Run**. {watch}{sound}", "For another video, change the `seed`."]
        return [*steps, f"Press **Run**. The video appears in {saver}."]

    def for_editor(self) -> dict[str, Any]:
        """It has no id, so that the editor gives each copy its own."""
        boxes = {key: self._box(key) for key in self.nodes}
        nodes = {key: box.node for key, box in boxes.items()}
        links = self._link(nodes)
        steps = "\n".join(f"{number}. {step}" for number, step in enumerate(self._steps(list(nodes.values())), 1))
        summary, _, more = self.note.partition("\n\n")
        note = {"id": len(nodes) + 1, "type": "MarkdownNote", "title": "Start here", "size": _NOTE_SIZE, "flags": {}}
        note |= {"order": 0, "mode": 0, "properties": {}, "color": "#432", "bgcolor": "#653"}
        models = {model["name"]: model for node in nodes.values() for model in node["properties"].get("models", ())}
        files = "".join(f"\n- `models/{m['directory']}`: [{name}]({m['url']})" for name, m in models.items())
        summary = re.sub(
            r"\*\*(.+?)\*\*", r"[**\1**](#sparsp)", summary, count=1
        )  # by which sparsp.css enlarges the text
        note["widgets_values"] = [f"{summary}\n\n{steps}\n\n{more}\n{files}".strip()]
        groups = layout.place({title: [boxes[key] for key in keys] for title, keys in self._groups.items()}, note)
        return {
            "version": 0.4,
            "last_node_id": len(nodes) + 1,
            "last_link_id": len(links),
            "nodes": [*nodes.values(), note],
            "links": links,
            "groups": groups,
            "extra": {"ds": {"scale": 0.6, "offset": [150, 160]}},
        }
