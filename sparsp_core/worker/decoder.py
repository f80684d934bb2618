"""A worker's part in decoding: a band of the picture or some of the layers, run by the host's own modules."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsp_core import comfy_compat
from sparsp_core.models import registry
from sparsp_core.models.loading import vae_config
from sparsp_core.models.vae import AllAtOnce, Steps
from sparsp_core.patches.validate import distance, failure
from sparsp_core.pool.model_requests import Decode, Problem, VaeSplit
from sparsp_core.timing import clock
from sparsp_core.transport.link import Aborted, Link
from sparsp_core.video.frames import to_flagged_bytes
from sparsp_core.weights.hardware import Hardware
from sparsp_core.weights.shared import PartState, WeightParts
from sparsp_core.worker import build, vae_parallel
from sparsp_core.worker.vae_parallel import Band, WholeNoise

_TOLERANCE = 0.05  # rounding in bf16 stays below it, and a seam is far above


class Decoder:
    def __init__(
        self, build_config: vae_config.VaeConfig, weights: WeightParts, link: Link, hardware: Hardware
    ) -> None:
        self._build_config, self._link, self._hardware = build_config, link, hardware
        weights.await_state(0, PartState.FINAL, link.check)
        self._in_ram = weights.read(0)
        network = vae_config.build(build_config, torch.float32, {})
        adapter = registry.vae_adapter_of(network)
        assert adapter
        self._adapter, self._noisy = adapter, adapter.adds_noise(network)
        self._by_layers = adapter.layers(network) is not None
        self._in_place: dict[tuple[str, torch.dtype], dict[str, Any]] = {}
        self.leave()

    def leave(self) -> None:
        """Forget the video, and drop the weights from the card. They are still in RAM."""
        held, self._in_place = bool(self._in_place), {}
        self._items: list[Steps] = []
        self._generator: torch.Generator | None = None
        self._broken = False
        if held and self._hardware.separate:
            gc.collect()  # a network and its steps may refer to each other
            self._hardware.release()

    def _own(self, split: VaeSplit) -> range:
        index = split.workers.index(self._link.mesh.me)
        return range(split.cuts[index], split.cuts[index + 1])

    def _shows(self, split: VaeSplit) -> bool:
        return not self._by_layers or self._link.mesh.me == split.workers[-1]

    def _placed(self, tensor: Any, dtype: torch.dtype | None) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        tensor = self._hardware.upload(tensor) if self._hardware.separate else tensor
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    def _bind(self, module: Any, path: str, dtype: torch.dtype) -> None:
        quantised = comfy_compat.is_quantised(module)
        if (path, dtype) not in self._in_place:
            placed = {key: self._placed(t, None if quantised else dtype) for key, t in self._in_ram[path].items()}
            self._in_place[path, dtype] = placed
        state = self._in_place[path, dtype]
        if quantised:
            build.load(module, state)
            return
        for tensors in (module._parameters, module._buffers):
            tensors.update({key: state[key] for key in tensors if key in state})

    def _network(self, split: VaeSplit) -> Any:
        """Builds a decoder network. Each video needs its own, for its cache, but they all share the weights."""
        paths: dict[Any, str] = {}
        network = vae_config.build(self._build_config, split.dtype, paths)
        workers = split.workers
        if self._by_layers:
            vae_parallel.install(self._adapter.layers(network), self._own(split), self._link, workers)
        for module in network.modules():
            if module in paths:
                self._bind(module, paths[module], split.dtype)
            if isinstance(module, torch.nn.Conv3d | torch.nn.Linear):
                module.register_forward_pre_hook(lambda *_: self._link.check())
        if not self._by_layers and len(workers) > 1:
            Band(self._link, workers).install(network)
        return network

    def _steps(self, split: VaeSplit) -> Steps:
        share = (len(self._own(split)), split.cuts[-1])
        return self._adapter.steps(self._network(split), share, self._shows(split))

    def _feed(
        self, steps: Steps, split: VaeSplit, latents: Tensor, last: bool, noise: torch.Generator
    ) -> Iterator[Tensor]:
        rows = range(latents.shape[3]) if self._by_layers else self._own(split)
        own = latents[..., rows.start : rows.stop, :].to(self._hardware.device, split.dtype)
        with WholeNoise(noise, rows, latents.shape[3]) if self._noisy else contextlib.nullcontext():
            yield from steps.feed(own, last)

    def _sample(self, steps: Steps, split: VaeSplit, shape: tuple[int, ...]) -> Iterator[Tensor]:
        """Decodes a short test video that is always the same."""
        noise = torch.Generator().manual_seed(0)
        return self._feed(steps, split, torch.randn(shape, generator=noise), True, noise)

    def validate(self, split: VaeSplit, shape: tuple[int, ...]) -> Problem | None:
        """Compare a divided decode with a whole one, since a newer ComfyUI's decoder may look beyond its band."""
        alone = dataclasses.replace(split, workers=(self._link.mesh.me,), cuts=(0, split.cuts[-1]))
        try:
            whole = torch.cat([*self._sample(AllAtOnce(self._network(alone)), alone, shape)], 2).float().cpu()
            part = torch.cat([*self._sample(self._steps(split), split, shape)], 2).float().cpu()
            if not self._by_layers:
                own, scale = self._own(split), whole.shape[3] // shape[3]
                whole = whole[..., scale * own.start : scale * own.stop, :]
            if self._shows(split) and distance([part], [whole]) > _TOLERANCE:
                return Problem("unfit", "gives another picture when it is divided")
        except Exception as error:
            return failure("unfit", error)
        finally:
            self.leave()
        return None

    def seconds(self, split: VaeSplit, shape: tuple[int, ...]) -> float:
        """Times one latent of this size, at its best of two. The first try may still be choosing its kernels."""

        def timed() -> float:
            steps = self._steps(split)
            start = clock(self._hardware.device)
            for _ in self._sample(steps, split, shape):
                pass
            return (clock(self._hardware.device) - start) / (shape[2] - 0.75)  # the first latent is a single frame

        return min(timed(), timed())

    def _frames(self, pixels: Tensor, raw: bool) -> Tensor:
        frames = pixels[0].movedim(0, -1)
        return frames if raw else to_flagged_bytes((frames.float() + 1) / 2 if self._adapter.signed else frames)

    def decode(self, request: Decode) -> Tensor | None:
        """Decodes a piece. The frames stay on the card, and the link takes them from there into its pinned rings."""
        if self._broken:  # an earlier piece failed, and the host is about to withdraw this one
            raise Aborted
        self._broken, split = True, request.split
        self._generator = noise = self._generator or torch.Generator().set_state(request.random_state)
        items, self._items = self._items or [self._steps(split) for _ in request.latents], []
        found = []
        for steps, latents in zip(items, request.latents.split(1), strict=True):
            pieces = self._feed(steps, split, latents, request.last, noise)
            found += [self._frames(pixels, request.raw) for pixels in pieces if pixels.shape[2]]
        self._broken, self._items = False, [] if request.last else items
        if not found or not self._shows(split):
            return None
        return torch.cat(found).unflatten(0, (len(items), -1))[:, slice(*request.keep or (None,))]
