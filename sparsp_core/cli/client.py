"""A client for ComfyUI's API that follows one prompt and fetches its files, also across dropped connections."""

import asyncio
import contextlib
import functools
import itertools
import json
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from sparsp_core import files
from sparsp_core.prompt import Graph, refusal

Event = tuple[str, dict[str, Any]]
Result = TypeVar("Result")

RECONNECT_SECONDS = 60
SILENT_SECONDS = 10  # after which a connection is tested, since one that was dropped may give no sign
_CANCEL_SECONDS = 3
DROPPED = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, asyncio.TimeoutError)
_RESUME = "Repeat this command, or use the jobs command, to go on from what it had finished."


class ServerError(OSError):
    """The server refused a request or failed to run it."""


class RunLostError(ServerError):
    """The server went away, or no longer knows the prompt."""


class FileGoneError(ServerError):
    """The server named a file that it no longer has."""


def session() -> aiohttp.ClientSession:
    """Returns an HTTP session that keeps no idle connection, since one could have been dropped."""
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=SILENT_SECONDS, sock_read=3 * SILENT_SECONDS)
    return aiohttp.ClientSession(timeout=timeout, connector=aiohttp.TCPConnector(force_close=True))


class Client:
    """A client for one prompt on one ComfyUI. Once that is sent, it retries each request for `patience` seconds."""

    def __init__(self, http: aiohttp.ClientSession, address: str, patience: float = RECONNECT_SECONDS) -> None:
        self._http, self._patience, self._id, self.prompt_id = http, patience, uuid.uuid4().hex, ""
        self.address = (address.strip() if "://" in address else f"http://{address.strip()}").rstrip("/")

    async def _retried(self, request: Callable[[], Awaitable[Result]]) -> Result:
        deadline = None
        while True:
            try:
                return await request()
            except (*DROPPED, aiohttp.ClientResponseError) as error:
                if not self.prompt_id or getattr(error, "status", 502) not in (502, 503, 504):  # a proxy's errors
                    raise
                if time.monotonic() >= (deadline := deadline or time.monotonic() + self._patience):
                    raise RunLostError(
                        f"ComfyUI closed the connection, and did not answer for {self._patience:g} s. If it still "
                        f"runs, so does the job. Otherwise start it again. {_RESUME}"
                    ) from error
            await asyncio.sleep(0.5)

    async def get(self, route: str) -> Any:
        async def request() -> Any:
            async with self._http.get(f"{self.address}/{route}", raise_for_status=True) as response:
                return await response.json()

        return await self._retried(request)

    async def post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        """Posts JSON and returns the answer, which may be ComfyUI's refusal. This pack's own refusals are raised."""
        async with self._http.post(f"{self.address}/{route}", json=body) as response:
            answer = await response.json()
        if isinstance(answer.get("error"), str):
            raise ServerError(answer["error"])
        return answer

    async def upload(self, path: Path) -> str:
        """Uploads a file, and returns the name under which a loader finds it."""
        form = aiohttp.FormData(quote_fields=False)
        form.add_field("image", path.read_bytes(), filename=path.name)
        async with self._http.post(f"{self.address}/upload/image", data=form, raise_for_status=True) as response:
            return str((await response.json())["name"])

    async def download(self, file: dict[str, str], path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        await self._retried(functools.partial(self._download, file, path))

    async def _download(self, file: dict[str, str], path: Path) -> None:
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

    async def cancel(self) -> bool:
        """Cancels this client's prompt by id, so nobody else's. Returns whether nothing of it is left running."""
        requests = {"queue": {"delete": [self.prompt_id]}, "interrupt": {"prompt_id": self.prompt_id}}
        timeout = aiohttp.ClientTimeout(total=_CANCEL_SECONDS)
        try:
            for route, body in requests.items() if self.prompt_id else ():
                (
                    await self._http.post(f"{self.address}/{route}", json=body, timeout=timeout, raise_for_status=True)
                ).release()
        except (aiohttp.ClientError, asyncio.TimeoutError):
            return False
        return True

    async def _history(self) -> Any:
        return (await self.get(f"history/{self.prompt_id}")).get(self.prompt_id)

    async def outputs(self) -> dict[str, Any]:
        if not (past := await self._history()):
            raise RunLostError("The run ended, but ComfyUI's history was cleared. Its files are in ComfyUI's folders.")
        return dict(past["outputs"])

    async def _ending(self) -> Any:
        """The prompt's entry in the history, if it has ended. It moves there from the queue, which is asked first."""
        if self.prompt_id in (entry[1] for entries in (await self.get("queue")).values() for entry in entries):
            return None
        if past := await self._history():
            return past
        raise RunLostError(f"The workflow was removed from ComfyUI's queue, or ComfyUI was restarted. {_RESUME}")

    async def _missed(self) -> list[Event]:
        """Returns the events sent so far that still matter, rebuilt from ComfyUI's history and the pack's runs."""
        past, runs = await self._ending(), []
        with contextlib.suppress(aiohttp.ClientResponseError):  # a ComfyUI without this pack
            runs = await self.get("sparsp/runs")
        blocks = [("sparsp.block", block) for run in runs for block in run["blocks"]]
        ended = ("executing", {"node": None, "prompt_id": self.prompt_id})
        return [*blocks, *map(tuple, past["status"]["messages"]), ended] if past else blocks

    async def _connect(self) -> Any:
        return await self._http.ws_connect(
            f"{self.address}/ws",
            params={"clientId": self._id},
            max_msg_size=0,
            heartbeat=SILENT_SECONDS,
            timeout=aiohttp.ClientWSTimeout(ws_close=1),
        )

    async def _queue(self, route: str, body: dict[str, Any]) -> None:
        """Submits a prompt under an id made here, so that it can be found or cancelled even if no answer comes."""
        self.prompt_id = str(uuid.uuid4())
        answer = await self.post(route, {**body, "client_id": self._id, "prompt_id": self.prompt_id})
        self.prompt_id = answer.get("prompt_id", "")
        if not self.prompt_id or answer.get("node_errors"):  # ComfyUI would run the valid outputs alone
            await self.cancel()
            raise ServerError(f"ComfyUI refused the workflow. {refusal(answer, body.get('prompt', {}))}")

    async def _heard(self, socket: Any) -> AsyncIterator[Event]:
        """Yields a socket's events, and polls in a silence: ComfyUI forgets a client when an earlier socket ends."""
        started = False
        while not socket.closed:
            try:
                message = await socket.receive(SILENT_SECONDS / 2)
            except asyncio.TimeoutError:
                for missed in await self._missed():
                    yield missed
                continue
            event = json.loads(message.data) if message.type == aiohttp.WSMsgType.TEXT else {}
            if event.get("type") == "status" and not started:  # no event tells of a removal
                await self._ending()
            if isinstance(data := event.get("data"), dict):
                started |= data.get("prompt_id") == self.prompt_id
                yield event["type"], data

    async def _events(self, route: str, body: dict[str, Any]) -> AsyncGenerator[Event, None]:
        for attempt in itertools.count():
            async with await self._retried(self._connect) as socket:
                with contextlib.suppress(*DROPPED):
                    if not attempt:
                        await self._queue(route, body)
                    for missed in await self._missed() if attempt else ():
                        yield missed
                    async for event in self._heard(socket):
                        yield event
            await asyncio.sleep(0.2)

    async def _follow(self, route: str, body: dict[str, Any]) -> AsyncIterator[Event]:
        blocks: list[dict[str, Any]] = []
        async with contextlib.aclosing(self._events(route, body)) as events:
            async for kind, data in events:
                if data.get("prompt_id") != self.prompt_id or (kind == "sparsp.block" and data in blocks):
                    continue
                if kind == "execution_error":
                    raise ServerError(
                        f"{data['node_type']} ({data['node_id']}) failed: {data['exception_message'].strip()}"
                    )
                if kind == "execution_interrupted":
                    raise ServerError("The run was cancelled.")
                if kind == "executing" and data["node"] is None:
                    return
                blocks += [data] * (kind == "sparsp.block")
                yield kind, data

    def run(self, graph: Graph, switch: dict[str, Any] | None = None) -> AsyncIterator[Event]:
        """Queues the graph and yields its events, until it is in the history. `switch` is `extra_data.sparsp`."""
        return self._follow("prompt", {"prompt": graph} | ({"extra_data": {"sparsp": switch}} if switch else {}))

    def resume(self, job: str) -> AsyncIterator[Event]:
        """Queues the prompt that is stored with an unfinished job, and yields its events."""
        return self._follow("sparsp/jobs/resume", {"id": job})
