"""Check this machine's devices, links and kernels, and a toy run on them. Use ComfyUI's own Python."""

import argparse
import tempfile

from sparsp_core.cli.comfyui import PACK, add_folder, find_folder
from sparsp_core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", default="auto", help="as in the SparSP Pool node (default: auto)")
    parser.add_argument("--transport", default="auto", type=str.lower, help="auto, shared or distributed")
    add_folder(parser)


def main(args: argparse.Namespace) -> int:
    folder = find_folder(args)
    if not (PACK / "toy").is_dir():
        raise InputError("The doctor needs the toy model. Run it from the pack's folder in custom_nodes.")
    import torch

    from sparsp_core.host.bootstrap import import_comfy
    from sparsp_core.pool.settings import PoolSettings

    settings = PoolSettings(devices=args.devices, transport=args.transport)
    with tempfile.TemporaryDirectory(prefix="sparsp-") as base:
        import_comfy(str(folder), {"cpu": not torch.cuda.is_available(), "base_directory": base})
        from sparsp_core.host import doctor
        from sparsp_core.host.engine import pools

        try:
            return int(not doctor.examine(settings, print)[1])
        finally:
            pools.release()
