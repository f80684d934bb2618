"""The workflows with a stock sampler between SparSP Model and SparSP VAE Decode."""

from scripts.workflows.parts import PROMPT, loader, minimax_h3_files, prompt_pair, save
from scripts.workflows.sheet import Sheet
from testkit.graph import Output


def _pooled(s: Sheet, model: Output) -> tuple[Output, Output]:
    s.group("Sample")
    pool = s.add("SparSPPool", "Pool")
    return s.add("SparSPModel", model=model, pool=pool), pool


def _custom(s: Sheet, guider: Output, sigmas: Output, latent: Output, sampler: str = "euler") -> Output:
    noise, chosen = s.add("RandomNoise", noise_seed=1), s.add("KSamplerSelect", sampler_name=sampler)
    samples = s.add(
        "SamplerCustomAdvanced", noise=noise, guider=guider, sampler=chosen, sigmas=sigmas, latent_image=latent
    )
    s.group("Decode and save")
    return samples


def hunyuan_video(s: Sheet) -> None:
    s.note = (
        "**HunyuanVideo on all your GPUs.** SparSP Model goes before the stock sampler.\n\nNeeds ComfyUI 0.3.75 or "
        "newer."
    )
    s.group("Models")
    model = s.add(
        "ModelSamplingSD3", model=loader(s, "UNETLoader", "unet_name", "hunyuan_video_t2v_720p_bf16"), shift=7.0
    )
    clip = loader(
        s,
        "DualCLIPLoader",
        "clip_name1",
        "clip_l",
        clip_name2="llava_llama3_fp8_scaled.safetensors",
        type="hunyuan_video",
    )
    vae = loader(s, "VAELoader", "vae_name", "hunyuan_video_vae_bf16")
    s.group("What to make")
    prompt = s.add("FluxGuidance", conditioning=s.add("CLIPTextEncode", "Prompt", clip=clip, text=PROMPT), guidance=6.0)
    latent = s.add("EmptyHunyuanLatentVideo", "Size and length", length=73)
    spread, pool = _pooled(s, model)
    guider = s.add("BasicGuider", model=spread, conditioning=prompt)
    samples = _custom(s, guider, s.add("BasicScheduler", model=model, scheduler="simple"), latent)
    save(s, s.add("SparSPVAEDecode", samples=samples, vae=vae, pool=pool))


def hunyuan_video_15(s: Sheet) -> None:
    s.note = "**HunyuanVideo 1.5 at 720p, on all your GPUs.** SparSP Model goes before the stock guider."
    s.group("Models")
    model = loader(s, "UNETLoader", "unet_name", "hunyuanvideo1.5_720p_t2v_fp16")
    model = s.add("ModelSamplingSD3", model=model, shift=7.0)
    glyphs = {"clip_name2": "byt5_small_glyphxl_fp16.safetensors", "type": "hunyuan_video_15"}
    clip = loader(s, "DualCLIPLoader", "clip_name1", "qwen_2.5_vl_7b_fp8_scaled", **glyphs)
    vae = loader(s, "VAELoader", "vae_name", "hunyuanvideo15_vae_fp16")
    prompts = prompt_pair(s, clip, negative="")
    latent = s.add("EmptyHunyuanVideo15Latent", "Size and length", width=1280, height=720, length=121)
    spread, pool = _pooled(s, model)
    guider = s.add("CFGGuider", model=spread, **prompts, cfg=6.0)
    sigmas = s.add("BasicScheduler", model=model, scheduler="simple", steps=20)
    save(s, s.add("SparSPVAEDecode", samples=_custom(s, guider, sigmas, latent), vae=vae, pool=pool))


def ltx2_with_audio(s: Sheet) -> None:
    s.note = (
        "**LTX-2.3, video and sound, on all your GPUs.** SparSP Model goes before the stock guider.\n\nNeeds "
        "ComfyUI 0.33 or newer."
    )
    s.group("Models")
    file = "ltx-2.3-22b-dev-fp8"
    model, audio_vae = (loader(s, kind, "ckpt_name", file) for kind in ("CheckpointLoaderSimple", "LTXVAudioVAELoader"))
    clip = loader(s, "LTXAVTextEncoderLoader", "ckpt_name", file, text_encoder="gemma_3_12B_it_fp4_mixed.safetensors")
    both = s.add("LTXVConditioning", **prompt_pair(s, clip), frame_rate=24)
    video, audio = (
        s.add("EmptyLTXVLatentVideo", "Size and length"),
        s.add("LTXVEmptyLatentAudio", audio_vae=audio_vae, frame_rate=24),
    )
    latent = s.add("LTXVConcatAVLatent", video_latent=video, audio_latent=audio)
    spread, pool = _pooled(s, model)
    guider = s.add("CFGGuider", model=spread, positive=both, negative=both[1], cfg=4.0)
    parts = s.add("LTXVSeparateAVLatent", av_latent=_custom(s, guider, s.add("LTXVScheduler", latent=video), latent))
    save(
        s,
        s.add("SparSPVAEDecode", samples=parts, vae=model[2], pool=pool),
        s.add("LTXVAudioVAEDecode", samples=parts[1], audio_vae=audio_vae),
    )


def minimax_h3(s: Sheet) -> None:
    s.note = (
        "**MiniMax H3, video and sound, on all your GPUs.** SparSP Model goes before the stock guider.\n\nNeeds "
        "ComfyUI 0.33 or newer."
    )
    model, clip, vae, audio_vae = minimax_h3_files(s)
    s.group("What to make")
    made = s.add("MiniMaxH3ImageToVideo", "Size and length", clip=clip, vae=vae, prompt=PROMPT, width=864, height=480)
    spread, pool = _pooled(s, model)
    guider = s.add("BasicGuider", model=spread, conditioning=made)
    samples = _custom(s, guider, s.add("BasicScheduler", model=model, scheduler="simple"), made[1], "res_multistep")
    frames = s.add("SparSPVAEDecode", samples=samples, vae=vae, pool=pool)
    save(s, frames, s.add("VAEDecodeAudio", samples=samples, vae=audio_vae))
