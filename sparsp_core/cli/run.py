"""Run a workflow on a ComfyUI, saving blocks as they arrive and the results at the end."""

import argparse
import asyncio
from pathlib import Path

from sparsp_core.cli import workflow
from sparsp_core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workflow", type=Path, help="a JSON file in API format, or an MP4 or PNG that carries one")
    parser.add_argument("--server", default="127.0.0.1:8188", help="ComfyUI's address (default: %(default)s)")
    parser.add_argument(
        "--set", action="append", default=[], metavar="NODE.INPUT=VALUE", help="NODE is a title or an id"
    )
    parser.add_argument(
        "--upload", action="append", default=[], metavar="NODE.INPUT=FILE", help="an input image or video"
    )
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for results (default: output)")


def main(args: argparse.Namespace) -> int:
    graph = workflow.read(args.workflow)
    for assignment in args.set:
        workflow.assign(graph, assignment)
    try:
        from sparsp_core.cli.follow import submit
    except ModuleNotFoundError as error:
        raise InputError(f"This Python lacks {error.name}. Use ComfyUI's, or: pip install aiohttp tqdm") from error
    asyncio.run(submit(args, graph))
    return 0
