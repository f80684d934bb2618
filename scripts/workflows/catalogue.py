"""The shipped workflows."""

from typing import Any

from scripts.graph import Output
from scripts.workflows.sheet import Sheet

_WAN21 = "Comfy-Org/Wan_2.1_ComfyUI_repackaged/resolve/main/split_files"
_WAN22 = "Comfy-Org/Wan_2.2_ComfyUI_Repackaged/resolve/main/split_files"
_HUNYUAN = "Comfy-Org/HunyuanVideo_repackaged/resolve/main/split_files"
_FLUX_TEXT = "comfyanonymous/flux_text_encoders/resolve/main"
_H3 = "Comfy-Org/MiniMax-H3/resolve/main"
_FILES = [
    ("text_encoders", f"{_WAN21}/text_encoders/umt5_xxl_fp8_e4m3fn_scaled"),
    ("vae", f"{_WAN21}/vae/wan_2.1_vae"),
    ("vae", f"{_WAN22}/vae/wan2.2_vae"),
    ("diffusion_models", f"{_WAN21}/diffusion_models/wan2.1_t2v_1.3B_fp16"),
    ("diffusion_models", f"{_WAN22}/diffusion_models/wan2.2_ti2v_5B_fp16"),
    *(("diffusion_models", f"{_WAN22}/diffusion_models/wan2.2_i2v_{n}_noise_14B_fp8_scaled") for n in ("high", "low")),
    *(("loras", f"{_WAN22}/loras/wan2.2_i2v_lightx2v_4steps_lora_v1_{n}_noise") for n in ("high", "low")),
    ("text_encoders", f"{_FLUX_TEXT}/t5xxl_fp16"),
    ("checkpoints", "Lightricks/LTX-Video/resolve/main/ltx-video-2b-v0.9"),
    ("text_encoders", f"{_FLUX_TEXT}/clip_l"),
    ("text_encoders", f"{_HUNYUAN}/text_encoders/llava_llama3_fp8_scaled"),
    ("diffusion_models", f"{_HUNYUAN}/diffusion_models/hunyuan_video_t2v_720p_bf16"),
    ("vae", f"{_HUNYUAN}/vae/hunyuan_video_vae_bf16"),
    ("checkpoints", "Lightricks/LTX-2.3-fp8/resolve/main/ltx-2.3-22b-dev-fp8"),
    ("text_encoders", "Comfy-Org/ltx-2/resolve/main/split_files/text_encoders/gemma_3_12B_it_fp4_mixed"),
    ("diffusion_models", f"{_H3}/diffusion_models/minimax_h3_fl2va_pruned_int8_convrot"),
    ("text_encoders", f"{_H3}/text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq"),
    ("vae", f"{_H3}/vae/minimax_h3_video_vae_fp16"),
    ("vae", f"{_H3}/vae/minimax_h3_audio_vae_fp32"),
]
DOWNLOADS = {
    f"{path.rpartition('/')[2]}.safetensors": (folder, f"https://huggingface.co/{path}.safetensors")
    for folder, path in _FILES
}
_PROMPT = "A small sailing boat crosses a calm lake at dawn. Mist drifts over the water as the camera follows the boat."
_NEGATIVE = "blurry, overexposed, still picture, subtitles, watermark, distorted"


def _loader(s: Sheet, kind: str, widget: str, file: str, title: str = "", **more: Any) -> Output:
    return s.add(kind, title, **{widget: f"{file}.safetensors"}, **more)


def _wan_files(s: Sheet, model: str | None, shift: float, vae: str = "wan_2.1_vae") -> tuple[Any, Output, Output]:
    s.group("Models")
    shifted = model and s.add("ModelSamplingSD3", model=_loader(s, "UNETLoader", "unet_name", model), shift=shift)
    clip = _loader(s, "CLIPLoader", "clip_name", "umt5_xxl_fp8_e4m3fn_scaled", type="wan")
    return shifted, clip, _loader(s, "VAELoader", "vae_name", vae)


def _prompts(s: Sheet, clip: Output, text: str = _PROMPT) -> dict[str, Output]:
    s.group("What to make")
    positive = s.add("CLIPTextEncode", "Prompt", clip=clip, text=text)
    return {"positive": positive, "negative": s.add("CLIPTextEncode", "Negative prompt", clip=clip, text=_NEGATIVE)}


