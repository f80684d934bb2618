"""The long workflows of the models that make sound."""

from typing import Any

from scripts.workflows.parts import PROMPT, loader, minimax_h3_files, prompt_pair
from scripts.workflows.sheet import Sheet
from testkit.graph import Output

_HEARD = f"{PROMPT} Water laps at the hull, and birds call in the distance."
_MOVES = "The subject moves naturally while the camera circles slowly. The sounds of the place are heard."
_SIGMAS = "1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875, 0.0"  # the distilled LoRA's own


def _ltx2_files(s: Sheet) -> tuple[Output, Output, Output, Output]:
    s.group("Models")
    file = "ltx-2.3-22b-dev-fp8"
    stock, audio_vae = (loader(s, kind, "ckpt_name", file) for kind in ("CheckpointLoaderSimple", "LTXVAudioVAELoader"))
    lora = "ltx_2.3_22b_distilled_1.1_lora_dynamic_fro09_avg_rank_111_bf16"
    model = loader(s, "LoraLoaderModelOnly", "lora_name", lora, model=stock, strength_model=0.5)
    clip = loader(s, "LTXAVTextEncoderLoader", "ckpt_name", file, text_encoder="gemma_3_12B_it_fp4_mixed.safetensors")
    return model, clip, stock[2], audio_vae


def ltx2_one_minute(s: Sheet) -> None:
    s.note = (
        "**A minute of LTX-2.3 with sound**, streamed.\n\nSet the length in "
        "**Frames**, as a multiple of 8, plus 1. Needs ComfyUI 0.33 or newer."
    )
    model, clip, vae, audio_vae = _ltx2_files(s)
    both = s.add("LTXVConditioning", **prompt_pair(s, clip, _HEARD), frame_rate=25)
    frames = s.add("PrimitiveInt", "Frames", value=1497)  # the audio node's own widget stops at 1,000
    video = s.add("EmptyLTXVLatentVideo", "Size", width=960, height=544, length=frames)
    audio = s.add("LTXVEmptyLatentAudio", audio_vae=audio_vae, frames_number=frames, frame_rate=25)
    s.group("Sample")
    given = {"model": model, "positive": both, "negative": both[1], "cfg": 1.0, "vae": vae, "audio_vae": audio_vae}
    given["latent_image"] = s.add("LTXVConcatAVLatent", video_latent=video, audio_latent=audio)
    given |= {"pool": s.add("SparSPPool", "Pool"), "noise": s.add("RandomNoise", noise_seed=1)}
    given |= {"sampler": s.add("KSamplerSelect", sampler_name="euler"), "sigmas": s.add("ManualSigmas", sigmas=_SIGMAS)}
    s.add("SparSPSamplerCustom", "Sampler", **given, filename_prefix=f"video/{s.name}")


def h3_sampler(s: Sheet, made: Output, **given: Any) -> None:
    s.group("Sample")
    given |= {"positive": made, "negative": made, "latent_image": made[1], "cfg": 1.0, "seed": 1}
    given |= {"pool": s.add("SparSPPool", "Pool"), "sampler_name": "res_multistep"}
    s.add("SparSPSampler", "Sampler", **given, scheduler="simple", filename_prefix=f"video/{s.name}")


def minimax_h3_one_minute(s: Sheet) -> None:
    s.note = (
        "**A minute of MiniMax H3 with sound**, streamed.\n\nEach part goes on from the last 22 frames and their "
        "sound. Needs ComfyUI 0.33 or newer."
    )
    model, clip, vae, audio_vae = minimax_h3_files(s)
    s.group("What to make")
    size = {"width": 864, "height": 480, "length": 1450}
    made = s.add("MiniMaxH3ImageToVideo", "Size and length", clip=clip, vae=vae, prompt=_HEARD, **size)
    h3_sampler(s, made, model=model, vae=vae, audio_vae=audio_vae)


