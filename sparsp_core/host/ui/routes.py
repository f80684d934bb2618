"""The two routes that the player needs. Neither serves a file; segments go through ComfyUI's own /view."""

from typing import Any

from aiohttp import web

from sparsp_core.host.ui.live import runs


async def _list_runs(request: web.Request) -> web.Response:
    return web.json_response(
        [
            {"status": run.state, "blocks": list(run.blocks), "previews": dict(run.previews)}
            for run in list(runs.values())
        ]
    )


async def _stop(request: web.Request) -> web.Response:
    try:
        body = await request.json()
        run, prompt_id = runs.get(body["node"]), body["prompt_id"]
    except (ValueError, KeyError, TypeError):
        return web.json_response({"error": "Send JSON with prompt_id and node."}, status=400)
    if not run or run.state["prompt_id"] != prompt_id or not run.stop():
        return web.json_response({"error": "That node is not sampling."}, status=404)
    return web.json_response({})


def add_routes(server: Any) -> None:
    server.routes.get("/sparsp/runs")(_list_runs)
    server.routes.post("/sparsp/stop")(_stop)
