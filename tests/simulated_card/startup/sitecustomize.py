"""With this folder on PYTHONPATH, every Python process that may see a card gets the simulated ones."""

import os
import sys
from pathlib import Path

if os.environ.get("CUDA_VISIBLE_DEVICES") != "-1":
    sys.path.insert(0, str(Path(__file__).resolve().parents[3]))
    from tests.simulated_card import runtime

    del sys.path[0]  # or the pack's `nodes` would hide ComfyUI's
    runtime.install()
