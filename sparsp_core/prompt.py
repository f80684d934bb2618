"""Reading a prompt: a workflow in ComfyUI's API format."""

from collections.abc import Iterable, Mapping
from typing import Any

Graph = dict[str, dict[str, Any]]
SAMPLERS = ("SparSPSampler", "SparSPSamplerCustom", "SparSPSamplerCustomAdvanced")


def title(node: Mapping[str, Any]) -> str:
    return str((node.get("_meta") or {}).get("title") or node.get("class_type"))


def without_cache_keys(graph: Graph) -> Graph:
    """Strips the nodes' cache keys from a prompt that has run, since ComfyUI would take them for current ones."""
    return {key: {name: value for name, value in graph[key].items() if name != "is_changed"} for key in graph}


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def sources(node: Mapping[str, Any]) -> list[str]:
    """Returns the ids of the nodes that are linked to a node's inputs."""
    return [str(value[0]) for value in node["inputs"].values() if is_link(value)]


def upstream(graph: Graph, ids: Iterable[str]) -> Graph:
    """Returns these nodes and all that they depend on, with nothing but their classes and inputs."""
    needed, unseen = Graph(), list(ids)
    while unseen:
        if (key := unseen.pop()) not in needed and key in graph:
            needed[key] = {"class_type": graph[key].get("class_type"), "inputs": graph[key].get("inputs", {})}
            unseen += sources(needed[key])
    return needed


def refusal(answer: Mapping[str, Any], graph: Graph) -> str:
    """Why ComfyUI refused a prompt, from its answer to POST /prompt."""
    error = answer.get("error", {})
    lines = [f"{error['message']} {error.get('details', '')}".strip()] if isinstance(error, dict) and error else []
    for key, found in answer.get("node_errors", {}).items():
        name = title(graph.get(key, found))
        lines += [f"  {name} ({key}): {e['message']}: {e['details']}" for e in found["errors"]]
    return "\n".join(lines) or str(answer)