def minimax_h3_from_image(s: Sheet) -> None:
    s.note = "**Half a minute of MiniMax H3 from an image**, with sound.\n\nNeeds ComfyUI 0.33 or newer."
    model, clip, vae, audio_vae = minimax_h3_files(s)
    s.group("What to make")
    given = {"first_frame": s.add("LoadImage", "Start image", image="example.png"), "clip": clip, "vae": vae}
    made = s.add("MiniMaxH3ImageToVideo", "Size and length", **given, prompt=_MOVES, width=640, height=640, length=719)
    h3_sampler(s, made, model=model, vae=vae, audio_vae=audio_vae)


def minimax_h3_references(s: Sheet) -> None:
    s.note = "**Half a minute of MiniMax H3 with references**, and sound.\n\nNeeds ComfyUI 0.33 or newer."
    model, clip, vae, audio_vae = minimax_h3_files(s, "ref2va")
    s.group("What to make")
    given = {f"ref_images.ref_image_{n}": s.add("LoadImage", f"Picture {n + 1}", image="example.png") for n in (0, 1)}
    given |= {"clip": clip, "vae": vae, "audio_vae": audio_vae}
    prompt = "The subject of <Picture 1> walks through the place in <Picture 2>. Footsteps and wind."
    made = s.add(
        "MiniMaxH3ReferenceToVideo", "Size and length", **given, prompt=prompt, width=864, height=480, length=719
    )
    h3_sampler(s, made, model=model, vae=vae, audio_vae=audio_vae)


def ltx2_from_image(s: Sheet) -> None:
    s.note = (
        "**Half a minute of LTX-2.3 from an image**, in two stages, with sound.\n\nThe video is twice the **Size**. "
        "**Frames** is a multiple of 8, plus 1. Needs ComfyUI 0.33 or newer."
    )
    s.folding = True
    model, clip, vae, audio_vae = _ltx2_files(s)
    upscaler = loader(s, "LatentUpscaleModelLoader", "model_name", "ltx-2.3-spatial-upscaler-x2-1.1")
    s.folding = False
    s.group("Size and length")
    frames = s.add("PrimitiveInt", "Frames", value=753)
    video = s.add("EmptyLTXVLatentVideo", "Size", width=640, height=352, length=frames)
    prompts, image = prompt_pair(s, clip, _MOVES), s.add("LoadImage", "Start image", image="example.png")
    s.group("Two stages")
    s.folding = True
    both = s.add("LTXVConditioning", **prompts, frame_rate=25)
    image = s.add("LTXVPreprocess", image=image, img_compression=18)
    audio = s.add("LTXVEmptyLatentAudio", audio_vae=audio_vae, frames_number=frames, frame_rate=25)
    given = {"guider": s.add("CFGGuider", model=model, positive=both, negative=both[1], cfg=1.0)}
    given |= {"sampler": s.add("KSamplerSelect", sampler_name="euler"), "pool": s.add("SparSPPool", "Pool")}

    def stage(picture: Output, sound: Output, strength: float, sigmas: str, seed: int) -> dict[str, Output]:
        picture = s.add("LTXVImgToVideoInplace", vae=vae, image=image, latent=picture, strength=strength)
        own = {"latent_image": s.add("LTXVConcatAVLatent", video_latent=picture, audio_latent=sound)}
        return (
            given
            | own
            | {"sigmas": s.add("ManualSigmas", sigmas=sigmas), "noise": s.add("RandomNoise", noise_seed=seed)}
        )

    first = s.add("SparSPSamplerCustomAdvanced", "First stage", **stage(video, audio, 0.7, _SIGMAS, 1))
    parts = s.add("LTXVSeparateAVLatent", av_latent=first)
    larger = s.add("LTXVLatentUpsampler", samples=parts, upscale_model=upscaler, vae=vae)
    second = stage(larger, parts[1], 1.0, "0.85, 0.7250, 0.4219, 0.0", 42) | {"vae": vae, "audio_vae": audio_vae}
    s.folding = False
    s.group("Sample")
    s.add("SparSPSamplerCustomAdvanced", "Sampler", **second, filename_prefix=f"video/{s.name}")
