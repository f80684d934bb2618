"""Names a patch by the title of the node that made it. A patch does not say, so the nodes' code is searched for it."""

import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sparsp_core.host.ui.live import current_node

_DEPTH = 4  # calls between a node and the code of its patch


def _bare(thing: Any) -> Any:
    while isinstance(thing, functools.partial | types.MethodType | classmethod | staticmethod):
        thing = thing.func if isinstance(thing, functools.partial) else thing.__func__
    return thing


def name(patch: Any) -> str:
    patch = _bare(patch)
    return str(getattr(patch, "__qualname__", type(patch).__name__)).split(".<locals>")[0]


def functions(thing: Any) -> list[types.FunctionType]:
    if isinstance(thing := _bare(thing), types.FunctionType):
        return [inspect.unwrap(thing)] if isinstance(inspect.unwrap(thing), types.FunctionType) else []
    members = vars(thing if isinstance(thing, type) else type(thing)).values()
    return [member for member in map(_bare, members) if isinstance(member, types.FunctionType)]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


@functools.cache
def _reach(kind: type) -> set[types.CodeType]:
    """The code that a node's class can get to through its globals."""
    found: set[types.CodeType] = set()
    unseen = functions(kind)
    for _ in range(_DEPTH):
        used = []
        for function in unseen:
            for code in set(_nested(function.__code__)) - found:
                found.add(code)
                used += [function.__globals__.get(word) for word in code.co_names]
        unseen = [f for thing in used if isinstance(thing, type | types.FunctionType) for f in functions(thing)]
    return found


def running_graph() -> Mapping[str, Any]:
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    running = server.prompt_queue.get_current_queue_volatile()[0] if server else []
    return running[0][2] if running else {}


def _upstream(graph: Mapping[str, Any]) -> list[Any]:
    found, unseen = {}, [current_node()] if current_node() in graph else list(graph)
    while unseen:
        if (number := unseen.pop()) in graph and number not in found:
            found[number] = graph[number]
            links = [value for value in graph[number]["inputs"].values() if isinstance(value, list) and value]
            unseen += [link[0] for link in links if isinstance(link[0], str)]
    return list(found.values())


def titled(patches: Iterable[Any]) -> str:
    """The titles in quotes. A patch whose node is not found is given by its name in the code."""
    nodes: Any = sys.modules.get("nodes")  # the doctor's command runs without them, and so without a graph
    found = set()
    graph = [node for node in _upstream(running_graph()) if node["class_type"] in nodes.NODE_CLASS_MAPPINGS]
    for patch in {name(patch): patch for patch in patches}.values():
        codes = {function.__code__ for function in functions(patch)}
        makers = [node for node in graph if codes & _reach(nodes.NODE_CLASS_MAPPINGS[node["class_type"]])]
        for node in makers:
            usual = nodes.NODE_DISPLAY_NAME_MAPPINGS.get(node["class_type"], node["class_type"])
            found.add(f'"{node.get("_meta", {}).get("title") or usual}"')
        if not makers:
            found.add(name(patch))
    return ", ".join(sorted(found))
