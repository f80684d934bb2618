"""What the commands share: finding ComfyUI, and making untrusted text safe to print."""

import argparse
import importlib.util
import os
import re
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


CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069"  # all but tabs and line breaks


def printable(text: object) -> str:
    """Replaces each character that would steer a terminal by its escape, such as \\x1b."""
    return re.sub(f"[{CONTROLS}]", lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))
