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

from sparsp_core.cli import inputs
from sparsp_core.cli.client import Client, Event, FileGoneError, ServerError, session
from sparsp_core.cli.common import CONTROLS, printable
from sparsp_core.errors import InputError
from sparsp_core.prompt import Graph


def safe(name: object) -> str:
    """Turns text from the server into one safe file name."""
    return re.sub(rf'[{CONTROLS}\t\n<>:"/\\|?*]', "_", str(name)).strip(". ") or "_"


def unused(path: Path, mark: str = "") -> Path:
    names = itertools.chain([path], (path.with_stem(f"{path.stem}{mark}{n}") for n in itertools.count(2)))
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
                name = safe(f"node{data['node']}_{data['batch']}_{data['index']:05}.mp4")
                await client.download(data["file"], folder / "blocks" / safe(client.prompt_id[:8]) / name)


def listed_files(outputs: dict[str, Any]) -> list[dict[str, str]]:
    items = (item for output in outputs.values() for own in output.values() if isinstance(own, list) for item in own)
    return [item for item in items if isinstance(item, dict) and "filename" in item and item.get("type") != "input"]


async def _save(client: Client, outputs: dict[str, Any], folder: Path) -> None:
    for node, output in outputs.items():
        for text in output.get("text", []):
            print(printable(text))
        for report in output.get("report", []):
            folder.mkdir(parents=True, exist_ok=True)
            unused(folder / safe(f"report_node{node}.json")).write_text(report, encoding="utf-8")
    gone = []
    for file in listed_files(outputs):
        try:
            await client.download(file, path := unused(folder / safe(file["filename"])))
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


def switch(args: argparse.Namespace) -> dict[str, Any] | None:
    """The prompt's `extra_data.sparsp`."""
    pool = {name.strip().lower(): value for name, _, value in (each.partition("=") for each in args.pool)}
    return {"auto": True, "pool": pool} if args.auto or pool else None


def prepare(args: argparse.Namespace, graph: Graph, info: inputs.Info) -> list[tuple[inputs.Target, Path]]:
    """Applies --set, and returns the files of --upload with their inputs."""
    for assignment in args.set:
        inputs.assign(graph, assignment, info)
    named = (inputs.split(graph, assignment, info) for assignment in args.upload)
    return [(target, Path(file.strip()).expanduser()) for target, file in named]


def _needs_info(args: argparse.Namespace, graph: Graph) -> bool:
    """Whether the server must be asked for its nodes' inputs, which takes seconds where it has many packs."""
    try:
        return bool(args.set) or any(target.kind == "LINK" for target, _ in prepare(args, graph, {}))
    except InputError:
        return True


async def submit(args: argparse.Namespace, graph: Graph) -> None:
    async with connected(args.server[0]) as client:
        for target, path in prepare(args, graph, await client.get("object_info") if _needs_info(args, graph) else {}):
            target.set_file(graph, await client.upload(path))
        await save_all(client, client.run(graph, switch(args)), args.output)
