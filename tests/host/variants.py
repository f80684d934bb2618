"""Tiny Wan variants, HunyuanVideo 1.5 and Kandinsky 5, with conditioning from their stock nodes."""

import functools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from testkit import in_process, random_models
from tests.host.kit import job, load, node, randn, text, with_lora

WIDTH, HEIGHT = 128, 96  # 48 tokens in a latent


class Encoder:
    """In the place of a VAE. Each latent is made from its own frames alone."""

    def __init__(self, channels=16, cell=8):
        self.cell, self.mix = cell, randn(3, channels, seed=5)

    def encode(self, frames):
        small = torch.nn.functional.avg_pool2d(frames[::4].movedim(-1, 1), self.cell).movedim(1, -1)
        return (8 * (small - 0.5) @ self.mix).movedim(-1, 0)[None]

    def temporal_compression_decode(self):
        return 4

    def spacial_compression_encode(self):
        return self.cell


def frames(count, seed):
    coarse = torch.rand(count, 3, 6, 8, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.interpolate(coarse, (HEIGHT, WIDTH)).movedim(1, -1)


def vision(seed, width=1280):
    states = randn(1, 5, width, seed=seed)
    return SimpleNamespace(penultimate_hidden_states=states, last_hidden_state=states)


def speech(seconds, layers, width, seed):
    states = [randn(1, round(50 * seconds), width, seed=100 * seed + layer) for layer in range(layers)]
    return {"encoded_audio_all_layers": states, "audio_samples": round(16000 * seconds)}


@functools.cache
def extra(name):
    """Load one of ComfyUI's files of nodes."""
    import folder_paths

    in_process.load(Path(folder_paths.__file__).with_name("comfy_extras") / f"nodes_{name}.py")


def made_by(kind, length, width=4096, **inputs):
    sizes = {"width": WIDTH, "height": HEIGHT, "length": length, "vae": Encoder()}
    positive, negative, latent, *_ = node(kind, positive=text(1, width), negative=text(2, width), **sizes | inputs)
    return {"positive": positive, "negative": negative, "latent_image": latent}


def with_values(inputs, **values):
    sides = {side: [[prompt, own | values] for prompt, own in inputs[side]] for side in ("positive", "negative")}
    return inputs | sides


def camera(length, seed):
    track = randn(1, 24, (length + 3) // 4, HEIGHT, WIDTH, seed=seed)
    given = {"start_image": frames(1, 1), "clip_vision_output": vision(1), "camera_conditions": track}
    return made_by("WanCameraImageToVideo", length, **given)


def s2v(length, seed, **more):
    given = {"ref_image": frames(1, 1), "audio_encoder_output": speech(4, 25, 1024, seed)}
    given |= {"ref_motion": frames(9, 2), "control_video": frames(length, 3)}
    return made_by("WanSoundImageToVideo", length, **given | more)


def humo(length, seed):
    given = {"ref_image": frames(1, 1), "audio_encoder_output": speech(1, 33, 1280, seed)}
    return made_by("WanHuMoImageToVideo", length, **given)


def animate(length, seed, faces=0):
    """The face encoder has a fixed size, and takes seconds for each frame."""
    given = {"reference_image": frames(1, 1), "pose_video": frames(length, seed), "clip_vision_output": vision(1)}
    return made_by("WanAnimateToVideo", length, **given, face_video=frames(faces, seed) if faces else None)


def animate2(length, seed, **more):
    given = {"reference_image": frames(1, 1), "pose_video": frames(length, seed), "clip_vision_output": vision(1)}
    return made_by(
        "WanAnimate2ToVideo", length, **given | {"pose_strength": 1.5, "reference_image_strength": 0.7} | more
    )


def scail2(length, seed, **more):
    extra("scail")
    given = {"reference_image": frames(2, 1), "reference_image_mask": frames(2, 4), "clip_vision_output": vision(1)}
    given |= {"pose_video": frames(length, seed), "pose_video_mask": frames(length, 3)}
    return made_by("WanSCAILToVideo", length, **given | more)


def dancer(length, seed):
    inputs = made_by("WanImageToVideo", length, start_image=frames(1, 1), clip_vision_output=vision(1))
    music = {"audio_embed": randn(1, length, 35, seed=seed), "fps": 7.5, "audio_inject_scale": 2.0}
    return with_values(inputs, **music, clip_vision_output_ref=vision(2))


def hunyuan15(length, seed):
    given = {"start_image": frames(1, seed), "clip_vision_output": vision(1, 1152), "vae": Encoder(32, 16)}
    inputs = made_by("HunyuanVideo15ImageToVideo", length, 64, **given)
    return with_values(inputs, conditioning_byt5small=randn(1, 3, 1472), pooled_output=None)


def hunyuan15_upscaler(length, seed):
    small = {"samples": randn(1, 32, (length + 3) // 4, 6, 8, seed=seed)}
    given = {"positive": text(1, 64, pooled_output=None), "negative": text(2, 64, pooled_output=None), "latent": small}
    return dict(
        zip(("positive", "negative", "latent_image"), node("HunyuanVideo15SuperResolution", **given), strict=True)
    )


def kandinsky(length, seed):
    extra("kandinsky5")
    return with_values(
        made_by("Kandinsky5ImageToVideo", length, 3584, start_image=frames(1, seed)), pooled_output=randn(1, 768)
    )


_OTHERS = {
    "hunyuan15": random_models.hunyuan15,
    "hunyuan15_upscaler": functools.partial(random_models.hunyuan15, upscaler=True),
    "kandinsky": random_models.kandinsky,
}
CASES = {case.__name__: case for case in (camera, s2v, humo, animate, animate2, scail2, dancer)}
CASES |= {case.__name__: case for case in (hunyuan15, hunyuan15_upscaler, kandinsky)}
_NEWER = ("animate2", "scail2", "dancer", "kandinsky")


def named(*names):
    return [pytest.param(name, marks=[pytest.mark.newer] * (name in _NEWER)) for name in names or CASES]


@functools.cache
def model_of(name):
    weights, config = (_OTHERS[name](), None) if name in _OTHERS else random_models.wan_variant(name)
    return with_lora(load(name, weights, config), weights, 1, 0.5)


def case(name, seed=1, length=17, **more):
    """KSampler's inputs. The seed changes what is particular to this model."""
    made = CASES[name](length, seed, **more)
    return job(model_of(name), made.pop("latent_image"), **made, steps=2, cfg=1.0)


def shown():
    from sparsp_core.ui import progress

    return progress.runs[""].state


def with_noise(inputs, noise):
    """A stock sampling of KSampler's inputs, from this noise."""
    guider = node("CFGGuider", **{name: inputs[name] for name in ("model", "positive", "negative", "cfg")})
    sigmas = node("BasicScheduler", model=inputs["model"], scheduler="simple", steps=inputs["steps"])
    given = {"noise": SimpleNamespace(seed=0, generate_noise=lambda _: noise), "latent_image": inputs["latent_image"]}
    sampler = node("KSamplerSelect", sampler_name="euler")
    return node("SamplerCustomAdvanced", **given, guider=guider, sampler=sampler, sigmas=sigmas)[0]["samples"]
