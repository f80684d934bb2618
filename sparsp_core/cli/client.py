"""A client for ComfyUI's API that follows one prompt and fetches its files."""

import json
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp

from sparsp_core import files
from sparsp_core.cli.workflow import Graph, title


class ServerError(OSError):
    """The server refused a request or failed to run it."""


class FileGoneError(ServerError):
    """The server named a file that it no longer has."""


def _refusal(answer: dict[str, Any], graph: Graph) -> str:
    error = answer.get("error", {})
    lines = [f"{error['message']} {error.get('details', '')}".strip()] if isinstance(error, dict) and error else []
    for node, found in answer.get("node_errors", {}).items():
        lines += [f"  {title(graph[node])} ({node}): {e['message']}: {e['details']}" for e in found["errors"]]
    return "\n".join(lines) or str(answer)


class Client:
    def __init__(self, http: aiohttp.ClientSession, address: str) -> None:
        self._http, self.prompt_id = http, ""
        self.address = (address.strip() if "://" in address else f"http://{address.strip()}").rstrip("/")

    async def upload(self, path: Path) -> str:
        """The name under which a loader finds the file."""
        form = aiohttp.FormData(quote_fields=False)
        form.add_field("image", path.read_bytes(), filename=path.name)
        async with self._http.post(f"{self.address}/upload/image", data=form, raise_for_status=True) as response:
            return str((await response.json())["name"])

    async def download(self, file: dict[str, str], path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        query = {key: file[key] for key in ("filename", "subfolder", "type")}
        async with self._http.get(f"{self.address}/view", params=query) as response:
            if response.status == 404:
                raise FileGoneError(
                    f"{file['filename']} was deleted or moved from ComfyUI's {file['type']} folder, but ComfyUI still "
                    "has the run that made it in its cache. Change the seed or filename_prefix, or restart ComfyUI."
                )
            response.raise_for_status()
            with files.replacing(path) as partial, partial.open("wb") as out:
                async for chunk in response.content.iter_chunked(1 << 20):
                    out.write(chunk)

    async def cancel(self) -> None:
        for route, body in (("queue", {"delete": [self.prompt_id]}), ("interrupt", {"prompt_id": self.prompt_id})):
            (await self._http.post(f"{self.address}/{route}", json=body)).release()

    async def _get(self, route: str) -> Any:
        async with self._http.get(f"{self.address}/{route}", raise_for_status=True) as response:
            return await response.json()

    async def outputs(self) -> dict[str, Any]:
        if not (history := await self._get(f"history/{self.prompt_id}")):
            raise ServerError("The run ended, but ComfyUI's history was cleared. Its files are in ComfyUI's folders.")
        return dict(history[self.prompt_id]["outputs"])

    async def _was_removed(self) -> bool:
        """No event tells of that. A prompt moves from the queue to the history, so they are asked in that order."""
        queued = (entry[1] for entries in (await self._get("queue")).values() for entry in entries)
        return self.prompt_id not in queued and not await self._get(f"history/{self.prompt_id}")

    async def run(self, graph: Graph) -> AsyncIterator[tuple[str, dict[str, Any]]]:
        """Queue the graph and give its events, until it is in the history."""
        me = uuid.uuid4().hex
        async with self._http.ws_connect(f"{self.address}/ws", params={"clientId": me}, max_msg_size=0) as socket:
            async with self._http.post(f"{self.address}/prompt", json={"prompt": graph, "client_id": me}) as response:
                answer = await response.json()
            self.prompt_id = answer.get("prompt_id", "")
            if not self.prompt_id or answer.get("node_errors"):  # ComfyUI would run the valid outputs alone
                if self.prompt_id:
                    await self.cancel()
                raise ServerError(f"ComfyUI refused the workflow. {_refusal(answer, graph)}")
            started = False
            async for message in socket:
                event = json.loads(message.data) if message.type == aiohttp.WSMsgType.TEXT else {}
                kind, data = event.get("type", ""), event.get("data")
                if kind == "status" and not started and await self._was_removed():
                    raise ServerError("The workflow was removed from ComfyUI's queue before it ran.")
                if not isinstance(data, dict) or data.get("prompt_id") != self.prompt_id:
                    continue
                started = True
                if kind == "execution_error":
                    raise ServerError(
                        f"{data['node_type']} ({data['node_id']}) failed: {data['exception_message'].strip()}"
                    )
                if kind == "execution_interrupted":
                    raise ServerError("The run was cancelled.")
                if kind == "executing" and data["node"] is None:
                    return
                yield kind, data
        raise ServerError("ComfyUI closed the connection. Start it again and repeat this command to resume.")
