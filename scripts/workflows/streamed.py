"""The workflows with SparSP Sampler."""

from typing import Any

from scripts.workflows.parts import loader, prompt_pair, save
from scripts.workflows.sheet import Sheet
from testkit.graph import Output


def _wan_files(s: Sheet, model: str | None, shift: float, vae: str = "wan_2.1_vae") -> tuple[Any, Output, Output]:
    s.group("Models")
    shifted = model and s.add("ModelSamplingSD3", model=loader(s, "UNETLoader", "unet_name", model), shift=shift)
    clip = loader(s, "CLIPLoader", "clip_name", "umt5_xxl_fp8_e4m3fn_scaled", type="wan")
    return shifted, clip, loader(s, "VAELoader", "vae_name", vae)


def wan_length(s: Sheet, prompts: dict[str, Output], vae: Output, **settings: Any) -> dict[str, Output]:
    made = s.add("SparSPWanLongVideo", "Size and length", **prompts, vae=vae, **settings)
    return {"positive": made, "negative": made[1], "latent_image": made[2], "vae": vae}


def sampler(s: Sheet, devices: str = "auto", /, **inputs: Any) -> Output:
    s.group("Devices")
    pool = s.add("SparSPPool", "Pool", devices=devices)
    s.folding = False
    s.group("Sample and watch")
    return s.add(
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
        loader(s, "UNETLoader", "unet_name", "sparsp_toy_wan"),
        loader(s, "VAELoader", "vae_name", "sparsp_toy_vae"),
    )
    s.group("What to make")
    prompt = s.add("SparSPToyPrompt", "Prompt")
    made = wan_length(s, {"positive": prompt, "negative": prompt[1]}, vae, width=64, height=64, seconds=20)
    sampler(s, "cpu,cpu", model=model, **made, steps=20, cfg=1.0)


def wan21_one_minute(s: Sheet) -> None:
    s.note = (
        "**A minute from Wan 2.1 1.3B**, with DualParal's published recipe and radial attention.\n\n"
        "The recipe needs its 50 steps, and its first final block comes late."
    )
    model, clip, vae = _wan_files(s, "wan2.1_t2v_1.3B_fp16", shift=3.0)
    made = wan_length(s, prompt_pair(s, clip), vae, seconds=60)
    s.group("Devices")
    blocks = s.add(
        "SparSPBlocks", "Blocks", context_mode="paper", block_latents=8, context_latents=8, lookahead_latents=8
    )
    attention = s.add("SparSPAttention", "Attention")
    sampler(s, model=model, **made, steps=50, cfg=5.0, sampler_name="uni_pc", blocks=blocks, attention=attention)


def wan22_files(s: Sheet) -> tuple[list[Output], Output, Output]:
    s.group("Models")
    experts = []
    for noise in ("high", "low"):
        model = loader(
            s, "UNETLoader", "unet_name", f"wan2.2_i2v_{noise}_noise_14B_fp8_scaled", f"{noise.title()}-noise expert"
        )
        model = loader(
            s, "LoraLoaderModelOnly", "lora_name", f"wan2.2_i2v_lightx2v_4steps_lora_v1_{noise}_noise", model=model
        )
        experts.append(s.add("ModelSamplingSD3", model=model, shift=5.0))
    _, clip, vae = _wan_files(s, None, 0)
    return experts, clip, vae


def _wan22_i2v(s: Sheet, seconds: int) -> None:
    experts, clip, vae = wan22_files(s)
    s.group("Devices")  # here, where there is room for it
    prompts = prompt_pair(s, clip, "The subject moves naturally while the camera circles slowly.")
    image = s.add("LoadImage", "Start image", image="example.png")
    made = wan_length(s, prompts, vae, width=640, height=640, seconds=seconds, start_image=image)
    sampler(s, model=experts[0], low_noise_model=experts[1], **made, steps=4, cfg=1.0)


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
    made = wan_length(s, prompt_pair(s, clip), vae, width=1280, height=704, seconds=10, fps=24, start_image=image)
    sampler(s, model=model, **made, steps=20, cfg=5.0, sampler_name="uni_pc")


