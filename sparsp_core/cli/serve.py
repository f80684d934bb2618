"""Offer this machine's devices to a ComfyUI on another. Use ComfyUI's own Python."""

import argparse
import functools
import json
import logging
import math
import os
import re
import signal
import socket
from pathlib import Path

from sparsp_core import disk_cache
from sparsp_core.cli.common import add_folder, find_folder
from sparsp_core.errors import InputError
from sparsp_core.pool import devices
from sparsp_core.remote import machines, tls
from sparsp_core.remote.listener import Listener
from sparsp_core.remote.tls import parse_address


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--listen", required=True, metavar="HOST:PORT", help="this machine's address on your network")
    parser.add_argument(
        "--key-file",
        default="~/.sparsp/sparsp.key",
        metavar="FILE",
        help="it is written if there is none (default: %(default)s)",
    )
    parser.add_argument("--devices", default="auto", help="those to offer, such as 0,1 (default: every card)")
    parser.add_argument("--disk-gb", type=float, default=100, help="the most that weights may take (default: 100)")
    parser.add_argument("--folder", help="where weights are kept (default: user/__sparsp in ComfyUI's folder)")
    add_folder(parser)


def _instructions(host: str, port: int, key_file: Path) -> str:
    name = re.sub(r"[^a-z0-9_-]", "", socket.gethostname().lower().partition(".")[0])
    name = name if re.fullmatch(machines.NAME, name) else "second"
    host = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    entry = json.dumps({name: {"address": f"{host}:{port}", "key_file": key_file.name}})
    return (
        f"On the machine that runs ComfyUI, put this in a file such as machines.json:\n\n{entry}\n\n"
        f"Copy {key_file} beside it. Start ComfyUI with {machines.VARIABLE} set to the path of machines.json.\n"
        "Whoever has the key file can run code here. Press Ctrl+C to end."
    )


def main(args: argparse.Namespace) -> int:
    address, wanted = parse_address(args.listen, "--listen"), devices.parse(args.devices)
    if any(isinstance(entry, devices.RemoteEntry) for entry in wanted):
        raise InputError(f"--devices is {args.devices!r}. List only this machine's own, such as 0,1.")
    if not 0 < args.disk_gb < math.inf:
        raise InputError(f"--disk-gb is {args.disk_gb}. Give a number above 0.")
    comfyui, key_file = find_folder(args), Path(args.key_file).expanduser().resolve()
    folder = Path(args.folder or comfyui / "user" / "__sparsp").expanduser().resolve()
    if not key_file.exists():
        tls.write(key_file)
    try:
        listener = Listener(address, tls.context(key_file, serving=True))
    except OSError as error:
        raise InputError(
            f"--listen is {args.listen}, where this machine cannot listen: {error.strerror}. Give one of its own "
            "addresses, as ipconfig or ip address shows them, and a free port."
        ) from None
    from sparsp_core.pool.hosting import host_workers
    from sparsp_core.remote.blob_cache import BlobCache
    from sparsp_core.remote.server import Server

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    disk_cache.use_folder(folder / "measured")
    offered = devices.resolve(devices.own(wanted), os.environ.get("CUDA_VISIBLE_DEVICES"))
    blob_cache, host = BlobCache(folder, int(args.disk_gb * 1e9)), functools.partial(host_workers, offered)
    server = Server([(device.index, device.model, device.uuid) for device in offered], host, str(comfyui), blob_cache)
    print(f"Offering {', '.join(f'{device.name} {device.model}'.strip() for device in offered)}.")
    for note in [] if wanted else devices.left_out(os.environ.get("CUDA_VISIBLE_DEVICES")):
        print(note)
    print(f"Weights are kept in {blob_cache.folder}, up to {args.disk_gb:g} GB.")
    print(_instructions(address[0], listener.port, key_file), flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        listener.serve_forever(server.admit)
    finally:
        server.close()
    return 0
