"""Make a video with the toy model, on two CPU workers of a real ComfyUI."""

import argparse
import contextlib
import subprocess
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from testkit import comfyui
from testkit.server import Server


def make_video(host: comfyui.ComfyUI, server: Server, *options: str) -> int:
    """Its seed is not the template's, whose first Run would otherwise come from ComfyUI's cache."""
    command = [host.python, comfyui.ROOT / "sparsp_core" / "__main__.py", "run", "--server", server.address]
    command += [comfyui.ROOT / "workflows" / "api" / "toy_demo.json", "--output", server.base / "videos"]
    return subprocess.run([*map(str, command), "--set", "Sampler.seed=0", *options], check=False).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ui", action="store_true", help="leave ComfyUI running, and print its address")
    args = parser.parse_args()
    host, base = comfyui.find(), comfyui.cache() / "demo"
    print("Starting ComfyUI", file=sys.stderr)
    with Server(host, base, flags=["--cpu"]) as server:
        code = make_video(host, server)
        if args.ui and not code:
            print(
                "Open Templates > comfyui-sparsp > toy_demo and press Run. Ctrl+C ends ComfyUI, which is at", flush=True
            )
            print(server.address, flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                server.process.wait()
    return code


if __name__ == "__main__":
    sys.exit(main())
