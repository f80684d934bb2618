"""List a ComfyUI's unfinished jobs, or resume or discard one."""

import argparse
import asyncio
import time
from typing import Any

from sparsp_core.cli import run
from sparsp_core.cli.common import printable
from sparsp_core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", default="list", type=str.lower, choices=("list", "resume", "discard"))
    parser.add_argument("id", nargs="?", default="", help="a job's id, or as much of its start as tells it apart")
    run.add_server_arguments(parser)


def _row(job: dict[str, Any]) -> str:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(job["modified"]))
    size = f"{job['finished_blocks']} of {job['blocks'] or '?'} blocks, {job['bytes'] / 1e6:.1f} MB"
    what = (
        f"{job['filename_prefix']}, node {job['node']}, seed {job['seed']}" if job["has_prompt"] else "no stored prompt"
    )
    return printable(" ".join(f"{job['id'][:8]} {when}, {size}, {what}{', in the queue' * job['queued']}".split()))


def _chosen(jobs: list[dict[str, Any]], typed: str) -> str:
    if not (start := typed.strip().lower()):
        raise InputError("Name a job by its id, which the jobs command lists.")
    if len(ids := [job["id"] for job in jobs if job["id"].startswith(start)]) != 1:
        raise InputError(f"{len(ids) or 'No'} jobs have an id that begins with {typed!r}. The jobs command lists them.")
    return ids[0]


async def _act(args: argparse.Namespace) -> None:
    from sparsp_core.cli import follow

    async with follow.connected(args.server) as client:
        jobs = await client.get("sparsp/jobs")
        if args.action == "resume":
            await follow.save_all(client, client.resume(_chosen(jobs, args.id)), args.output)
        elif args.action == "discard":
            await client.post("sparsp/jobs/discard", {"id": _chosen(jobs, args.id)})
        else:
            print("\n".join(map(_row, jobs)) or "There are no unfinished jobs.")


def main(args: argparse.Namespace) -> int:
    run.check_packages()
    asyncio.run(_act(args))
    return 0
