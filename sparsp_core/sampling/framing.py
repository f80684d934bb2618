"""A window's streams as the model is given them, and the model's prediction as the queue's rows."""

from typing import Any

import torch
from torch import Tensor

from sparsp_core.blocks.noise import block_seed
from sparsp_core.blocks.streams import WithSound
from sparsp_core.blocks.timeline import Conditioning
from sparsp_core.planner.windows import Window
from sparsp_core.sampling import latents as forms
from sparsp_core.sampling.conditioning import Cutter
from sparsp_core.sampling.job import VideoJob


class Framing:
    """A window as the model's input `x`, whose picture may lack the window's first latents, and has its guides last."""

    def __init__(self, job: VideoJob, cutter: Cutter, window: Window, rows: Tensor, sigma: Tensor, model: Any) -> None:
        self._job, self._cutter, self._window, self._model = job, cutter, window, model
        self._guides = job.guides.chosen(window) if job.guides else []
        picture, *sound = job.streams.parts(rows, window.latents)
        picture = cutter.input(window, picture)
        self._seen, self._unheard = picture.shape[2], self._frames_before_the_first_picture()
        parts = [self._with_guides(picture, sigma), *map(self._heard, sound)]
        self.shapes, self.x = [part.shape for part in parts], forms.flat(parts)

    def _frames_before_the_first_picture(self) -> int:
        """Counts the frames of sound to drop, since the model takes a window's first latent for its last frame only."""
        streams, first = self._job.streams, self._window.latents[0]
        if not isinstance(streams, WithSound) or not self._window.dropped:
            return 0
        single = self._job.request.video.frames(first + 1) - self._job.request.video.frames(first) == 1
        return 0 if single else max(0, len(streams.frames([first])) - len(streams.frames([0])))

    def _heard(self, sound: Tensor) -> Tensor:
        streams = self._job.streams
        assert isinstance(streams, WithSound)
        return sound.narrow(streams.axis, self._unheard, sound.shape[streams.axis] - self._unheard)

    def _with_guides(self, picture: Tensor, sigma: Tensor) -> Tensor:
        """Appends the window's guides. One of less than full strength has that share of noise, as its timestep says."""
        if not (guides := self._job.guides) or not self._guides:
            return picture
        clean = self._model.process_latent_in(guides.latents[:, :, self._guides].float())
        seed = block_seed(self._job.request.sampling.seed, -2 - self._window.kept.start)
        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(seed))
        noisy = self._model.model_sampling.noise_scaling(sigma[0], noise, clean)
        return torch.cat([picture, clean.lerp(noisy, guides.mask[:, :, self._guides])], 2)

    def denoise_mask(self) -> Tensor | None:
        masks = self._cutter.denoise_masks(self._window)
        if masks is None:
            return None
        picture, *sound = masks
        if guides := self._job.guides:
            picture = torch.cat([picture, guides.mask[:, :, self._guides]], 2)
        parts = [picture, *map(self._heard, sound)]
        return forms.flat([part.expand(shape) for part, shape in zip(parts, self.shapes, strict=True)])

    def _region(self, mask: Tensor) -> Tensor:
        """A prompt's mask of [batch, latents, height, width] over all of `x`. Sound follows its latent's mean."""
        streams, latents = self._job.streams, self._window.latents
        picture = torch.cat([mask, mask[:, -1:].expand(-1, len(self._guides), -1, -1)], 1)
        if not isinstance(streams, WithSound):
            return picture
        counts = torch.tensor([len(streams.frames([latent])) for latent in latents])
        sound = mask.mean((2, 3)).repeat_interleave(counts, 1)[:, None, :, None].movedim(2, streams.axis)
        parts = zip((picture[:, None], self._heard(sound)), self.shapes, strict=True)
        return forms.flat([part.expand(-1, *shape[1:]) for part, shape in parts])[:, 0]

    def conditioning(self, conditioning: Conditioning) -> Conditioning:
        return self._cutter.conditioning(conditioning, self._window, self._region)

    def rows(self, prediction: Tensor) -> Tensor:
        """Turns a [branches, batch, ...] prediction into rows. What the model was not given is zero, and is dropped."""
        streams, latents = self._job.streams, self._window.latents
        parts = forms.apart(prediction.flatten(0, 1), self.shapes)
        parts[0] = parts[0][:, :, : self._seen]
        if missing := len(latents) - self._seen:
            parts[0] = torch.nn.functional.pad(parts[0], (0, 0, 0, 0, missing, 0))
        if isinstance(streams, WithSound):
            parts[1] = torch.nn.functional.pad(parts[1], (0, 0) * (3 - streams.axis) + (self._unheard, 0))
        return streams.rows(parts, latents).unflatten(0, prediction.shape[:2])
