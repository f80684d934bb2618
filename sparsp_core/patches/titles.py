"""Names a patch by the title of the node that made it. A patch does not say, so the nodes' code is searched for it."""

import functools
import inspect
import sys
import types
from collections.abc import Iterable
from typing import Any

from sparsp_core import prompt
from sparsp_core.comfy_compat import current_node, running_server
from sparsp_core.patches import origin
from sparsp_core.patches.reach import Reach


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


@functools.cache
def _code_of(kind: type) -> set[types.CodeType]:
    """The code that a node's class can get to, in its own module and in any pack's."""
    own = origin.globals_of(kind)
    things = [
        thing for thing, _ in Reach([kind], enters=lambda names: names is own or not origin.is_stock(names)).things
    ]
    named = (
        function for thing in things if isinstance(thing, type | types.FunctionType) for function in functions(thing)
    )
    return {thing for thing in things if isinstance(thing, types.CodeType)} | {function.__code__ for function in named}


def running_graph() -> prompt.Graph:
    running = server.prompt_queue.get_current_queue_volatile()[0] if (server := running_server()) else []
    return running[0][2] if running else {}


def _upstream(graph: prompt.Graph) -> list[Any]:
    """The nodes that the current node depends on, with their titles."""
    return [graph[key] for key in prompt.upstream(graph, [current_node()] if current_node() in graph else graph)]


def titled(patches: Iterable[Any]) -> str:
    """Returns the titles of the patches' nodes, in quotes. A patch whose node is not found has its name in the code."""
    nodes: Any = sys.modules.get("nodes")  # the doctor's command runs without them, and so without a graph
    found = set()
    graph = [node for node in _upstream(running_graph()) if node["class_type"] in nodes.NODE_CLASS_MAPPINGS]
    for patch in {name(patch): patch for patch in patches}.values():
        codes = {function.__code__ for function in functions(patch)}
        makers = [node for node in graph if codes & _code_of(nodes.NODE_CLASS_MAPPINGS[node["class_type"]])]
        for node in makers:
            usual = nodes.NODE_DISPLAY_NAME_MAPPINGS.get(node["class_type"], node["class_type"])
            found.add(f'"{node.get("_meta", {}).get("title") or usual}"')
        if not makers:
            found.add(name(patch))
    return ", ".join(sorted(found))
