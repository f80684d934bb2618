"""A workflow laid out for the editor: a note, then one column for each group of nodes."""

import uuid
from collections.abc import Mapping
from typing import Any

from scripts.graph import Graph, Output, inputs_of

_GAP, _TITLE, _ROW = 20, 30, 27
_WIDTH, _SAMPLER_WIDTH, _NOTE_HEIGHT = 360, 460, 200
_EXTRA_HEIGHT = {"SparSPSampler": 400, "LoadImage": 260, "LoadVideo": 260, "SaveVideo": 240}


class Sheet(Graph):
    """`downloads` maps a model's file name to its folder and address."""

    def __init__(self, info: Mapping[str, Any], name: str, downloads: Mapping[str, tuple[str, str]]) -> None:
        super().__init__(info)
        self.name, self.note, self._downloads = name, "", downloads
        self._groups: dict[str, list[str]] = {}

    def group(self, title: str) -> None:
        self._current = self._groups.setdefault(title, [])

    def add(self, kind: str, title: str = "", /, **given: Any) -> Output:
        output = super().add(kind, title, **given)
        self._current.append(output.node)
        return output

    def _node(self, key: str) -> dict[str, Any]:
        kind, given = self.nodes[key]["class_type"], self.nodes[key]["inputs"]
        info, values, sockets, height = self.info[kind], [], [], _EXTRA_HEIGHT.get(kind, 0)
        for entry in inputs_of(info):
            if not entry.is_widget:
                sockets.append({"name": entry.name, "type": entry.kind, "link": None})
                continue
            values.append(given[entry.name])
            values += ["fixed"] * bool(entry.options.get("control_after_generate"))
            height += 70 * bool(entry.options.get("multiline"))
        outputs = [
            {"name": name, "type": type_, "links": []}
            for name, type_ in zip(info["output_name"], info["output"], strict=True)
        ]
        files = [value for value in values if value in self._downloads]
        models = [
            {"name": file, "directory": self._downloads[file][0], "url": self._downloads[file][1]} for file in files
        ]
        height += 14 + 20 * max(len(sockets), len(outputs)) + _ROW * len(values)
        return {
            "id": int(key),
            "type": kind,
            "title": self.nodes[key]["_meta"]["title"],
            "size": [_SAMPLER_WIDTH if kind == "SparSPSampler" else _WIDTH, height],
            "flags": {},
            "order": int(key),
            "mode": 0,
            "inputs": sockets,
            "outputs": outputs,
            "properties": {"Node name for S&R": kind, **({"models": models} if models else {})},
            "widgets_values": values,
        }

    def _link(self, nodes: dict[str, dict[str, Any]]) -> list[list[Any]]:
        links: list[list[Any]] = []
        for key, node in nodes.items():
            for slot, socket in enumerate(node["inputs"]):
                if source := self.nodes[key]["inputs"].get(socket["name"]):
                    socket["link"] = len(links) + 1
                    nodes[source[0]]["outputs"][source[1]]["links"].append(socket["link"])
                    links.append([socket["link"], int(source[0]), source[1], int(key), slot, socket["type"]])
        return links

    def for_editor(self) -> dict[str, Any]:
        nodes, left = {key: self._node(key) for key in self.nodes}, _WIDTH + 3 * _GAP
        groups: list[dict[str, Any]] = []
        for title, keys in self._groups.items():
            x, y = (0, _NOTE_HEIGHT + 2 * _TITLE) if title == "Devices" else (left, 0)  # that one goes under the note
            top, width = y + 2 * _TITLE + _GAP, max(nodes[key]["size"][0] for key in keys) + 2 * _GAP
            for key in keys:
                nodes[key]["pos"] = [x + _GAP, top]
                top += nodes[key]["size"][1] + _TITLE + _GAP
            groups.append(
                {"id": len(groups) + 1, "title": title, "bounding": [x, y, width, top - y - _TITLE], "color": "#3f789e"}
            )
            left = max(left, x + width + _GAP)
        links = self._link(nodes)
        note = {
            "id": len(nodes) + 1,
            "type": "MarkdownNote",
            "title": "Read me",
            "pos": [0, _TITLE],
            "size": [_WIDTH + 2 * _GAP, _NOTE_HEIGHT],
        }
        note |= {"flags": {}, "order": 0, "mode": 0, "properties": {}, "widgets_values": [self.note]}
        return {
            "id": str(uuid.uuid5(uuid.NAMESPACE_URL, f"sparsp:{self.name}")),
            "version": 0.4,
            "last_node_id": len(nodes) + 1,
            "last_link_id": len(links),
            "nodes": [*nodes.values(), note],
            "links": links,
            "groups": groups,
            "extra": {"ds": {"scale": round(min(0.8, 1200 / left), 2), "offset": [130, 220]}},
        }