def _length(s: Sheet, prompts: dict[str, Output], vae: Output, **settings: Any) -> dict[str, Output]:
    made = s.add("SparSPWanLongVideo", "Size and length", **prompts, vae=vae, **settings)
    return {"positive": made, "negative": made[1], "latent_image": made[2], "vae": vae}


def _sampler(s: Sheet, devices: str = "auto", /, **inputs: Any) -> None:
    s.group("Devices")
    pool = s.add("SparSPPool", "Pool", devices=devices)
    s.group("Sample and watch")
    s.add(
        "SparSPSampler",
        "Sampler",
        **{"seed": 1, "scheduler": "simple", **inputs},
        pool=pool,
        filename_prefix=f"video/{s.name}",
    )


def toy_demo(s: Sheet) -> None:
    s.note = (
        "**A toy that needs no download.** It draws one moving shape, 64 pixels wide, on two CPU workers.\n\n"
        "The toy has a VAE of its own, so its draft has the right motion but the wrong colours."
    )
    s.group("Models")
    model, vae = (
        _loader(s, "UNETLoader", "unet_name", "sparsp_toy_wan"),
        _loader(s, "VAELoader", "vae_name", "sparsp_toy_vae"),
    )
    s.group("What to make")
    prompt = s.add("SparSPToyPrompt", "Prompt")
    made = _length(s, {"positive": prompt, "negative": prompt[1]}, vae, width=64, height=64, seconds=20)
    _sampler(s, "cpu,cpu", model=model, **made, steps=20, cfg=1.0)


def wan21_one_minute(s: Sheet) -> None:
    s.note = (
        "**A minute from Wan 2.1 1.3B**, with DualParal's published recipe and radial attention.\n\n"
        "The recipe needs its 50 steps, and its first final block comes late."
    )
    model, clip, vae = _wan_files(s, "wan2.1_t2v_1.3B_fp16", shift=3.0)
    made = _length(s, _prompts(s, clip), vae, seconds=60)
    s.group("Devices")
    blocks = s.add(
        "SparSPBlocks", "Blocks", context_mode="paper", block_latents=8, context_latents=8, lookahead_latents=8
    )
    attention = s.add("SparSPAttention", "Attention")
    _sampler(s, model=model, **made, steps=50, cfg=5.0, sampler_name="uni_pc", blocks=blocks, attention=attention)


def _wan22_i2v(s: Sheet, seconds: int) -> None:
    s.group("Models")
    experts = []
    for noise in ("high", "low"):
        model = _loader(
            s, "UNETLoader", "unet_name", f"wan2.2_i2v_{noise}_noise_14B_fp8_scaled", f"{noise.title()}-noise expert"
        )
        model = _loader(
            s, "LoraLoaderModelOnly", "lora_name", f"wan2.2_i2v_lightx2v_4steps_lora_v1_{noise}_noise", model=model
        )
        experts.append(s.add("ModelSamplingSD3", model=model, shift=5.0))
    _, clip, vae = _wan_files(s, None, 0)
    s.group("What to make")
    image = s.add("LoadImage", "Start image", image="example.png")
    prompts = _prompts(s, clip, "The subject moves naturally while the camera circles slowly.")
    made = _length(s, prompts, vae, width=640, height=640, seconds=seconds, start_image=image)
    _sampler(s, model=experts[0], low_noise_model=experts[1], **made, steps=4, cfg=1.0)


def wan22_i2v_five_seconds(s: Sheet) -> None:
    s.note = (
        "**Wan 2.2 14B, image to video, 4 steps.** Both experts go into one sampler.\n\nIt is the stock video, "
        "made on all your GPUs."
    )
    _wan22_i2v(s, 5)


def wan22_i2v_one_minute(s: Sheet) -> None:
    s.note = (
        "**Wan 2.2 14B, a minute from one image, 4 steps.** Every window sees the start image, so it keeps the subject."
    )
    _wan22_i2v(s, 60)


