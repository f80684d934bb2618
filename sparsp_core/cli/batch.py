"""Runs a batch's videos on one or more servers, and records each, so that the same command makes only the rest."""

import argparse
import asyncio
import collections
import contextlib
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp
from tqdm import tqdm

from sparsp_core import files
from sparsp_core.cli import follow, rows
from sparsp_core.cli.client import DROPPED, RECONNECT_SECONDS, Client, RunLostError, ServerError, session
from sparsp_core.cli.common import printable
from sparsp_core.errors import InputError
from sparsp_core.prompt import Graph

VERSION = 1
_LOSSES = 3  # after which a row is taken to be what brings its server down
_SHORT_PATIENCE = 5  # seconds, where a row can be queued again


class Results:
    """What became of each video, in `batch.json` by its identity, and in a table for people."""

    def __init__(self, folder: Path, table: rows.Table, videos: Sequence[rows.Video], graph: Graph) -> None:
        self._folder, self._table, self._path = folder, table, folder / "batch.json"
        seen = collections.Counter[str]()
        self.videos: dict[str, rows.Video] = {}
        for video in videos:
            seen[name := video.identity(graph)] += 1
            self.videos[f"{name}-{seen[name]}"] = video
        try:
            stored: Any = (
                json.loads(self._path.read_bytes()) if self._path.exists() else {"version": VERSION, "videos": {}}
            )
            self._records = {key: dict(record) for key, record in stored["videos"].items()}
            if stored["version"] != VERSION:
                raise ValueError
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{self._path} is not this version's record of a batch. Use another --output.") from None

    def is_done(self, key: str) -> bool:
        names = self._records.get(key, {}).get("files")
        return names is not None and all((self._folder / name).exists() for name in names)

    def record(self, key: str, **record: Any) -> None:
        self._records[key] = record
        self.write()

    def write(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with files.replacing(self._path, durable=True) as partial:
            partial.write_text(json.dumps({"version": VERSION, "videos": self._records}, indent=1), encoding="utf-8")
        lines: list[list[Any]] = [["row", "seed", *self._table.header, "file", "seconds", "server", "error"]]
        for key, video in self.videos.items():
            record = self._records.get(key, {})
            facts = (record.get(name, "") for name in ("seconds", "server", "error"))
            lines.append([video.row, video.seed, *video.cells, " ".join(record.get("files", ())), *facts])
        try:
            rows.write(self._folder / "batch_results.csv", iter(lines), self._table.separator)
        except PermissionError:
            tqdm.write("batch_results.csv is open in another program, and is written again later.", file=sys.stderr)


class _Batch:
    def __init__(self, args: argparse.Namespace, graph: Graph, results: Results, http: aiohttp.ClientSession) -> None:
        self._args, self._graph, self._results, self._http = args, graph, results, http
        self._waiting, self._losses = asyncio.PriorityQueue[tuple[int, str]](), collections.Counter[str]()
        for place, key in enumerate(results.videos):
            if not results.is_done(key):
                self._waiting.put_nowait((place, key))
        self._shares: dict[str, float] = {}  # how far each begun video is
        form = "{percentage:3.0f}%|{bar:30}| {desc} {elapsed}, {remaining} left"
        self._bar = tqdm(total=self._waiting.qsize(), bar_format=form, smoothing=0, disable=self._waiting.empty())

    def _show(self, key: str, share: float) -> None:
        self._shares[key] = share
        self._bar.n = sum(self._shares.values())
        self._bar.set_description_str(f"{sum(share == 1 for share in self._shares.values())} of {self._bar.total}")

    async def _make(self, client: Client, key: str) -> list[str]:
        video = self._results.videos[key]
        prompt = video.prompt(self._graph, [await client.upload(path) for _, path in video.uploads])
        async for kind, data in client.run(prompt, follow.switch(self._args)):
            if kind == "progress":
                self._show(key, max(self._shares.get(key, 0), 0.99 * min(1, data["value"] / max(1, data["max"]))))
        listed, names = follow.listed_files(await client.outputs()), []
        for number, file in enumerate([file for file in listed if file["type"] == "output"] or listed):
            name = video.name + f"_{number + 1}" * bool(number) + Path(follow.safe(file["filename"])).suffix
            await client.download(file, path := follow.unused(self._args.output / name, "_take"))
            names.append(path.name)
        return names

    async def _try(self, address: str, key: str) -> bool:
        """Makes a video or records why not. Returns False if it was lost with its server, and is to be queued again."""
        retries = self._args.wait or len(self._args.server) > 1
        client, began = Client(self._http, address, _SHORT_PATIENCE if retries else RECONNECT_SECONDS), time.monotonic()
        try:
            outcome: dict[str, Any] = {"files": await self._make(client, key)}
        except asyncio.CancelledError:
            await client.cancel()
            raise
        except (RunLostError, *DROPPED) as error:
            self._losses[key] += bool(client.prompt_id)
            if self._losses[key] < _LOSSES:
                return False
            outcome = {"error": f"Its server was lost {_LOSSES} times. {error}"}
        except (ServerError, aiohttp.ClientError) as error:
            outcome = {"error": str(error)}
        if "error" in outcome:
            tqdm.write(printable(f"{self._results.videos[key].name} failed: {outcome['error']}"), file=sys.stderr)
        self._results.record(key, **outcome, seconds=round(time.monotonic() - began), server=address)
        return True

    async def _serve(self, address: str) -> None:
        while await answers(Client(self._http, address), self._args.wait):
            place, key = await self._waiting.get()
            if not (ended := await self._try(address, key)):
                self._waiting.put_nowait((place, key))
            self._show(key, float(ended))
            self._waiting.task_done()

    async def run(self) -> None:
        serving: asyncio.Future[Any] = asyncio.gather(*map(self._serve, dict.fromkeys(self._args.server)))
        ended = asyncio.ensure_future(self._waiting.join())
        try:
            await asyncio.wait([serving, ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            ended.cancel()
            serving.cancel()
            self._bar.close()
            with contextlib.suppress(asyncio.CancelledError):
                await serving


async def answers(client: Client, wait: bool) -> bool:
    """Returns whether a server answers. With `wait`, it does not return before one does."""
    told = False
    while True:
        with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError):
            await client.get("prompt")
            return True
        if not told:
            tqdm.write(f"No ComfyUI answers at {client.address}." + " Waiting for it." * wait, file=sys.stderr)
        if not wait:
            return False
        told = True
        await asyncio.sleep(1)


async def _any_servers_info(http: aiohttp.ClientSession, args: argparse.Namespace) -> Any:
    clients = [Client(http, address) for address in args.server]
    asking = {asyncio.ensure_future(answers(client, args.wait)): client for client in clients}
    while asking:
        done, _ = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
        if up := [client for task in done for client in [asking.pop(task)] if task.result()]:
            for task in asking:
                task.cancel()
            return await up[0].get("object_info")
    raise ServerError("Start ComfyUI, check --server, or add --wait.")


async def run(args: argparse.Namespace, graph: Graph) -> int:
    table = rows.read(args.each.expanduser()) if args.each else rows.Table([], {1: []})
    for name in table.remarks.values():
        print(printable(f"The column {name!r} is not NODE.INPUT, so it only goes into the results."), file=sys.stderr)
    seeds = rows.seeds_in(args.seeds or "")
    if args.each and args.each.resolve() == (args.output / "batch_results.csv").resolve():
        raise InputError("--each is the table that this batch writes. Copy its columns to another file.")
    async with session() as http:
        info = await _any_servers_info(http, args)
        uploads = follow.prepare(args, graph, info)
        results = Results(args.output, table, rows.videos(table, graph, info, seeds, uploads), graph)
        results.write()
        await _Batch(args, graph, results, http).run()
    results.write()
    missing = sum(not results.is_done(key) for key in results.videos)
    print(f"{len(results.videos) - missing} of {len(results.videos)} videos are in {args.output.resolve()}.")
    if missing:
        print("batch_results.csv has the errors. The same command makes the rest.", file=sys.stderr)
    return int(bool(missing))
