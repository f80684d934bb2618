"""The benchmarks' nodes, in a ComfyUI in which every CPU worker is on an emulated card."""

import importlib
import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[3]))  # ComfyUI may load this before the pack itself
NODE_CLASS_MAPPINGS = importlib.import_module("benchmarks.pack").NODE_CLASS_MAPPINGS
emulation: Any = importlib.import_module("benchmarks.emulation")
pools: Any = importlib.import_module("sparsp_core.host.engine.pools")
_find_devices = pools.find_devices
pools.find_devices = lambda settings: emulation.apart(_find_devices(settings))
pools.SERVICE = emulation.SERVICE
