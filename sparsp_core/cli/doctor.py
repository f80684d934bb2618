"""Check this machine's devices, links and kernels, and a toy run on them. Use ComfyUI's own Python."""

import argparse
import importlib.util
import os
import tempfile
from pathlib import Path

from sparsp_core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", default="auto", help="as in the SparSP Pool node (default: auto)")
    parser.add_argument("--transport", default="auto", type=str.lower, help="auto, shared or distributed")
    parser.add_argument("--comfyui", help="ComfyUI's folder (default: COMFYUI_DIR, or the one that the pack is in)")


def main(args: argparse.Namespace) -> int:
    pack = Path(__file__).resolve().parents[2]
    folder = Path(args.comfyui or os.environ.get("COMFYUI_DIR") or pack.parent.parent).expanduser().resolve()
    if not (folder / "comfy" / "samplers.py").exists():
        raise InputError(f"There is no ComfyUI in {folder}. Give its folder with --comfyui.")
    if not importlib.util.find_spec("torch"):
        raise InputError("This Python has no torch. Run the doctor with the Python that runs ComfyUI.")
    if not (pack / "toy").is_dir():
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
