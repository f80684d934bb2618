"""The routes that the editor needs. None serves a file; segments go through ComfyUI's own /view."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from aiohttp import web

from sparsp_core.prompt import SAMPLERS
from sparsp_core.ui import progress
from sparsp_core.ui.lengthen import convert
from sparsp_core.ui.progress import runs

_WITH_PANELS = (*SAMPLERS, "SparSPDoctor")
_CACHED = "Nothing has changed, so ComfyUI kept the last result. Change the seed for a new video."


def _addresses(item: Sequence[Any]) -> Iterator[dict[str, Any]]:
    """The nodes with a panel that an item of ComfyUI's queue needs, if it came from the editor."""
    _, prompt_id, prompt, extra_data, outputs, *_ = item
    workflow = progress.workflow_id(extra_data.get("extra_pnginfo"))
    for node in outputs if workflow else ():
        if prompt[node]["class_type"] in _WITH_PANELS:
            yield {"prompt_id": prompt_id, "node": node, "workflow": workflow}


def _ending(past: Mapping[str, Any], messages: Mapping[str, Any], node: str) -> dict[str, Any]:
    if node in messages.get("execution_cached", {}).get("nodes", ()):
        return {"phase": "done", "text": _CACHED, "videos": (past["outputs"].get(node) or {}).get("images", [])}
    if error := messages.get("execution_error"):
        culprit = past["prompt"][2].get(error["node_id"], {})
        title = (culprit.get("_meta") or {}).get("title") or error["node_type"]
        where = "" if error["node_id"] == node else f'In the node "{title}": '
        return {"phase": "refused", "text": where + error["exception_message"].strip()}
    return {"phase": "refused", "text": "The run ended before it reached this node."}


def latest_runs(queue: Any) -> list[dict[str, Any]]:
    """Returns each node's latest run. `queued` says that another prompt for the node has not reached it yet."""
    running, pending = queue.get_current_queue_volatile()
    history, runs = queue.get_history(max_items=progress.REMEMBERED), dict(progress.runs)
    found = {key: run.to_json() for key, run in runs.items()}
    for past in history.values():
        messages = dict((past.get("status") or {}).get("messages", ()))
        began = messages.get("execution_start", {}).get("timestamp", 0) / 1000
        for address in _addresses(past["prompt"]):
            run = runs.get(key := progress.key(address))
            if not run or (run.prompt_id != address["prompt_id"] and run.began < began):
                status = address | _ending(past, messages, address["node"])
                found[key] = {"status": status, "blocks": [], "drafts": [], "previews": {}}
    for address in (address for item in (*running, *pending) for address in _addresses(item)):
        if (entry := found.get(progress.key(address))) and entry["status"]["prompt_id"] != address["prompt_id"]:
            entry["queued"] = True
    return list(found.values())


async def _stop(request: web.Request) -> web.Response:
    try:
        body = await request.json()
        wanted = (body["prompt_id"], body["node"])
    except (ValueError, KeyError, TypeError):
        return web.json_response({"error": "Send JSON with prompt_id and node."}, status=400)
    if not any((run.prompt_id, run.state["node"]) == wanted and run.stop() for run in list(runs.values())):
        return web.json_response({"error": "That node is not sampling or decoding."}, status=404)
    return web.json_response({})


def add_routes(server: Any) -> None:
    async def list_runs(request: web.Request) -> web.Response:
        workflow = request.query.get("workflow")
        found = latest_runs(server.prompt_queue)
        return web.json_response([run for run in found if workflow in (None, run["status"]["workflow"])])

    server.routes.get("/sparsp/runs")(list_runs)
    server.routes.post("/sparsp/stop")(_stop)
    server.routes.post("/sparsp/long")(convert.route)
