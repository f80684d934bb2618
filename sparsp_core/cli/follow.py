"""Follows a submitted workflow with a progress bar, and saves its files."""

import argparse
import asyncio
import contextlib
import itertools
import re
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
from tqdm import tqdm

from sparsp_core.cli import workflow
from sparsp_core.cli.client import Client, Event, FileGoneError, ServerError, session
from sparsp_core.cli.common import CONTROLS, printable
from sparsp_core.prompt import Graph


def _safe(name: object) -> str:
    """Turns text from the server into one safe file name."""
    return re.sub(rf'[{CONTROLS}\t\n<>:"/\\|?*]', "_", str(name)).strip(". ") or "_"


def _unused(path: Path) -> Path:
    names = itertools.chain([path], (path.with_stem(f"{path.stem}{n}") for n in itertools.count(2)))
    return next(name for name in names if not name.exists())


async def _follow(client: Client, events: AsyncIterator[Event], folder: Path) -> None:
    with tqdm(total=1, desc="Queued", bar_format="{percentage:3.0f}%|{bar:30}| {elapsed} {desc}") as bar:
        async for kind, data in events:
            if kind == "progress":
                bar.total, bar.n = data["max"], data["value"]
                bar.refresh()
            elif kind == "sparsp.status":
                left = f", {data['seconds_left']:.0f} s left" if data["phase"] in ("sampling", "decoding") else ""
                bar.set_description_str(printable(data["text"]).partition("\n")[0][:100] + left)
            elif kind == "sparsp.block":
                name = _safe(f"node{data['node']}_{data['batch']}_{data['index']:05}.mp4")
                await client.download(data["file"], folder / "blocks" / _safe(client.prompt_id[:8]) / name)


async def _save(client: Client, outputs: dict[str, Any], folder: Path) -> None:
    for node, output in outputs.items():
        for text in output.get("text", []):
            print(printable(text))
        for report in output.get("report", []):
            folder.mkdir(parents=True, exist_ok=True)
            _unused(folder / _safe(f"report_node{node}.json")).write_text(report, encoding="utf-8")
    files = [
        item for output in outputs.values() for items in output.values() if isinstance(items, list) for item in items
    ]
    gone = []
    for file in files:
        if isinstance(file, dict) and "filename" in file and file.get("type") != "input":
            path = _unused(folder / _safe(file["filename"]))
            try:
                await client.download(file, path)
            except FileGoneError as error:  # the others are still worth having
                gone.append(str(error))
            else:
                print(path.resolve())
    if gone:
        raise FileGoneError("\n".join(gone))


async def save_all(client: Client, events: AsyncIterator[Event], folder: Path) -> None:
    await _follow(client, events, folder)
    await _save(client, await client.outputs(), folder)


@contextlib.asynccontextmanager
async def connected(address: str) -> AsyncIterator[Client]:
    """Yields a client for this address. Ctrl+C cancels its prompt, if it has sent one."""
    async with session() as http:
        client = Client(http, address)
        try:
            yield client
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            cause = str(error) or "it is silent"
            raise ServerError(f"No ComfyUI answers properly at {client.address} ({cause}). Check --server.") from error
        except asyncio.CancelledError:
            if not await client.cancel():
                print("ComfyUI could not be reached, so the run may go on there.", file=sys.stderr)
            elif client.prompt_id:
                print("Cancelled. The same command resumes the run.", file=sys.stderr)
            raise


async def submit(args: argparse.Namespace, graph: Graph, switch: dict[str, Any] | None = None) -> None:
    uploads = [workflow.locate(graph, assignment) for assignment in args.upload]
    async with connected(args.server) as client:
        for node, key, file in uploads:
            node["inputs"][key] = await client.upload(Path(file.strip()).expanduser())
        await save_all(client, client.run(graph, switch), args.output)
