"""The command line's entry point: `python -m sparsp_core`, or this file by its path."""

import sys
from pathlib import Path

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    # The pack's root goes last, or its nodes/ would hide ComfyUI's module of that name.
    sys.path[:] = [*(entry for entry in sys.path if Path(entry).resolve() not in (here, here.parent)), str(here.parent)]

    from sparsp_core.cli.main import main

    sys.exit(main())
