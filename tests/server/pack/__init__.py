"""Nodes for the tests: they stand in for the text encoders and the large VAEs."""

import collections
import contextlib
import functools
import importlib
import logging
import os
import sys
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import torch

_TESTS = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(_TESTS.parent))  # for a moment, since ComfyUI has a `tests` of its own
forks = importlib.import_module("tests.forks")
sys.path.append(sys.path.pop(0))
if os.environ.get("FORK_WORKERS"):
    forks.install()


class Clip:
    def __init__(self, width, masked):
        self.width, self.masked = width, masked

    def tokenize(self, text, **_):
        return zlib.crc32(text.encode())

    def encode_from_tokens_scheduled(self, tokens):
        text = torch.randn(1, 7, self.width, generator=torch.Generator().manual_seed(tokens))
        mask = {"attention_mask": torch.ones(1, 7, dtype=torch.long)} if self.masked else {}
        return [[text, {"pooled_output": torch.ones(1, 768), **mask}]]


class Vae:
    """It shows a latent's first channels as they are, and makes silence."""

    latent_dim, vae_dtype, audio_sample_rate = 3, torch.float32, 16000

    def __init__(self, channels, stride, cell):
        self.latent_channels, self.stride, self.cell = channels, stride, cell
        self.first_stage_model = SimpleNamespace(
            latent_frequency_bins=16, output_sample_rate=16000, num_of_latents_from_frames=lambda *_: 5
        )

    def encode(self, pixels):
        return torch.ones(1, self.latent_channels, 1, pixels.shape[1] // self.cell, pixels.shape[2] // self.cell)

    def decode(self, latents):
        if latents.ndim == 4:
            return torch.zeros(1, 16000, 2)
        frames = torch.nn.functional.interpolate(
            latents[:, :3].sigmoid(), scale_factor=(self.stride, self.cell, self.cell)
        )
        return frames[:, :, self.stride - 1 :].movedim(1, -1)

    def model_size(self):
        return 0

    def memory_used_decode(self, *_):
        return 0


def _wan22_vae():
    """At its real size, because ComfyUI builds no other. All its weights are cut from one piece of noise."""
    import comfy.sd
    from comfy.ldm.wan.vae2_2 import WanVAE

    with torch.device("meta"):
        shapes = WanVAE(z_dim=48, temperal_downsample=[False, True, True]).state_dict()
    noise = 0.01 * torch.randn(max(t.numel() for t in shapes.values()), generator=torch.Generator().manual_seed(0))
    weights = {k: torch.ones(t.shape) if "gamma" in k else noise[: t.numel()].view(t.shape) for k, t in shapes.items()}
    return (comfy.sd.VAE(weights),)


def _audio_vae(kind):
    from testkit import random_vaes

    return (random_vaes.for_sound(kind),)


def _narrow_vae(kind, width):
    from testkit import random_vaes

    encoder = {"encoder_blocks": [["compress_all", {}]] * 3} if kind == "ltx" else {}
    return (random_vaes.make(kind, width, **encoder),)


def _latent_upscaler():
    import comfy.model_patcher
    import comfy.ops
    from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler

    from testkit import random_models

    config = {"in_channels": 128, "mid_channels": 32, "num_blocks_per_stage": 1}
    network = LatentUpsampler.from_config(config, comfy.ops.disable_weight_init)
    network.load_state_dict(random_models.randomised(lambda **_: network))
    network.get_dtype = lambda: torch.float32
    return (comfy.model_patcher.ModelPatcher(network, torch.device("cpu"), torch.device("cpu")),)


class AudioEncoder:
    """Thirteen layers of fifty states a second, as wav2vec2 gives."""

    def encode_audio(self, waveform, rate):
        loudness = torch.nn.functional.avg_pool1d(waveform.abs().mean(1, keepdim=True), rate // 50).mT
        mixes = torch.randn(13, 1, 768, generator=torch.Generator().manual_seed(0))
        return {"encoded_audio_all_layers": [loudness @ mix for mix in mixes]}


def _talk_patch():
    import comfy.model_patcher
    import comfy.ops
    from comfy_extras.nodes_model_patch import MultiTalkModelPatch

    from testkit import random_models

    build = functools.partial(MultiTalkModelPatch, in_dim=640, out_dim=16, intermediate_dim=8, num_layers=2)
    network = build(operations=comfy.ops.manual_cast, device="cpu", dtype=torch.float32)
    network.load_state_dict(random_models.randomised(build))
    return (comfy.model_patcher.ModelPatcher(network, torch.device("cpu"), torch.device("cpu")),)


def _node(outputs, run, **widgets):
    inputs = {"required": {name: (kind, {}) for name, kind in widgets.items()}}
    members = {"RETURN_TYPES": outputs, "FUNCTION": "run", "CATEGORY": "tests", "run": staticmethod(run)}
    return type("Node", (), {**members, "INPUT_TYPES": classmethod(lambda _: inputs)})


def _checkpoint(unet_name):
    import nodes

    return (
        nodes.UNETLoader().load_unet(unet_name, "default")[0],
        None,
        _narrow_vae("ltx", 8)[0] if "ltx-2" in unet_name else Vae(128, 8, 32),
    )


def _slowed(model, seconds):
    """Each of a block's steps takes this much longer, and from a prompt's 40th on they wait at the gate."""

    def pause(args):
        from server import PromptServer

        if args["denoised"].shape[-1] > 2:  # else it is the sampler's rehearsal, which nobody watches
            time.sleep(seconds)
            server = PromptServer.instance  # in the patch's closure or globals, a count would change the job's identity
            steps = vars(server).setdefault("steps_by_prompt", collections.Counter())
            steps[server.last_prompt_id] += 1
            if steps[server.last_prompt_id] >= 40:
                _wait_at_the_gate(args)
        return args["denoised"]

    slowed = model.clone()
    slowed.set_model_sampler_post_cfg_function(pause)
    return (slowed,)


def _wait_at_the_gate(args):
    import comfy.model_management
    import folder_paths

    gate = Path(folder_paths.base_path, "gate")
    with contextlib.suppress(FileNotFoundError):
        while args["denoised"].shape[-1] > 2 and float(args["sigma"][0]) < float(gate.read_text() or 1):
            gate.with_name("held").touch()
            comfy.model_management.throw_exception_if_processing_interrupted()
            time.sleep(0.02)
    return args["denoised"]


def _gated(model):
    """No step ends whose sigma is below the number in the server's file `gate`, and `held` appears as one waits."""
    gated = model.clone()
    gated.set_model_sampler_post_cfg_function(_wait_at_the_gate)
    return (gated,)


def _clogged(model):
    """Send the client more than its socket can hold."""
    from server import PromptServer

    server = PromptServer.instance
    for _ in range(32):
        server.send_sync("ballast", "." * 2**20, server.client_id)
    return (model,)


def _await_workers(model, seconds):
    """Like a slow loader, it holds up the sampler."""
    deadline = time.monotonic() + seconds
    while (count := len(forks.workers_of())) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    logging.warning("workers before the sampler: %d", count)
    return (model,)


def _save_tensor(value, name):
    """Frames, or a latent with all its streams, as one file in the output folder."""
    import folder_paths

    value = value["samples"] if isinstance(value, dict) else value
    value = torch.cat([stream.flatten() for stream in value.unbind()]) if value.is_nested else value
    torch.save(value.float().cpu(), Path(folder_paths.get_output_directory(), name))
    return ()


class TestMixTokens:
    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL",), "run", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def run(self, model):
        def layer(args, extra):
            return {"img": extra["original_block"](args)["img"].roll(1, 1)}

        patched = model.clone()
        patched.set_model_patch_replace(layer, "dit", "double_block", 0)
        return (patched,)


def _always_divide_decodes(request):
    """The tests' VAEs are too small to gain from it."""
    switched = "sparsp" in request.get("extra_data", {})
    if switched or any(node["class_type"] == "SparSPVAEDecode" for node in request["prompt"].values()):
        importlib.import_module("sparsp_core.engine.decoding.whole")._gains = lambda *_: True
    return request


if "server" in sys.modules and hasattr(sys.modules["server"].PromptServer, "instance"):
    sys.modules["server"].PromptServer.instance.add_on_prompt_handler(_always_divide_decodes)

NODE_CLASS_MAPPINGS = {
    "TestAwaitWorkers": _node(("MODEL",), _await_workers, model="MODEL", seconds="FLOAT"),
    "TestClog": _node(("MODEL",), _clogged, model="MODEL"),
    "TestClip": _node(("CLIP",), lambda **form: (Clip(**form),), width="INT", masked="BOOLEAN"),
    "TestVae": _node(("VAE",), lambda **sizes: (Vae(**sizes),), channels="INT", stride="INT", cell="INT"),
    "TestNarrowVae": _node(("VAE",), _narrow_vae, kind="STRING", width="INT"),
    "TestAudioVae": _node(("VAE",), _audio_vae, kind="STRING"),
    "TestAudioEncoder": _node(("AUDIO_ENCODER",), lambda: (AudioEncoder(),)),
    "TestTalkPatch": _node(("MODEL_PATCH",), _talk_patch),
    "TestWan22Vae": _node(("VAE",), _wan22_vae),
    "TestCheckpoint": _node(("MODEL", "CLIP", "VAE"), _checkpoint, unet_name="STRING"),
    "TestGate": _node(("MODEL",), _gated, model="MODEL"),
    "TestLatentUpscaler": _node(("LATENT_UPSCALE_MODEL",), _latent_upscaler),
    "TestMixTokens": TestMixTokens,
    "TestSaveTensor": type(
        "Node",
        (_node((), _save_tensor, value="*", name="STRING"),),
        {"OUTPUT_NODE": True, "VALIDATE_INPUTS": classmethod(lambda _, input_types: True)},
    ),
    "TestSlow": _node(("MODEL",), _slowed, model="MODEL", seconds="FLOAT"),
}
