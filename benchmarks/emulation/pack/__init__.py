"""A node pack with no nodes. In a ComfyUI that has it, every CPU worker is on an emulated card."""

import importlib
import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[3]))  # ComfyUI may load this before the pack itself
emulation: Any = importlib.import_module("benchmarks.emulation")
pools: Any = importlib.import_module("sparsp_core.host.engine.pools")
_find_devices = pools.find_devices
pools.find_devices = lambda settings: emulation.apart(_find_devices(settings))
pools.SERVICE = emulation.SERVICE

NODE_CLASS_MAPPINGS: dict[str, Any] = {}
