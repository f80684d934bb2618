"""List ComfyUI's video templates, and what the pack does for each. Use ComfyUI's own Python."""

import argparse
import importlib.metadata
import importlib.util
import json
from collections import Counter
from pathlib import Path

from sparsp_core.errors import InputError

_PACKAGE = "comfyui_workflow_templates"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", type=Path, help="a folder of workflows (default: the installed templates)")


def installed() -> list[Path]:
    """Returns the installed templates' files. They come in several packages, whose names begin alike."""
    packages = [each for each in importlib.metadata.distributions() if each.name.replace("-", "_").startswith(_PACKAGE)]
    files = [Path(file.locate()) for package in packages for file in package.files or ()]
    if found := [file for file in files if file.suffix == ".json" and file.parent.name == "templates"]:
        return found
    raise InputError("This Python has no ComfyUI templates. Use the one that runs ComfyUI, or give --folder.")


def main(args: argparse.Namespace) -> int:
    if not importlib.util.find_spec("torch"):
        raise InputError("This Python has no torch. Run the command with the Python that runs ComfyUI.")
    from sparsp_core.models.templates import Support, judge

    if args.folder and not args.folder.expanduser().is_dir():
        raise InputError(f"{args.folder} is not a folder.")
    verdicts: dict[str, Support] = {}
    for path in sorted(args.folder.expanduser().glob("*.json") if args.folder else installed(), key=lambda p: p.name):
        try:
            workflow = json.loads(path.read_bytes())
            if "nodes" in workflow and (verdict := judge(workflow)):  # the package also holds its indexes
                verdicts[path.stem] = verdict
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            print(f"{path.name} is left out, as it cannot be read as a workflow ({error!r}).")
    rows = [("Template", "Model", "Sped up", "Long, streamed", "Why not")]
    rows += [(name, v.model, v.speed, "yes" if v.long else "no", v.why) for name, v in verdicts.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    speeds = Counter(verdict.speed for verdict in verdicts.values())
    print(
        f"\n{len(verdicts)} local video templates: {speeds['split']} split by layers and tokens, {speeds['lanes']} by "
        f"branches of guidance (lanes), {speeds['one card']} on one card, {speeds['unknown']} unknown. "
        f"{sum(verdict.long for verdict in verdicts.values())} can be long and streamed."
    )
    return 0
