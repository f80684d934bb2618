"""Short ways to call stock nodes and ours."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch

from testkit import random_models
from testkit.in_process import node


def error(got, expected):
    assert got.shape == expected.shape
    return float((got - expected).norm() / expected.norm())


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def text(seed, width=4096, tokens=7, **values):
    return [[randn(1, tokens, width, seed=seed), values]]


def empty(latents, height=6, width=10, batch=1, channels=16):
    return {"samples": torch.zeros(batch, channels, latents, height, width)}


def model_path(kind, name):
    import folder_paths

    return Path(folder_paths.models_dir, kind, f"{name}.safetensors")


def load(name, weights, config=None, **options):
    random_models.save(weights, model_path("diffusion_models", name), config)
    return node("UNETLoader", unet_name=f"{name}.safetensors", **options)


def load_wan(name, **shape):
    return load(name, random_models.wan(**shape))


def with_lora(model, weights, seed, strength=1.0):
    random_models.save(random_models.lora(weights, seed), model_path("loras", name := f"lora_{id(weights)}_{seed}"))
    return node("LoraLoaderModelOnly", model=model, lora_name=f"{name}.safetensors", strength_model=strength)


def as_if_stock(patch):
    """What a test has changed in ComfyUI so far imitates another version of it, and is no pack's patch."""
    from sparsp_core.patches import find, snapshot

    patch.setattr(find, "AT_START", snapshot.take())


def by_device(on_cpu, on_cards):
    import comfy.cli_args

    return on_cpu if comfy.cli_args.args.cpu else on_cards


def devices(count):
    """CPU workers or, with --cards, workers on the two cards in turn."""
    return ",".join(by_device("cpu", str(worker % 2)) for worker in range(count))


def pool(stages=1, ranks=1, **more):
    return node("SparSPPool", devices=devices(stages * ranks), stages=stages, **more)


def blocks(mode="blend", block=4, context=2, **more):
    return node("SparSPBlocks", context_mode=mode, block_latents=block, context_latents=context, **more)


def job(model, latent, **changes):
    """KSampler's inputs."""
    usual = {"positive": text(1), "negative": text(2), "seed": 3, "steps": 3, "cfg": 3.0, "sampler_name": "euler"}
    return {"model": model, "latent_image": latent, **usual, "scheduler": "simple", **changes}


def stock(inputs, **changes):
    return node("KSampler", **{**inputs, **changes})["samples"]


def pooled(inputs, **sockets):
    return stock(inputs, model=node("SparSPModel", model=inputs["model"], **sockets))


def ours(inputs, name="SparSPSampler", **more):
    latent, video, report = node(name, **{"pool": pool(2), **inputs, **more})
    return SimpleNamespace(samples=latent["samples"], latent=latent, video=video, report=json.loads(report))


def context_windows(model, length, overlap, lead_in=False):
    import nodes

    has = nodes.NODE_CLASS_MAPPINGS["ContextWindowsManual"].INPUT_TYPES()["required"]
    newer = {"causal_window_fix": lead_in, "freenoise": False} if "freenoise" in has else {}
    settings = {"context_schedule": "standard_static", "fuse_method": "pyramid", "dim": 2, **newer}
    return node("ContextWindowsManual", model=model, context_length=length, context_overlap=overlap, **settings)