def wan22_5b(s: Sheet) -> None:
    s.note = "**Wan 2.2 5B, ten seconds from an image.**\n\nDisconnect the image for text to video."
    model, clip, vae = _wan_files(s, "wan2.2_ti2v_5B_fp16", shift=8.0, vae="wan2.2_vae")
    s.group("What to make")
    image = s.add("LoadImage", "Start image", image="example.png")
    made = _length(s, _prompts(s, clip), vae, width=1280, height=704, seconds=10, fps=24, start_image=image)
    _sampler(s, model=model, **made, steps=20, cfg=5.0, sampler_name="uni_pc")


def prompt_timeline(s: Sheet) -> None:
    s.note = (
        "**Three prompts in one video.** Each timeline node says when its prompt takes over. Chain more in time order."
    )
    model, clip, vae = _wan_files(s, "wan2.1_t2v_1.3B_fp16", shift=8.0)
    prompts = _prompts(s, clip)
    s.group("Later prompts")
    for start, text in (
        (8, "Dark clouds gather over the lake and wind fills the sail."),
        (16, "Heavy rain falls on the boat."),
    ):
        later = s.add("CLIPTextEncode", f"Prompt from {start} s", clip=clip, text=text)
        prompts["positive"] = s.add(
            "SparSPPromptTimeline", conditioning=later, previous=prompts["positive"], start_seconds=start
        )
    s.group("What to make")
    _sampler(s, model=model, **_length(s, prompts, vae, seconds=24), steps=30, cfg=6.0, sampler_name="uni_pc")


def video_to_video(s: Sheet) -> None:
    s.note = "**Restyle a video.**\n\nSet the sampler's `fps` to match your video. A lower `denoise` keeps more of it."
    model, clip, vae = _wan_files(s, "wan2.1_t2v_1.3B_fp16", shift=8.0)
    prompts = _prompts(s, clip, "A watercolour painting, with soft edges and visible paper.")
    s.group("Your video")
    frames = s.add("GetVideoComponents", video=s.add("LoadVideo", "Video", file="your_video.mp4"))
    scaled = s.add("ImageScale", image=frames, upscale_method="bilinear", width=832, height=480, crop="center")
    latent = s.add("VAEEncode", pixels=scaled, vae=vae)
    _sampler(s, model=model, **prompts, latent_image=latent, vae=vae, steps=20, cfg=6.0, denoise=0.5)


def ltx_video_long(s: Sheet) -> None:
    s.note = "**Twenty seconds from LTX-Video**, streamed.\n\nNeeds ComfyUI 0.3.75 or newer."
    s.group("Models")
    model = _loader(s, "CheckpointLoaderSimple", "ckpt_name", "ltx-video-2b-v0.9")
    clip = _loader(s, "CLIPLoader", "clip_name", "t5xxl_fp16", type="ltxv")
    both = s.add("LTXVConditioning", **_prompts(s, clip))
    latent = s.add("EmptyLTXVLatentVideo", "Size and length", length=497)
    _sampler(s, model=model, positive=both, negative=both[1], latent_image=latent, vae=model[2], steps=30, cfg=3.0)


def _pooled(s: Sheet, model: Output) -> Output:
    s.group("Sample")
    return s.add("SparSPModel", model=model, pool=s.add("SparSPPool", "Pool"))


def _custom(s: Sheet, guider: Output, sigmas: Output, latent: Output, sampler: str = "euler") -> Output:
    noise, chosen = s.add("RandomNoise", noise_seed=1), s.add("KSamplerSelect", sampler_name=sampler)
    samples = s.add(
        "SamplerCustomAdvanced", noise=noise, guider=guider, sampler=chosen, sigmas=sigmas, latent_image=latent
    )
    s.group("Decode and save")
    return samples


def _save(s: Sheet, frames: Output, audio: Output | None = None) -> None:
    s.add(
        "SaveVideo", video=s.add("CreateVideo", images=frames, audio=audio, fps=24), filename_prefix=f"video/{s.name}"
    )


