"""The long workflows of the models that make sound."""

from scripts.workflows.parts import PROMPT, loader, minimax_h3_files, prompt_pair
from scripts.workflows.sheet import Sheet

_HEARD = f"{PROMPT} Water laps at the hull, and birds call in the distance."
_SIGMAS = "1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875, 0.0"  # the distilled LoRA's own


def ltx2_one_minute(s: Sheet) -> None:
    s.note = (
        "**A minute of LTX-2.3 with sound**, streamed.\n\nSet the length in "
        "**Frames**, as a multiple of 8, plus 1. Needs ComfyUI 0.33 or newer."
    )
    s.group("Models")
    file = "ltx-2.3-22b-dev-fp8"
    stock, audio_vae = (loader(s, kind, "ckpt_name", file) for kind in ("CheckpointLoaderSimple", "LTXVAudioVAELoader"))
    lora = "ltx_2.3_22b_distilled_1.1_lora_dynamic_fro09_avg_rank_111_bf16"
    model = loader(s, "LoraLoaderModelOnly", "lora_name", lora, model=stock, strength_model=0.5)
    clip = loader(s, "LTXAVTextEncoderLoader", "ckpt_name", file, text_encoder="gemma_3_12B_it_fp4_mixed.safetensors")
    both = s.add("LTXVConditioning", **prompt_pair(s, clip, _HEARD), frame_rate=25)
    frames = s.add("PrimitiveInt", "Frames", value=1497)  # the audio node's own widget stops at 1,000
    video = s.add("EmptyLTXVLatentVideo", "Size", width=960, height=544, length=frames)
    audio = s.add("LTXVEmptyLatentAudio", audio_vae=audio_vae, frames_number=frames, frame_rate=25)
    s.group("Sample")
    given = {"model": model, "positive": both, "negative": both[1], "cfg": 1.0, "vae": stock[2], "audio_vae": audio_vae}
    given["latent_image"] = s.add("LTXVConcatAVLatent", video_latent=video, audio_latent=audio)
    given |= {"pool": s.add("SparSPPool", "Pool"), "noise": s.add("RandomNoise", noise_seed=1)}
    given |= {"sampler": s.add("KSamplerSelect", sampler_name="euler"), "sigmas": s.add("ManualSigmas", sigmas=_SIGMAS)}
    s.add("SparSPSamplerCustom", "Sampler", **given, filename_prefix=f"video/{s.name}")


def minimax_h3_one_minute(s: Sheet) -> None:
    s.note = (
        "**A minute of MiniMax H3 with sound**, streamed.\n\nEach part goes on from the last 22 frames and their "
        "sound. Needs ComfyUI 0.33 or newer."
    )
    model, clip, vae, audio_vae = minimax_h3_files(s)
    s.group("What to make")
    size = {"width": 864, "height": 480, "length": 1450}
    made = s.add("MiniMaxH3ImageToVideo", "Size and length", clip=clip, vae=vae, prompt=_HEARD, **size)
    s.group("Sample")
    given = {"model": model, "positive": made, "negative": made, "latent_image": made[1], "cfg": 1.0, "seed": 1}
    given |= {"vae": vae, "audio_vae": audio_vae, "pool": s.add("SparSPPool", "Pool"), "sampler_name": "res_multistep"}
    s.add("SparSPSampler", "Sampler", **given, scheduler="simple", filename_prefix=f"video/{s.name}")
