"""Run a workflow on a ComfyUI, saving blocks as they arrive and the results at the end."""

import argparse
import asyncio
import importlib.util
from pathlib import Path
from typing import Any

from sparsp_core.cli import workflow
from sparsp_core.errors import InputError

_SERVER = "127.0.0.1:8188"


def add_server_arguments(parser: argparse.ArgumentParser, several: bool = False) -> None:
    form: dict[str, Any] = {"action": "append"} if several else {"default": _SERVER}
    more = ". Repeat it to share a batch" * several
    parser.add_argument("--server", **form, help=f"ComfyUI's address (default: {_SERVER}){more}")
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for results (default: output)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workflow", type=Path, help="a JSON file in API format, or an MP4 or PNG that carries one")
    parser.add_argument(
        "--set", action="append", default=[], metavar="NODE.INPUT=VALUE", help="NODE is a title or an id"
    )
    parser.add_argument(
        "--upload", action="append", default=[], metavar="NODE.INPUT=FILE", help="an input image or video"
    )
    parser.add_argument("--auto", action="store_true", help="run a stock workflow's videos on all GPUs")
    parser.add_argument(
        "--pool", action="append", default=[], metavar="INPUT=VALUE", help="with --auto, an input of SparSP Pool"
    )
    parser.add_argument("--each", type=Path, metavar="ROWS.csv", help="a video for each row; columns are NODE.INPUT")
    parser.add_argument("--seeds", metavar="1,2", help="a video for each of these seeds, or of a range such as 1-4")
    parser.add_argument("--wait", action="store_true", help="wait for a server that is down or restarts")
    add_server_arguments(parser, several=True)


def check_packages() -> None:
    if missing := [name for name in ("aiohttp", "tqdm") if not importlib.util.find_spec(name)]:
        raise InputError(f"This Python lacks {missing[0]}. Use ComfyUI's, or: pip install aiohttp tqdm")


def main(args: argparse.Namespace) -> int:
    graph, args.server = workflow.read(args.workflow), args.server or [_SERVER]
    check_packages()
    from sparsp_core.cli import batch, follow

    if args.each or args.seeds or args.wait or len(args.server) > 1:
        return asyncio.run(batch.run(args, graph))
    asyncio.run(follow.submit(args, graph))
    return 0