def hunyuan_video(s: Sheet) -> None:
    s.note = (
        "**HunyuanVideo on all your GPUs.** SparSP Model goes before the stock sampler.\n\nNeeds ComfyUI 0.3.75 or "
        "newer."
    )
    s.group("Models")
    model = s.add(
        "ModelSamplingSD3", model=_loader(s, "UNETLoader", "unet_name", "hunyuan_video_t2v_720p_bf16"), shift=7.0
    )
    clip = _loader(
        s,
        "DualCLIPLoader",
        "clip_name1",
        "clip_l",
        clip_name2="llava_llama3_fp8_scaled.safetensors",
        type="hunyuan_video",
    )
    vae = _loader(s, "VAELoader", "vae_name", "hunyuan_video_vae_bf16")
    s.group("What to make")
    prompt = s.add(
        "FluxGuidance", conditioning=s.add("CLIPTextEncode", "Prompt", clip=clip, text=_PROMPT), guidance=6.0
    )
    latent = s.add("EmptyHunyuanLatentVideo", "Size and length", length=73)
    guider = s.add("BasicGuider", model=_pooled(s, model), conditioning=prompt)
    samples = _custom(s, guider, s.add("BasicScheduler", model=model, scheduler="simple"), latent)
    _save(s, s.add("VAEDecodeTiled", samples=samples, vae=vae, tile_size=256))


def ltx2_with_audio(s: Sheet) -> None:
    s.note = (
        "**LTX-2.3, video and sound, on all your GPUs.** SparSP Model goes before the stock guider.\n\nNeeds "
        "ComfyUI 0.33 or newer."
    )
    s.group("Models")
    file = "ltx-2.3-22b-dev-fp8"
    model, audio_vae = (
        _loader(s, kind, "ckpt_name", file) for kind in ("CheckpointLoaderSimple", "LTXVAudioVAELoader")
    )
    clip = _loader(s, "LTXAVTextEncoderLoader", "ckpt_name", file, text_encoder="gemma_3_12B_it_fp4_mixed.safetensors")
    both = s.add("LTXVConditioning", **_prompts(s, clip), frame_rate=24)
    video, audio = (
        s.add("EmptyLTXVLatentVideo", "Size and length"),
        s.add("LTXVEmptyLatentAudio", audio_vae=audio_vae, frame_rate=24),
    )
    latent = s.add("LTXVConcatAVLatent", video_latent=video, audio_latent=audio)
    guider = s.add("CFGGuider", model=_pooled(s, model), positive=both, negative=both[1], cfg=4.0)
    parts = s.add("LTXVSeparateAVLatent", av_latent=_custom(s, guider, s.add("LTXVScheduler", latent=video), latent))
    _save(
        s,
        s.add("VAEDecode", samples=parts, vae=model[2]),
        s.add("LTXVAudioVAEDecode", samples=parts[1], audio_vae=audio_vae),
    )


def minimax_h3(s: Sheet) -> None:
    s.note = (
        "**MiniMax H3, video and sound, on all your GPUs.** SparSP Model goes before the stock guider.\n\nNeeds "
        "ComfyUI 0.33 or newer."
    )
    s.group("Models")
    model = _loader(s, "UNETLoader", "unet_name", "minimax_h3_fl2va_pruned_int8_convrot")
    clip = _loader(s, "CLIPLoader", "clip_name", "qwen3vl_32b_minimax_h3_nvfp4_awq", type="minimax")
    vae, audio_vae = (
        _loader(s, "VAELoader", "vae_name", f"minimax_h3_{name}") for name in ("video_vae_fp16", "audio_vae_fp32")
    )
    s.group("What to make")
    made = s.add("MiniMaxH3ImageToVideo", "Size and length", clip=clip, vae=vae, prompt=_PROMPT, width=864, height=480)
    guider = s.add("BasicGuider", model=_pooled(s, model), conditioning=made)
    samples = _custom(s, guider, s.add("BasicScheduler", model=model, scheduler="simple"), made[1], "res_multistep")
    _save(s, s.add("VAEDecode", samples=samples, vae=vae), s.add("VAEDecodeAudio", samples=samples, vae=audio_vae))


WORKFLOWS = (
    toy_demo,
    wan21_one_minute,
    wan22_i2v_five_seconds,
    wan22_i2v_one_minute,
    wan22_5b,
    prompt_timeline,
    video_to_video,
    ltx_video_long,
    hunyuan_video,
    ltx2_with_audio,
    minimax_h3,
)
