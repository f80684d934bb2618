"""Quick ways from the model's latents to pictures, as [batch, pictures, height, width, 3] in bytes."""

import functools
import math
from typing import Any

import comfy.sd
import comfy.utils
import folder_paths
import torch
from torch import Tensor

from sparsp_core.video.drafts import Painter
from sparsp_core.video.frames import to_bytes

_FINE_PIXELS = 448  # on the longer side; encoding more would take longer than decoding it


def colours(form: Any, latents: Tensor) -> Tensor:
    """A picture for each latent, by its format's map to colours. Without a map, its first channels are shown."""
    flat = latents.cpu().float().movedim(2, 1).flatten(0, 1)
    if reshape := getattr(form, "latent_rgb_factors_reshape", None):
        flat = reshape(flat)
    if form.latent_rgb_factors is None:
        factors = 0.4 * torch.eye(flat.shape[1], 3)
    else:
        factors = torch.tensor(form.latent_rgb_factors)
    mixed = flat.movedim(1, -1) @ factors + torch.tensor(form.latent_rgb_factors_bias or 0.0)
    return to_bytes((mixed.nan_to_num() + 1) / 2).unflatten(0, (len(latents), -1))


def tiny_decoder(form: Any) -> Painter | None:
    """The one in models/vae_approx that ComfyUI's own previews would take, if it is there. It loads at first use."""
    name = form.taesd_decoder_name
    file = name and next((file for file in folder_paths.get_filename_list("vae_approx") if file.startswith(name)), None)
    if not file:
        return None

    @functools.cache
    def load() -> Any:
        with torch.random.fork_rng([]):
            vae = comfy.sd.VAE(comfy.utils.load_torch_file(folder_paths.get_full_path("vae_approx", file)))
        vae.first_stage_model.show_progress_bar = False
        return vae

    def paint(latents: Tensor) -> Tensor:
        items = []
        for item in latents.split(1):
            frames = load().decode(item)[0].float().movedim(-1, 1)
            frames = torch.nn.functional.avg_pool2d(frames, math.ceil(max(frames.shape[2:]) / _FINE_PIXELS))
            items.append(to_bytes(frames.movedim(1, -1).nan_to_num()))
        return torch.stack(items)

    return paint
