"""The routes that list, resume and discard unfinished jobs."""

import asyncio
import contextlib
import copy
import json
import uuid
from pathlib import Path
from typing import Any

import av
import folder_paths
from aiohttp import web

from sparsp_core import files, prompt
from sparsp_core.storage import jobs
from sparsp_core.ui import delivery
from sparsp_core.ui.output import entry, journal_root
from sparsp_core.video import mp4


def _refused(kind: type[web.HTTPError], text: str, **more: Any) -> web.HTTPError:
    return kind(text=json.dumps({"error": text, **more}), content_type="application/json")


def _videos(job: jobs.StoredJob) -> list[dict[str, str]]:
    """What a crash left of a job's videos, joined in the temp folder."""
    found, folder = [], Path(folder_paths.get_temp_directory(), "sparsp_unfinished")
    for batch, segments in job.segments().items():
        with contextlib.suppress(OSError, av.FFmpegError):
            if not (path := folder / f"{job.id}_{batch}_{segments[-1].stat().st_mtime_ns}.mp4").exists():
                files.make_private(folder)
                mp4.join(segments, path, job.record.fps or 16, {})
            found.append(entry(path, "temp"))
    return found


class _WithBody:
    """A request with another JSON body."""

    def __init__(self, request: web.Request, body: dict[str, Any]) -> None:
        self._request, self._body = request, body

    async def json(self) -> dict[str, Any]:
        return self._body

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)


class JobRoutes:
    def __init__(self, server: Any) -> None:
        self._server, self._queue = server, server.prompt_queue
        server.routes.get("/sparsp/jobs")(self._list)
        server.routes.post("/sparsp/jobs/resume")(self._resume)
        server.routes.post("/sparsp/jobs/discard")(self._discard)

    def _is_queued(self, job: jobs.StoredJob) -> bool:
        running, pending = self._queue.get_current_queue_volatile()
        return any(job.is_part_of(item[2]) for item in (*running, *pending))

    def _listing(self) -> list[dict[str, Any]]:
        delivery.settle(self._queue)
        found = [(job, self._is_queued(job)) for job in jobs.listed(journal_root())]
        return [job.to_json() | {"queued": queued, "videos": [] if queued else _videos(job)} for job, queued in found]

    async def _list(self, _: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(self._listing))

    async def _named(self, request: web.Request) -> tuple[jobs.StoredJob, dict[str, Any]]:
        try:
            wanted = (body := await request.json())["id"].strip().lower()
        except (ValueError, KeyError, TypeError, AttributeError):
            raise _refused(web.HTTPBadRequest, "Send JSON with the job's id.") from None
        if not (job := next((job for job in jobs.listed(journal_root()) if job.id == wanted), None)):
            raise _refused(web.HTTPNotFound, "There is no such job. It has been finished or discarded.")
        return job, body

    async def _resume(self, request: web.Request) -> web.Response:
        import execution

        job, body = await self._named(request)
        record, graph = job.record, job.record.prompt
        if not graph:
            raise _refused(web.HTTPConflict, "This job has no stored prompt. Queue its workflow with the same seed.")
        if any(item[2] == graph for items in self._queue.get_current_queue_volatile() for item in items):
            raise _refused(web.HTTPConflict, "This job is already in the queue.")
        # Ahead of ComfyUI's own check, after which the valid outputs would run alone.
        *_, errors = await execution.validate_prompt(str(uuid.uuid4()), copy.deepcopy(graph), record.outputs)
        if errors:
            text = f"The job cannot be resumed yet.\n{prompt.refusal({'node_errors': errors}, graph)}"
            raise _refused(web.HTTPBadRequest, text, node_errors=errors)
        extra_data = body["extra_data"] if isinstance(body.get("extra_data"), dict) else {}
        extra_data |= {"extra_pnginfo": record.extra_pnginfo} if record.extra_pnginfo else {}
        asked: dict[str, Any] = {key: body[key] for key in ("client_id", "prompt_id") if key in body}
        asked |= {"prompt": graph, "partial_execution_targets": record.outputs, "extra_data": extra_data}
        post = next(r.handler for r in self._server.routes if (r.method, r.path) == ("POST", "/prompt"))
        answer = json.loads((await post(_WithBody(request, asked))).text)
        if "prompt_id" not in answer:
            raise _refused(web.HTTPBadRequest, f"The job cannot be resumed yet. {prompt.refusal(answer, graph)}")
        return web.json_response(answer | {"extra_pnginfo": record.extra_pnginfo})

    async def _discard(self, request: web.Request) -> web.Response:
        job, _ = await self._named(request)
        if self._is_queued(job):
            raise _refused(web.HTTPConflict, "This job is in the queue. Cancel it first.")
        await asyncio.to_thread(job.remove)
        if not any(self._queue.get_current_queue_volatile()):  # a film that is starting has no record yet
            await asyncio.to_thread(jobs.forget_shots, journal_root())
        if job.folder.exists():
            raise _refused(web.HTTPConflict, f"Some files in {job.folder} could not be deleted.")
        return web.json_response({})
