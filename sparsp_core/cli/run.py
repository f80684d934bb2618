"""Run a workflow on a ComfyUI, saving blocks as they arrive and the results at the end."""

import argparse
import asyncio
import importlib.util
from pathlib import Path

from sparsp_core.cli import workflow
from sparsp_core.errors import InputError


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--server", default="127.0.0.1:8188", help="ComfyUI's address (default: %(default)s)")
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
    add_server_arguments(parser)


def check_packages() -> None:
    if missing := [name for name in ("aiohttp", "tqdm") if not importlib.util.find_spec(name)]:
        raise InputError(f"This Python lacks {missing[0]}. Use ComfyUI's, or: pip install aiohttp tqdm")


def main(args: argparse.Namespace) -> int:
    graph = workflow.read(args.workflow)
    for assignment in args.set:
        workflow.assign(graph, assignment)
    pool = {name.strip().lower(): value for name, _, value in (each.partition("=") for each in args.pool)}
    check_packages()
    from sparsp_core.cli.follow import submit

    asyncio.run(submit(args, graph, {"auto": True, "pool": pool} if args.auto or pool else None))
    return 0
