"""Puts tiny models and sizes into a prompt that names real ones."""

from testkit import random_models

NARROW_VAES = {
    "hunyuan_video_vae": ("hunyuan", 32),
    "hunyuanvideo15": ("hunyuan15", 4),
    "minimax_h3_video": ("minimax", 64),
}
STAND_INS = {
    "AudioEncoderLoader": "TestAudioEncoder",
    "ModelPatchLoader": "TestTalkPatch",
    "LatentUpscaleModelLoader": "TestLatentUpscaler",
}


def tiny_weights(file):
    if file.startswith(("Wan2_1-I2V", "lightx2v_I2V")):  # InfiniteTalk has forty heads, and Wan's are 128 wide
        return random_models.wan(5, 2, in_dim=36), None
    if file.startswith("hunyuanvideo1.5"):
        return random_models.hunyuan15(1, 2), None
    if "ltx" in file:
        return random_models.ltx(audio=file.startswith(("ltx-2", "ltx_2")), layers=2)
    if file.startswith(("hunyuan", "minimax")):
        return (random_models.hunyuan(1, (1, 1)) if "hunyuan" in file else random_models.minimax(1, 2)), None
    channels = {"in_dim": 48, "out_dim": 48} if "5B" in file else {"in_dim": 36 if "i2v" in file else 16}
    return random_models.wan(1, 2, seed=len(file), **channels), None


def shrink(node, name, models):
    kind, inputs = node["class_type"], node["inputs"]
    file = next((value for value in inputs.values() if str(value).endswith(".safetensors")), "")
    if kind in ("UNETLoader", "CheckpointLoaderSimple"):
        weights, config = tiny_weights(file)
        random_models.save(weights, models / "diffusion_models" / file, config)
        node.update(class_type="TestCheckpoint", inputs={"unet_name": file})
    elif kind == "LoraLoader":  # of a prompt's enhancer, which is off
        node.update(class_type="TestClip", inputs={"width": 64, "masked": False})
    elif kind == "TextGenerateLTX2Prompt":
        node.update(class_type="PrimitiveString", inputs={"value": ""})
    elif kind == "LoadImage":
        inputs["image"] = "example.png"
    elif kind == "LoraLoaderModelOnly":
        random_models.save(random_models.lora(tiny_weights(file)[0], 1), models / "loras" / file)
    elif "CLIPLoader" in kind or kind == "LTXAVTextEncoderLoader":
        node.update(
            class_type="TestClip", inputs={"width": 4096 if "umt5" in file else 64, "masked": "CLIPLoader" in kind}
        )
    elif file in ("wan_2.1_vae.safetensors", "Wan2_1_VAE_bf16.safetensors"):
        inputs["vae_name"] = "sparsp_toy_vae.safetensors"
    elif file == "wan2.2_vae.safetensors":
        node.update(class_type="TestWan22Vae", inputs={})
    elif narrow := next((vae for start, vae in NARROW_VAES.items() if file.startswith(start)), None):
        node.update(class_type="TestNarrowVae", inputs={"kind": narrow[0], "width": narrow[1]})
    elif kind.endswith("VAELoader") and name not in ("ltx2_with_audio", "minimax_h3"):
        node.update(class_type="TestAudioVae", inputs={"kind": "minimax" if "minimax" in file else "ltx2"})
    elif kind.endswith("VAELoader"):
        node.update(class_type="TestVae", inputs={"channels": 8, "stride": 1, "cell": 16})
    elif proxy := STAND_INS.get(kind):
        node.update(class_type=proxy, inputs={})
    inputs |= {key: 64 for key in ("width", "height") if key in inputs}
    inputs |= {
        key: value for key, value in (("steps", 2), ("devices", "cpu,cpu")) if isinstance(inputs.get(key), int | str)
    }
    if kind.startswith("EmptyHunyuan"):
        inputs["length"] = 9
    if name == "ltx2_with_audio" and "height" in inputs:  # enough rows for two bands
        inputs["height"] = 128
    if inputs.get("seconds") in (10, 60):
        inputs["seconds"] = 7
    if name == "wan22_5b" and "seconds" in inputs:  # its VAE is large
        inputs |= {"seconds": 0.3, "width": 32, "height": 32}