def prompt_timeline(s: Sheet) -> None:
    s.note = (
        "**Three prompts in one video.** Each timeline node says when its prompt takes over. Chain more in time order."
    )
    model, clip, vae = _wan_files(s, "wan2.1_t2v_1.3B_fp16", shift=8.0)
    prompts = prompt_pair(s, clip)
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
    sampler(s, model=model, **wan_length(s, prompts, vae, seconds=24), steps=30, cfg=6.0, sampler_name="uni_pc")


def video_to_video(s: Sheet) -> None:
    s.note = "**Restyle a video.**\n\nSet the sampler's `fps` to match your video. A lower `denoise` keeps more of it."
    model, clip, vae = _wan_files(s, "wan2.1_t2v_1.3B_fp16", shift=8.0)
    prompts = prompt_pair(s, clip, "A watercolour painting, with soft edges and visible paper.")
    s.group("Your video")
    frames = s.add("GetVideoComponents", video=s.add("LoadVideo", "Video", file="your_video.mp4"))
    scaled = s.add("ImageScale", image=frames, upscale_method="bilinear", width=832, height=480, crop="center")
    latent = s.add("VAEEncode", pixels=scaled, vae=vae)
    sampler(s, model=model, **prompts, latent_image=latent, vae=vae, steps=20, cfg=6.0, denoise=0.5)


def infinite_talk(s: Sheet) -> None:
    s.note = (
        "**Twenty seconds of speech from one portrait**, with InfiniteTalk.\n\nSet `length` to 25 frames for each "
        "second of speech, and leave `previous_frames` unconnected. Needs ComfyUI 0.33 or newer."
    )
    s.group("Models")
    model = loader(s, "UNETLoader", "unet_name", "Wan2_1-I2V-14B-480p_fp8_e4m3fn_scaled_KJ")
    lora = "lightx2v_I2V_14B_480p_cfg_step_distill_rank64_bf16"
    given = {"model": loader(s, "LoraLoaderModelOnly", "lora_name", lora, model=model)}
    given["model_patch"] = loader(s, "ModelPatchLoader", "name", "wan2.1_infiniteTalk_single_fp16")
    encoder = loader(s, "AudioEncoderLoader", "audio_encoder_name", "wav2vec2-chinese-base_fp16")
    _, clip, vae = _wan_files(s, None, 0, vae="Wan2_1_VAE_bf16")
    s.group("What to make")
    given["start_image"] = s.add("LoadImage", "Portrait", image="example.png")
    speech = s.add("LoadAudio", "Speech", audio="your_speech.wav")
    given["positive"] = s.add("CLIPTextEncode", "Prompt", clip=clip, text="A person talks to the camera.")
    given["negative"] = s.add("ConditioningZeroOut", conditioning=given["positive"])
    given["audio_encoder_output_1"] = s.add("AudioEncoderEncode", audio_encoder=encoder, audio=speech)
    talk = s.add("WanInfiniteTalkToVideo", "Size and length", **given, vae=vae, length=501)
    made = {"model": talk, "positive": talk[1], "negative": talk[2], "latent_image": talk[3], "vae": vae}
    silent = sampler(s, **made, steps=6, cfg=1.0, scheduler="normal", save_output=False)
    s.group("Add the speech")
    save(s, s.add("GetVideoComponents", video=silent[1]), speech, fps=25)


def ltx_video_long(s: Sheet) -> None:
    s.note = "**Twenty seconds from LTX-Video**, streamed.\n\nNeeds ComfyUI 0.3.75 or newer."
    s.group("Models")
    model = loader(s, "CheckpointLoaderSimple", "ckpt_name", "ltx-video-2b-v0.9")
    clip = loader(s, "CLIPLoader", "clip_name", "t5xxl_fp16", type="ltxv")
    both = s.add("LTXVConditioning", **prompt_pair(s, clip))
    latent = s.add("EmptyLTXVLatentVideo", "Size and length", length=497)
    sampler(s, model=model, positive=both, negative=both[1], latent_image=latent, vae=model[2], steps=30, cfg=3.0)
