"""Decodes with a causal VAE a few latents at a time, carrying its cache, so the frames equal a whole decode's."""

from collections.abc import Callable, Iterator
from typing import Any

import comfy.sd
import torch
from torch import Tensor

from sparsp_core.host.families.vaes import CausalSteps
from sparsp_core.timing import clock
from sparsp_core.video.frames import to_bytes
from sparsp_core.worker.hardware import Hardware


class CarriedDecoder:
    def __init__(self, weights: dict[str, Tensor], dtype: torch.dtype, hardware: Hardware) -> None:
        self._vae: Any = comfy.sd.VAE(sd=weights, device=hardware.device, dtype=dtype)
        self._dtype, self._device, self._hardware = dtype, hardware.device, hardware
        del self._vae.first_stage_model.encoder
        self._in_ram = {key: tensor.to(dtype) for key, tensor in self._vae.first_stage_model.state_dict().items()}
        self.leave()
        self._timed: dict[tuple[int, ...], float] = {}
        self.restart()

    def restart(self) -> None:
        self._items: list[CausalSteps] = []

    def leave(self) -> None:
        """Drop its weights from the card. They are still in RAM."""
        self._vae.first_stage_model.load_state_dict(self._in_ram, assign=True)
        self._in_place = not self._hardware.separate

    def _network(self) -> Any:
        if not self._in_place:
            on_card = {key: self._hardware.upload(tensor) for key, tensor in self._in_ram.items()}
            self._vae.first_stage_model.load_state_dict(on_card, assign=True)
            self._in_place = True
        return self._vae.first_stage_model

    def pieces(self, latents: Tensor, last: bool) -> Iterator[tuple[int, Tensor]]:
        """Each batch item's next frames, as [frames, height, width, 3] in 0..1."""
        network = self._network()
        self._items = self._items or [CausalSteps(network) for _ in latents]
        for item, steps in enumerate(self._items):
            for pixels in steps.feed(latents[item : item + 1].to(self._device, self._dtype), last):
                yield item, self._vae.process_output(pixels.float())[0].movedim(0, -1)

    def seconds_per_latent(self, channels: int, cells: tuple[int, ...], check: Callable[[], None]) -> float:
        """Timed once for each size, which also shows before any sampling that the decoder fits."""
        if cells not in self._timed:
            self.decode(torch.zeros(1, channels, 3, *cells), False, check)
            times = []
            for _ in range(2):  # the first may still be choosing its kernels
                start = clock(self._device)
                self.decode(torch.zeros(1, channels, 2, *cells), False, check)
                times.append(clock(self._device) - start)
            self._timed[cells] = min(times) / 2
            self.restart()
        return self._timed[cells]

    def decode(self, latents: Tensor, last: bool, check: Callable[[], None]) -> Tensor | None:
        """[batch, frames, height, width, 3] in bytes, or None if the latents had to wait for more."""
        items: list[list[Tensor]] = [[] for _ in latents]
        for item, frames in self.pieces(latents, last):
            check()
            items[item].append(to_bytes(frames).cpu())
        return torch.stack([torch.cat(frames) for frames in items]) if items[0] else None
