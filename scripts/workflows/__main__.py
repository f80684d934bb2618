"""Write the shipped workflows, their API twins and thumbnails. Run it with the Python of ComfyUI 0.33 or newer."""

import json
import tempfile
from pathlib import Path

from scripts.workflows import catalogue
from scripts.workflows.downloads import DOWNLOADS
from scripts.workflows.sheet import Sheet
from scripts.workflows.thumbnail import draw_thumbnail
from testkit import comfyui
from testkit.server import Server


def main() -> None:
    with tempfile.TemporaryDirectory() as base, Server(comfyui.find(), Path(base)) as server:
        info = server.request("/object_info")
    for build in catalogue.WORKFLOWS:
        sheet = Sheet(info, build.__name__, DOWNLOADS)
        build(sheet)
        draw_thumbnail(sheet.name, comfyui.ROOT / "workflows" / f"{sheet.name}.jpg")
        for folder, content, indent in (("workflows", sheet.for_editor(), None), ("workflows/api", sheet.nodes, 1)):
            text = json.dumps(content, indent=indent) + "\n"
            (comfyui.ROOT / folder / f"{sheet.name}.json").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
