"""Setting a workflow's inputs by name, from text as people and spreadsheets write it."""

import json
import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparsp_core.errors import InputError
from sparsp_core.prompt import Graph, is_link, title

Info = Mapping[str, Any]  # a server's /object_info
_WIDGETS = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
_BOOLEANS = ["false", "true", "off", "on", "no", "yes", "0", "1", "falsch", "wahr", "faux", "vrai"]
_ROUNDED_FROM = 1e11  # spreadsheets write such numbers with an exponent, and lose their last digits


def plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _declared(node: Mapping[str, Any], info: Info) -> dict[str, tuple[str, dict[str, Any]]]:
    """Returns the kind and options of each input that a node's class has, also of those in groups that grow."""

    def entries(groups: Mapping[str, Any]) -> dict[str, tuple[str, dict[str, Any]]]:
        found: dict[str, tuple[str, dict[str, Any]]] = {}
        for name, (kind, *rest) in (groups.get("required", {}) | groups.get("optional", {})).items():
            options = rest[0] if rest else {}
            if kind == "COMFY_AUTOGROW_V3":
                form = options["template"]
                names = form.get("names") or [f"{form['prefix']}{n}" for n in range(form["max"])]
                found |= {f"{name}.{each}": inner for each in names for inner in entries(form["input"]).values()}
            elif kind == "COMFY_DYNAMICCOMBO_V3":
                found[name] = "COMBO", {"options": [each["key"] for each in options["options"]]}
            else:
                found[name] = ("COMBO", options | {"options": kind}) if isinstance(kind, list) else (kind, options)
        return found

    return entries(info.get(node["class_type"], {}).get("input", {}))


@dataclass(frozen=True)
class Target:
    """A node's input. Its `kind` is as ComfyUI names types, or NUMBER or LINK where only its value tells."""

    node: str
    name: str
    label: str
    kind: str
    options: Mapping[str, Any]

    @property
    def takes_file(self) -> bool:
        return self.kind == "IMAGE" or any(key.endswith("upload") for key in self.options)

    def _number(self, text: str) -> int | float:
        word = re.sub(r"[\s_']", "", unicodedata.normalize("NFKC", text)).replace("\N{MINUS SIGN}", "-")
        if re.fullmatch(r"[+-]?(\d+|\d{1,3}([.,])\d{3}(\2\d{3})+)", word):  # one separator could be a decimal one
            return int(re.sub("[.,]", "", word))
        if not math.isfinite(value := float(word.replace(",", "."))):
            raise ValueError
        if self.kind != "FLOAT" and abs(value) >= _ROUNDED_FROM:
            raise InputError(
                f"{self.label} is {text.strip()}, which has lost digits, as a spreadsheet rounds long numbers. Format "
                "the column as text, and enter the number again."
            )
        if self.kind == "INT" and (not value.is_integer() or re.fullmatch(r"[+-]?\d{1,3}[.,]\d{3}", word)):
            raise InputError(f"{self.label} takes a whole number with no separator, not {text.strip()!r}.")
        return int(value) if self.kind == "INT" else value

    def parse(self, text: str) -> Any:
        """Returns the value that this text means. Any input but a text's also takes a link, as JSON."""
        try:
            if self.kind != "STRING" and re.fullmatch(r'\s*\[\s*"[^"]+"\s*,\s*\d+\s*\]\s*', text):
                return json.loads(text)
            if self.kind == "BOOLEAN":
                return _BOOLEANS.index(text.strip().lower()) % 2 == 1
            if self.kind in ("INT", "FLOAT", "NUMBER"):
                return self._number(text)
            if self.kind not in _WIDGETS:
                raise ValueError
        except InputError:
            raise
        except ValueError:
            kinds = {"BOOLEAN": "on or off"} | dict.fromkeys(("INT", "FLOAT", "NUMBER"), "a number")
            raise InputError(f"{self.label} takes {kinds.get(self.kind, 'a link, as JSON')}, not {text!r}.") from None
        choices = self.options.get("options", ()) if self.kind == "COMBO" else ()
        alike = [each for each in choices if plain(str(each).removesuffix(" [output]")) == plain(text)]
        return text if text in choices or len(alike) != 1 else alike[0]

    def check(self, value: Any) -> None:
        """Raises InputError for a value that ComfyUI would refuse."""
        if is_link(value):
            return
        if self.kind == "COMBO" and value not in (choices := self.options.get("options", [value])):
            listed = f"Choose one of: {', '.join(map(str, choices[:30]))}."
            advice = "No such file is here, or on the server." if self.takes_file else listed
            raise InputError(f"{self.label} cannot be {value!r}. {advice}")
        least, most = self.options.get("min", -math.inf), self.options.get("max", math.inf)
        if self.kind in ("INT", "FLOAT") and not least <= value <= most:
            raise InputError(f"{self.label} is {value}. Set it between {least} and {most}.")

    def set(self, graph: Graph, value: Any) -> None:
        graph[self.node]["inputs"][self.name] = value

    def set_file(self, graph: Graph, name: str) -> None:
        """Gives the input an uploaded file. A socket gets a loader of its own for it."""
        if self.kind in ("IMAGE", "LINK"):
            graph[key := f"{self.node}_{self.name}".replace(".", "_")] = {
                "class_type": "LoadImage",
                "inputs": {"image": name},
            }
        self.set(graph, [key, 0] if self.kind in ("IMAGE", "LINK") else name)


