"""The switch: rewrites a prompt that asks for it in `extra_data`, so that its video nodes run on the pool."""

import copy
import dataclasses
import json
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from aiohttp import web

from sparsp_core import limits, prompt
from sparsp_core.errors import InputError
from sparsp_core.pool.settings import PoolSettings

NODE = "SparSPAuto"
_PREFIX = "sparsp-"  # of the ids of added nodes
_OUTPUTS = {"model": 0, "vae": 1}  # the added node's, by the input that they come from
_DEFAULTS = {name: value for name, value in dataclasses.asdict(PoolSettings()).items() if name != "without"}
_TAKE_A_POOL = ("SparSPModel", "SparSPVAEDecode", "SparSPDoctor", "SparSPExport", *prompt.SAMPLERS)


class Rewritten(dict[str, Any]):
    """A rewritten prompt that is saved as it was sent. ComfyUI runs a prompt by its keys, and JSON reads `items`."""

    def __init__(self, nodes: prompt.Graph, originals: prompt.Graph) -> None:
        super().__init__(nodes)
        self._originals = originals

    def items(self) -> Any:
        return {key: self._originals.get(key, self[key]) for key in self if not key.startswith(_PREFIX)}.items()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rewritten":
        return Rewritten(copy.deepcopy(dict(self), memo), copy.deepcopy(self._originals, memo))


def _typed(name: str, value: Any) -> Any:
    if name not in _DEFAULTS:
        raise InputError(f"There is no setting {name!r}. SparSP Pool has: {', '.join(_DEFAULTS)}.")
    try:
        read = json.loads(str(value).lower()) if name in ("stages", "idle_minutes", "trace") else str(value).strip()
        if isinstance(read, str) == isinstance(_DEFAULTS[name], str):
            return (float if name == "idle_minutes" else type(_DEFAULTS[name]))(read)
    except (ValueError, TypeError, OverflowError):
        pass
    raise InputError(f"{name} is {value!r}. Set it to something like {json.dumps(_DEFAULTS[name])}.")


def pool_inputs(request: Any) -> dict[str, Any] | None:
    """Returns SparSP Pool's inputs for a POST /prompt that has the switch on, or None. Raises for a wrong setting."""
    extra_data = request.get("extra_data") if isinstance(request, dict) else None
    if (asked := extra_data.get("sparsp") if isinstance(extra_data, dict) else None) is None:
        return None
    if not isinstance(asked, dict) or asked.keys() - {"auto", "pool"} or not isinstance(asked.get("pool") or {}, dict):
        raise InputError('extra_data.sparsp must be like {"auto": true, "pool": {"devices": "0,1"}}.')
    if not asked.get("auto"):
        return None
    inputs = _DEFAULTS | {name: _typed(name, value) for name, value in (asked.get("pool") or {}).items()}
    settings = PoolSettings(**inputs)
    limits.at_most("stages", settings.stages, limits.WORKERS, "Set it to 0 to let the planner choose.")
    limits.at_most("idle_minutes", settings.idle_minutes, limits.IDLE_MINUTES, "Lower it.")
    return inputs


def _pooled_inputs(kind: str, node: Mapping[str, Any], classes: Mapping[str, Any]) -> dict[str, str]:
    """A node's inputs that are to run on the pool, as "model" or "vae": those of samplers, guiders and decoders."""
    given = {
        name: str(classes[source].RETURN_TYPES[slot])
        for name, (source, slot) in node.items()
        if source in classes and isinstance(slot, int) and 0 <= slot < len(classes[source].RETURN_TYPES)
    }
    made = set(map(str, classes[kind].RETURN_TYPES))
    encodes = "CONDITIONING" in made and "sampl" not in kind.lower()  # its result must stay in ComfyUI's cache
    wanted = {"MODEL"} if made & {"GUIDER", "LATENT", "IMAGE", "VIDEO"} and not encodes else set()
    wanted |= {"VAE"} if "LATENT" in given.values() and made & {"IMAGE", "VIDEO"} and not encodes else set()
    return {name: socket.lower() for name, socket in given.items() if socket in wanted}


def rewritten(graph: prompt.Graph, pool: dict[str, Any], classes: Mapping[str, Any]) -> prompt.Graph:
    """Puts a node before each sampler's MODEL and each decoder's VAE, and gives the pack's own nodes the pool."""
    if any(key.startswith(_PREFIX) for key in graph):
        return graph
    nodes, originals, pool_link = dict(graph), prompt.Graph(), [f"{_PREFIX}pool", 0]
    for key, node in graph.items():
        kind, inputs, changes = node.get("class_type", ""), node.get("inputs", {}), {}
        if kind in _TAKE_A_POOL:
            upstream = (each["class_type"] for each in prompt.upstream(graph, prompt.sources(node)).values())
            changes = {} if "SparSPPool" in upstream else {"pool": pool_link}
        elif kind in classes:
            links = {name: value for name, value in inputs.items() if prompt.is_link(value) and value[0] in graph}
            sources = {name: (graph[source].get("class_type"), slot) for name, (source, slot) in links.items()}
            for name, socket in _pooled_inputs(kind, sources, classes).items():
                added = f"{_PREFIX}{links[name][0]}-{links[name][1]}".replace(":", "_")
                nodes[added] = {"class_type": NODE, "inputs": {socket: links[name], "pool": pool_link}}
                changes[name] = [added, _OUTPUTS[socket]]
        if changes:
            nodes[key], originals[key] = node | {"inputs": inputs | changes}, node
    nodes[f"{_PREFIX}pool"] = {"class_type": "SparSPPool", "inputs": pool, "_meta": {"title": "SparSP's settings"}}
    return Rewritten(nodes, originals) if originals else graph


@web.middleware
async def _refuse_wrong_settings(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
    """Answers as ComfyUI does for an invalid prompt. If a prompt handler raised, ComfyUI would run without the pool."""
    if request.method == "POST" and request.path in ("/prompt", "/api/prompt"):
        try:
            pool_inputs(await request.json())
        except InputError as error:
            refusal = {"type": "sparsp_settings", "message": "A SparSP setting is wrong.", "details": str(error)}
            return web.json_response({"error": refusal | {"extra_info": {}}, "node_errors": {}}, status=400)
    return await handler(request)


def add_to(server: Any) -> None:
    def rewrite(request: Any) -> Any:
        if (pool := pool_inputs(request)) and isinstance(request.get("prompt"), dict):
            request["prompt"] = rewritten(request["prompt"], pool, sys.modules["nodes"].NODE_CLASS_MAPPINGS)
        return request

    def go_last(request: Any) -> Any:
        """Other packs' handlers must see the prompt as it was sent, and some of those packs load after this one."""
        server.on_prompt_handlers[:] = [*(each for each in server.on_prompt_handlers if each is not rewrite), rewrite]
        return request

    server.add_on_prompt_handler(go_last)
    server.app.middlewares.append(_refuse_wrong_settings)
