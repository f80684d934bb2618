"""The pack's own socket types, and the inputs that several nodes have."""

from typing import Any

from comfy_api.latest import io

CATEGORY = "SparSP"
Pool, Blocks, Attention, Shots = (io.Custom(f"SPARSP_{name}") for name in ("POOL", "BLOCKS", "ATTENTION", "SHOTS"))


def pool_input() -> Any:
    return Pool.Input("pool", optional=True, tooltip="Which devices to use. Unconnected: every GPU that helps.")


def seconds_input(name: str, default: float, tooltip: str) -> Any:
    return io.Float.Input(name, default=default, min=0, max=100000, step=0.1, round=0.001, tooltip=tooltip)


def attention_input() -> Any:
    return Attention.Input("attention", optional=True, tooltip="Sparse attention. Unconnected: dense, which is exact.")