def _nodes_called(graph: Graph, name: str) -> list[str]:
    return (
        [key for key in graph if key == name.strip()]
        or [key for key, node in graph.items() if plain(title(node)) == plain(name)]
        or [key for key, node in graph.items() if plain(str(node["class_type"])) == plain(name)]
    )


def target_of(graph: Graph, key: str, wanted: str, info: Info) -> Target:
    node, declared = graph[key], _declared(graph[key], info)
    names = list(dict.fromkeys([*node["inputs"], *declared]))
    if not (name := next((each for each in names if plain(each) == plain(wanted)), None)):
        raise InputError(f"{title(node)} has no input {wanted.strip()!r}. It has: {', '.join(names)}.")
    now = node["inputs"].get(name)
    seen = {bool: "BOOLEAN", int: "NUMBER", float: "NUMBER", str: "STRING"}.get(type(now), "LINK")
    kind, options = declared.get(name, (seen, {}))
    known = kind in _WIDGETS or seen == "LINK"
    return Target(key, name, f"{title(node)}.{name}", kind if known else seen, options)


def locate(graph: Graph, text: str, info: Info) -> Target:
    """Finds the input that NODE.INPUT names. Either part may have dots of its own."""
    splits = [(text[: dot.start()], text[dot.end() :]) for dot in re.finditer(r"\.", text)][::-1]
    if not splits:
        raise InputError(f"{text!r} is not of the form NODE.INPUT, where NODE is a title or an id.")
    name, wanted = next((each for each in splits if _nodes_called(graph, each[0])), splits[0])
    if len(ids := _nodes_called(graph, name)) != 1:
        listed = ", ".join(f"{key} ({title(graph[key])})" for key in ids or graph)
        raise InputError(f"{len(ids) or 'No'} nodes are called {name.strip()!r}. Use one of these ids: {listed}.")
    return target_of(graph, ids[0], wanted, info)


def split(graph: Graph, assignment: str, info: Info) -> tuple[Target, str]:
    name, equals, value = assignment.partition("=")
    if not equals or "." not in name:
        raise InputError(f"{assignment!r} is not of the form NODE.INPUT=VALUE, where NODE is a title or an id.")
    return locate(graph, name, info), value


def assign(graph: Graph, assignment: str, info: Info | None = None) -> None:
    """Sets an input from NODE.INPUT=VALUE. A value takes the place of a link."""
    target, text = split(graph, assignment, info or {})
    on_server = text.strip() in target.options.get("options", ())
    if target.takes_file and not on_server and Path(text.strip()).expanduser().is_file():
        raise InputError(
            f"{text.strip()} is a file here, which the server does not have. Use --upload in place of --set."
        )
    target.set(graph, target.parse(text))
