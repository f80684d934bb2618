"""Finds ComfyUI for the commands that run its code."""

import argparse
import importlib.util
import os
from pathlib import Path

from sparsp_core.errors import InputError

PACK = Path(__file__).resolve().parents[2]


def add_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--comfyui", help="ComfyUI's folder (default: COMFYUI_DIR, or the one that the pack is in)")


def find_folder(args: argparse.Namespace) -> Path:
    folder = Path(args.comfyui or os.environ.get("COMFYUI_DIR") or PACK.parent.parent).expanduser().resolve()
    if not (folder / "comfy" / "samplers.py").exists():
        raise InputError(f"There is no ComfyUI in {folder}. Give its folder with --comfyui.")
    if not importlib.util.find_spec("torch"):
        raise InputError("This Python has no torch. Use the Python that runs ComfyUI.")
    return folder
