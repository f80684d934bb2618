"""A prompt as Make it long reads it: the types of its links, the values that they will have, and the edits so far."""

from collections.abc import Iterator, Mapping
from typing import Any

from sparsp_core import prompt

Socket = tuple[str, str]  # a node's id, and the name of one of its inputs
_FRAME_COUNTS = {"ImageFromBatch": "length", "RepeatImageBatch": "amount", "EmptyImage": "batch_size"}
_MOST_READS = 20_000  # of inputs, since a few maths nodes that feed each other twice make very many
_CARRY_FRAMES = ("image", "images", "input", "samples", "latent_image", "pixels")


class UnknownValueError(Exception):
    """A value is known only once the workflow runs, such as the length of a loaded video."""


def graph_of(node: str) -> str:
    """The path of the subgraph that a node is in."""
    return node.rpartition(":")[0]


class Workflow:
    """The nodes that a prompt's outputs need. `edits` are calls of the methods of `Editor` in web/lengthen.js."""

    def __init__(self, graph: prompt.Graph, classes: Mapping[str, Any]) -> None:
        outputs = [
            key for key, node in graph.items() if getattr(classes.get(node.get("class_type", "")), "OUTPUT_NODE", 0)
        ]
        self.nodes, self._graph, self._classes = prompt.upstream(graph, outputs), graph, classes
        self._sources = {key: set(prompt.sources(node)) for key, node in self.nodes.items()}
        self.edits: list[list[Any]] = []
        self.notes: list[str] = []
        self._reads = 0
        self.widgets_read: list[Socket] = []

    def kind(self, node: str) -> str:
        return str(self.nodes[node]["class_type"])

    def name(self, node: str) -> str:
        return f'"{prompt.title(self._graph[node])}" ({node})'

    def inputs(self, node: str) -> dict[str, Any]:
        return self.nodes[node]["inputs"]

    def source(self, node: str, name: str) -> str | None:
        link: Any = self.inputs(node).get(name)
        return link[0] if prompt.is_link(link) and link[0] in self.nodes else None

    def before(self, node: str) -> set[str]:
        return set(prompt.upstream(self.nodes, [node])) - {node}

    def after(self, node: str) -> list[str]:
        found = [node]
        for each in found:
            found += [other for other in self.readers(each) if other not in found]
        return found[1:]

    def readers(self, node: str) -> list[str]:
        return [other for other, sources in self._sources.items() if node in sources]

    def latent_sources(self, node: str) -> Iterator[str]:
        """Yields the nodes that a node's LATENT inputs come from."""
        for name, link in self.inputs(node).items():
            source = self.source(node, name)
            if source and (kind := self._classes.get(self.kind(source))) and kind.RETURN_TYPES[link[1]] == "LATENT":
                yield source

    def options(self, node: str, name: str) -> Mapping[str, Any]:
        """A widget's `min`, `max` and `step`, as far as it has them."""
        declared = self._classes[self.kind(node)].INPUT_TYPES() if self.kind(node) in self._classes else {}
        _, *options = (declared.get("required", {}) | declared.get("optional", {})).get(name, [None])
        return options[0] if options else {}

    def value(self, node: str, name: str) -> Any:
        """The value that an input will have. The widgets that it depends on are added to `widgets_read`."""
        self._reads += 1
        if name not in self.inputs(node) or self._reads > _MOST_READS:
            raise UnknownValueError
        if not (source := self.source(node, name)):
            self.widgets_read.append((node, name))
            return self.inputs(node)[name]
        kind, slot = self.kind(source), self.inputs(node)[name][1]
        if kind.startswith("Primitive"):
            return self.value(source, "value")
        if kind == "ComfySwitchNode":
            return self.value(source, "on_true" if self.value(source, "switch") else "on_false")
        if kind == "ComfyMathExpression":
            values = {key[7:]: self.value(source, key) for key in self.inputs(source) if key.startswith("values.")}
            try:
                return self._classes[kind].execute(self.value(source, "expression"), values).args[slot]
            except Exception as error:  # whatever a stranger's expression raises
                raise UnknownValueError from error
        if kind == "GetImageSize" and slot == 2:
            return self._frames(source)
        names = getattr(self._classes.get(kind), "RETURN_NAMES", None)
        if names and kind == "WanCameraEmbedding":  # it hands its inputs on
            return self.value(source, names[slot])
        raise UnknownValueError

    def _frames(self, node: str) -> Any:
        if counted := _FRAME_COUNTS.get(self.kind(node)):
            return self.value(node, counted)
        if source := next(filter(None, (self.source(node, name) for name in _CARRY_FRAMES)), None):
            return self._frames(source)
        raise UnknownValueError

    def known(self, node: str, name: str) -> Any:
        try:
            return self.value(node, name)
        except UnknownValueError:
            return None

    def widgets_behind(self, node: str, name: str) -> list[Socket]:
        self.widgets_read = []
        self.known(node, name)
        return list(dict.fromkeys(self.widgets_read))

    def add(self, kind: str, beside: str, **copied: Socket) -> str:
        """Adds a node beside another. Its inputs are `copied` from other nodes, where those have them."""
        self.edits.append(["add", key := f"new{len(self.edits)}", kind, beside])
        self.copy(key, **copied)
        return key

    def copy(self, node: str, **copied: Socket) -> None:
        self.edits += [
            ["copy", node, name, *source] for name, source in copied.items() if source[1] in self.inputs(source[0])
        ]

    def edit(self, *call: Any) -> None:
        self.edits.append(list(call))
