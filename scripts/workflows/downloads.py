"""Each model file that a workflow loads: its folder and its address, as the stock templates give them."""

_WAN21 = "Comfy-Org/Wan_2.1_ComfyUI_repackaged/resolve/main/split_files"
_WAN22 = "Comfy-Org/Wan_2.2_ComfyUI_Repackaged/resolve/main/split_files"
_HUNYUAN = "Comfy-Org/HunyuanVideo_repackaged/resolve/main/split_files"
_HUNYUAN15 = "Comfy-Org/HunyuanVideo_1.5_repackaged/resolve/main/split_files"
_KIJAI = "Kijai/WanVideo_comfy/resolve/main"
_FLUX_TEXT = "comfyanonymous/flux_text_encoders/resolve/main"
_LTX23 = "Comfy-Org/ltx-2.3/resolve/main/split_files"
_H3 = "Comfy-Org/MiniMax-H3/resolve/main"
_FILES = [
    ("text_encoders", f"{_WAN21}/text_encoders/umt5_xxl_fp8_e4m3fn_scaled"),
    ("vae", f"{_WAN21}/vae/wan_2.1_vae"),
    ("vae", f"{_WAN22}/vae/wan2.2_vae"),
    ("diffusion_models", f"{_WAN21}/diffusion_models/wan2.1_t2v_1.3B_fp16"),
    ("diffusion_models", f"{_WAN22}/diffusion_models/wan2.2_ti2v_5B_fp16"),
    *(("diffusion_models", f"{_WAN22}/diffusion_models/wan2.2_i2v_{n}_noise_14B_fp8_scaled") for n in ("high", "low")),
    *(("loras", f"{_WAN22}/loras/wan2.2_i2v_lightx2v_4steps_lora_v1_{n}_noise") for n in ("high", "low")),
    ("diffusion_models", "Kijai/WanVideo_comfy_fp8_scaled/resolve/main/I2V/Wan2_1-I2V-14B-480p_fp8_e4m3fn_scaled_KJ"),
    ("loras", f"{_KIJAI}/Lightx2v/lightx2v_I2V_14B_480p_cfg_step_distill_rank64_bf16"),
    ("vae", f"{_KIJAI}/Wan2_1_VAE_bf16"),
    ("model_patches", f"{_WAN21}/model_patches/wan2.1_infiniteTalk_single_fp16"),
    ("audio_encoders", "Kijai/wav2vec2_safetensors/resolve/main/wav2vec2-chinese-base_fp16"),
    ("text_encoders", f"{_FLUX_TEXT}/t5xxl_fp16"),
    ("checkpoints", "Lightricks/LTX-Video/resolve/main/ltx-video-2b-v0.9"),
    ("text_encoders", f"{_FLUX_TEXT}/clip_l"),
    ("text_encoders", f"{_HUNYUAN}/text_encoders/llava_llama3_fp8_scaled"),
    ("diffusion_models", f"{_HUNYUAN}/diffusion_models/hunyuan_video_t2v_720p_bf16"),
    ("vae", f"{_HUNYUAN}/vae/hunyuan_video_vae_bf16"),
    ("text_encoders", f"{_HUNYUAN15}/text_encoders/qwen_2.5_vl_7b_fp8_scaled"),
    ("text_encoders", f"{_HUNYUAN15}/text_encoders/byt5_small_glyphxl_fp16"),
    ("diffusion_models", f"{_HUNYUAN15}/diffusion_models/hunyuanvideo1.5_720p_t2v_fp16"),
    ("vae", f"{_HUNYUAN15}/vae/hunyuanvideo15_vae_fp16"),
    ("checkpoints", "Lightricks/LTX-2.3-fp8/resolve/main/ltx-2.3-22b-dev-fp8"),
    ("loras", f"{_LTX23}/loras/ltx_2.3_22b_distilled_1.1_lora_dynamic_fro09_avg_rank_111_bf16"),
    ("text_encoders", "Comfy-Org/ltx-2/resolve/main/split_files/text_encoders/gemma_3_12B_it_fp4_mixed"),
    ("diffusion_models", f"{_H3}/diffusion_models/minimax_h3_fl2va_pruned_int8_convrot"),
    ("diffusion_models", f"{_H3}/diffusion_models/minimax_h3_ref2va_pruned_int8_convrot"),
    ("latent_upscale_models", "Lightricks/LTX-2.3/resolve/main/ltx-2.3-spatial-upscaler-x2-1.1"),
    ("text_encoders", f"{_H3}/text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq"),
    ("vae", f"{_H3}/vae/minimax_h3_video_vae_fp16"),
    ("vae", f"{_H3}/vae/minimax_h3_audio_vae_fp32"),
]
DOWNLOADS = {
    f"{path.rpartition('/')[2]}.safetensors": (folder, f"https://huggingface.co/{path}.safetensors")
    for folder, path in _FILES
}
