"""The routes that the player needs. None serves a file; segments go through ComfyUI's own /view."""

from typing import Any

from aiohttp import web

from sparsp_core.host.ui.live import runs
from sparsp_core.host.ui.outcomes import latest_runs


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
