"""Run a benchmark with ComfyUI's Python: python scripts/benchmark.py NAME [OPTIONS]"""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from scripts import tools
from testkit import comfyui

NAMES = (
    "speed",
    "attention",
    "link",
    "precision",
    "memory",
    "template",
    "streaming",
    "drafts",
    "decoding",
    "with_sound",
    "scale",
    "quality",
    "families",
    "patches",
    "predictions",
    "peers",
    "hiding",
    "machines",
    "films",
)

if __name__ == "__main__":
    name, *options = sys.argv[1:] or ["speed"]
    if name not in NAMES:
        sys.exit(f"{__doc__}\nNAME is one of: {', '.join(NAMES)}")
    host = comfyui.find()
    sys.exit(
        tools.run(
            host, tools.install(host, ["matplotlib", "cloudpickle", "cryptography"]), f"benchmarks.{name}", *options
        )
    )
