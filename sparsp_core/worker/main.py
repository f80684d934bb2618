"""A worker's entry point. It is run by file path, and reads its config from standard input."""

import gc
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    gc.disable()  # until the service is up: collections would take a tenth of the time that its imports do
    here = Path(__file__).resolve().parent
    config = json.load(sys.stdin.buffer)
    # The pack's root goes last, or its nodes/ would hide ComfyUI's module of that name.
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    sys.path += [entry for entry in [*config["path"], str(here.parent.parent)] if entry not in sys.path]

    from sparsp_core.worker.loop import serve

    serve(config)
