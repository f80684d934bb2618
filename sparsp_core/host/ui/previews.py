"""Rough pictures of latents that are still being denoised."""

import base64
import io
import logging
from typing import Any

import comfy.model_management as memory
import latent_preview
from PIL import Image
from torch import Tensor

from sparsp_core.host.ui.painters import colours

_PIXELS = 160


class Previewer:
    """It uses the tiny decoder if ComfyUI is set to, and else the plain map from latents to colours, on the CPU."""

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
