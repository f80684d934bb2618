"""Nodes for the benchmarks and the template job."""

import gc
import importlib
import sys
from pathlib import Path
from typing import Any

import torch

sys.path.append(str(Path(__file__).resolve().parents[2]))  # ComfyUI may load this before the pack itself
pools: Any = importlib.import_module("sparsp_core.engine.pools")
startup: Any = importlib.import_module("sparsp_core.pool.startup")
startup.start = importlib.import_module("testkit.services").start_with("testkit.slow_service:start")

# ComfyUI collects garbage after a prompt, for half a second. That would land in whichever run came next.
gc.freeze()


class BenchText:
    RETURN_TYPES, FUNCTION, CATEGORY = ("CONDITIONING",), "run", "benchmarks"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"tokens": ("INT", {}), "number": ("INT", {"default": 0})}}

    def run(self, tokens: int, number: int) -> tuple[Any]:
        return ([[torch.randn(1, tokens, 4096, generator=torch.Generator().manual_seed(number)), {}]],)


class BenchAttention:
    """An attention override that calls PyTorch's kernel itself, as the Sage nodes call theirs."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL",), "run", "benchmarks"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def run(self, model: Any) -> tuple[Any]:
        attention = importlib.import_module("comfy.ldm.modules.attention")

        def override(_: Any, *args: Any, **kwargs: Any) -> Any:
            return attention.attention_pytorch(*args, **kwargs)

        patched = model.clone()
        patched.model_options["transformer_options"]["optimized_attention_override"] = override
        return (patched,)


class BenchEnd:
    """An output that costs nothing. It can also slow the warm pools' links."""

    RETURN_TYPES, FUNCTION, CATEGORY, OUTPUT_NODE = (), "run", "benchmarks", True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"link": ("FLOAT", {"default": 0})},
            "optional": {"latent": ("LATENT",), "model": ("MODEL",)},
        }

    def run(self, link: float, **_: Any) -> tuple[()]:
        from testkit.slow_link import Throttle

        for handle in pools.warm_pools() if link else ():
            pool = handle.started.pool
            pool.call(pool.everyone, Throttle(link))
            for measured in handle.started.links:
                measured |= {"link_bytes": link, "copies_compete": False}
        return ()


NODE_CLASS_MAPPINGS = {"BenchText": BenchText, "BenchAttention": BenchAttention, "BenchEnd": BenchEnd}
