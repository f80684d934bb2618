"""A scene's frames on their way through decoding, upscaling and interpolation, with only a few in memory at once."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from sparsp_core.engine.decoding.parallel_vae import ParallelVae
from sparsp_core.engine.decoding.streaming import StreamingVae
from sparsp_core.engine.handle import PoolHandle
from sparsp_core.export.request import ExportRequest
from sparsp_core.models import frame_models
from sparsp_core.models.mismatch import UnfitVaeError
from sparsp_core.planner.layout import relative
from sparsp_core.planner.work import Card, Decoding
from sparsp_core.pool.model_requests import LoadFrameModel, ProcessFrames
from sparsp_core.pool.pool import Pending
from sparsp_core.pool.requests import Begin

_BLOCK = 16  # latents at a time, for a VAE that needs an overlap
_BATCH_BYTES, _BATCH_FRAMES = 8 << 20, 4  # at most, of a reply that has more than one frame's result
_QUEUED = 2  # requests of one kind for each worker, so that it has the next at hand


def _batches(frames: Iterator[Tensor], size: int, overlap: int = 0) -> Iterator[Tensor]:
    held = list(itertools.islice(frames, overlap))
    while new := list(itertools.islice(frames, size)):
        yield torch.stack(held + new)
        held = new[len(new) - overlap :]


class Pipeline:
    """Loads an export's models on a pool. With `on_host`, it upscales and interpolates in ComfyUI's own process."""

    def __init__(self, request: ExportRequest, handle: PoolHandle, on_host: bool, note: Callable[[str], None]) -> None:
        self._request, self._handle, self._pool, self._note = request, handle, handle.pool, note
        cards, edit = handle.cards(), request.edit
        speeds = relative(cards, [card.matmul_flops for card in cards])
        self._speeds = {worker: speeds[worker] for worker in handle.pool.near}
        handle.arrange([], dict.fromkeys(self._speeds, 0))
        longest = max((own for own, *_ in edit.split(edit.streams)), key=lambda own: own.shape[2])
        self._vae = StreamingVae(request.vae, edit.video, longest[:1].shape, _BLOCK, floats=True)
        self._decoding, self._piece = self._load_decoder(cards)
        self._models = {"resized": request.upscale_model, "interpolated": request.interp_model}
        self._on_pool = [name for name in self._models if not on_host and self._send(name)]
        self._pool.call(self._pool.everyone, Begin(trace=False, link_precision="exact"))
        self._open: list[Pending[Tensor]] = []

    def _send(self, operation: str) -> bool:
        if (model := self._models[operation]) is None:
            return False
        try:
            data = frame_models.pack(model)
        except Exception as error:  # another pack's model may hold anything
            self._note(f"A model cannot be sent to the workers ({error!r}), so it runs in ComfyUI's own process.")
            return False
        self._pool.call(self._speeds, LoadFrameModel(operation, data))
        return True

    def _load_decoder(self, cards: Sequence[Card]) -> tuple[Decoding | None, int]:
        """Returns how the workers decode, if they can, and how many latents the decoder takes at a time."""
        handle, needs = self._handle, self._vae.needs(self._handle)
        try:
            parallel = ParallelVae(self._request.vae, self._vae.shape)
            parts = parallel.divide(needs, cards, handle.pool.near)
            parallel.load(handle, list(parts))
        except UnfitVaeError as error:
            self._note(f"The vae {error}, so ComfyUI's own process decodes it.")
            return None, _BLOCK
        return dataclasses.replace(needs, parts=parts), parallel.adapter.piece if parallel.carries else _BLOCK

    def _decoded(self, latents: Tensor, on_nan: Callable[[int], None]) -> Iterator[Tensor]:
        vae = dataclasses.replace(self._vae, shape=latents.shape)
        decoder = vae.decoder(self._handle, None, self._decoding, self._note, on_nan)
        waiting = collections.deque(latents.split(self._piece, 2))
        while waiting or decoder.busy:
            self._pool.check()
            ready = decoder.take()
            if waiting and not decoder.busy:  # the next piece is decoded while these frames are worked on
                decoder.push(waiting.popleft(), last=not waiting)
            elif not ready:
                self._pool.pump()
            for frames in ready:
                yield from frames[0]
        for frames in decoder.take():
            yield from frames[0]

    def _submit(self, request: ProcessFrames) -> Pending[Tensor]:
        self._open = [each for each in self._open if not each.done]
        queued = collections.Counter(each.workers[0] for each in self._open)
        worker = min(self._speeds, key=lambda each: (queued[each] + 1) / self._speeds[each])
        self._open.append(self._pool.submit([worker], request))
        return self._open[-1]

    def _processed(self, operation: str, batches: Iterator[Tensor], *settings: int) -> Iterator[Tensor]:
        """Yields the results in order, while later batches are with whichever workers have least to do."""
        if operation not in self._on_pool:
            for batch in batches:
                yield from frame_models.OPERATIONS[operation](self._models[operation], batch, *settings)
            return
        sent, most = collections.deque[Pending[Tensor]](), _QUEUED * len(self._speeds)
        while True:
            while len(sent) < 2 * most and sum(not each.done for each in sent) < most:
                if (following := next(batches, None)) is None:
                    break
                sent.append(self._submit(ProcessFrames(operation, following, settings)))
            if not sent:
                return
            if sent[0].done:
                yield from next(iter(sent.popleft().replies.values()))
            else:
                self._pool.pump()

    def _interpolated(self, frames: Iterator[Tensor], size: int) -> Iterator[Tensor]:
        """The last frame has none to move towards, and is held, so that the scene lasts as long as it did."""
        last = collections.deque[Tensor](maxlen=1)

        def watched() -> Iterator[Tensor]:
            for frame in frames:
                last.append(frame)
                yield frame

        yield from self._processed("interpolated", _batches(watched(), size, overlap=1), self._request.multiplier)
        yield from [last[0]] * self._request.multiplier

    def frames(self, latents: Tensor, first: int, on_nan: Callable[[int], None]) -> Iterator[Tensor]:
        """Yields the finished frames of one scene of one video, from its source frame `first` on."""
        request, width, height = self._request, self._request.encoding.width, self._request.encoding.height
        size = max(1, min(_BATCH_FRAMES, _BATCH_BYTES // (12 * width * height)))
        source = itertools.islice(self._decoded(latents, on_nan), first, None)
        frames = self._processed("resized", _batches(source, size), width, height)
        return self._interpolated(frames, size) if request.multiplier > 1 else frames
