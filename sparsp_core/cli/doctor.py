"""Check this machine's devices, links and kernels, and a toy run on them. Use ComfyUI's own Python."""

import argparse
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

from sparsp_core.cli.common import PACK, add_folder, find_folder
from sparsp_core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", default="auto", help="as in the SparSP Pool node (default: auto)")
    parser.add_argument("--transport", default="auto", type=str.lower, help="auto, shared or distributed")
    parser.add_argument(
        "--full",
        nargs="?",
        const="sparsp-doctor.txt",
        metavar="FILE",
        help="add the checks for cards and short benchmarks, and write a file for a bug report (default: %(const)s)",
    )
    add_folder(parser)


def _examine(args: argparse.Namespace, folder: Path, show: Callable[[str], None]) -> bool:
    import torch

    from sparsp_core.bootstrap import import_comfy
    from sparsp_core.pool.settings import PoolSettings

    settings = PoolSettings(devices=args.devices, transport=args.transport)
    with tempfile.TemporaryDirectory(prefix="sparsp-", ignore_cleanup_errors=True) as base:
        import_comfy(str(folder), {"cpu": not torch.cuda.is_available(), "base_directory": base})
        from sparsp_core.diagnostics import doctor
        from sparsp_core.engine import pools

        try:
            return doctor.examine(settings, show, full=args.full is not None)[1]
        finally:
            pools.release()


def main(args: argparse.Namespace) -> int:
    folder = find_folder(args)
    if not (PACK / "toy").is_dir():
        raise InputError("The doctor needs the toy model. Run it from the pack's folder in custom_nodes.")
    if args.full is None:
        return int(not _examine(args, folder, print))
    from sparsp_core.diagnostics.report_file import report_file

    logging.basicConfig(format="%(message)s")  # or the file's handler would be the only one
    with report_file(path := Path(args.full).expanduser().resolve()) as write:

        def show(line: str) -> None:
            write(line)
            print(line, flush=True)

        try:
            return int(not _examine(args, folder, show))
        finally:
            print(f"Attach {path} to your bug report. Names, paths, addresses and keys are taken out of it.")
