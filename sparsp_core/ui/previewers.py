"""Quick pictures of latents that are still being denoised, for previews and drafts."""

import base64
import functools
import io
import logging
import math
from typing import Any

import comfy.model_management as memory
import comfy.sd
import comfy.utils
import folder_paths
import latent_preview
import torch
from PIL import Image
from torch import Tensor

from sparsp_core.video.drafts import DraftRenderer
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


def tiny_decoder(form: Any) -> DraftRenderer | None:
    """Returns the lazily loaded decoder in models/vae_approx that ComfyUI's own previews would take, if any."""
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


_PIXELS = 160


class Previewer:
    """Makes JPEG previews with the tiny decoder if ComfyUI is set to, else with the map to colours on the CPU."""

    def __init__(self, patcher: Any) -> None:
        self._form, self._device = patcher.get_model_object("latent_format"), patcher.load_device
        chosen = latent_preview.get_previewer(self._device, self._form)
        self._decoder = None if isinstance(chosen, latent_preview.Latent2RGBPreviewer) else chosen

    def _picture(self, latent: Tensor) -> Any:
        if self._decoder:
            try:
                return self._decoder.decode_latent_to_preview(latent.to(self._device))
            except memory.InterruptProcessingException:
                raise
            except Exception as error:  # a worker may have left no room on this card, which must not end the run
                logging.warning("SparSP: the tiny decoder failed, so previews go on without it. %r", error)
                self._decoder = None
        return Image.fromarray(colours(self._form, latent)[0, 0].numpy())

    def data_url(self, latent: Tensor) -> str:
        picture, data = self._picture(latent), io.BytesIO()
        picture.thumbnail((_PIXELS, _PIXELS))
        picture.save(data, "JPEG")
        return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
