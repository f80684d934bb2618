"""VAE Decode (Tiled) on the pool. ComfyUI cuts and blends the tiles, and each worker decodes whole ones."""

import collections
import copy
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sparsp_core.engine.decoding.parallel_vae import DecodeRequests, ParallelVae
from sparsp_core.engine.handle import PoolHandle
from sparsp_core.models.mismatch import UnfitVaeError
from sparsp_core.pool.requests import Begin
from sparsp_core.ui.progress import Progress

_AHEAD = 2  # tiles for each worker that are decoded before ComfyUI has asked for them


def ignores_tiles(vae: Any) -> bool:
    """Whether a tiled decode is the whole one, as with MiniMax H3, which always has tiles of its own."""
    tiled = getattr(vae.first_stage_model, "decode_tiled", None) if getattr(vae, "handles_tiling", False) else None
    return getattr(getattr(tiled, "__code__", None), "co_names", ()) == ("decode",)


def _with_decoder(vae: Any, decode: Callable[[Tensor], Tensor], output_device: Any) -> Any:
    replica = copy.copy(vae)
    replica.first_stage_model, replica.output_device = SimpleNamespace(decode=decode), output_device
    replica.device, replica.vae_dtype = torch.device("cpu"), torch.float32
    return replica


def _tiles(vae: Any, latents: Tensor, sizes: Mapping[str, Any]) -> list[Tensor]:
    """The tiles that ComfyUI will ask for, in its order."""
    found: list[Tensor] = []

    def record(tile: Tensor) -> Tensor:
        found.append(tile)
        return torch.zeros(1, 1, 1, 1, 1)

    _with_decoder(vae, record, torch.device("meta")).decode_tiled_3d(latents, **sizes)
    return found


def attempt(
    sizes: Mapping[str, Any], vae: Any, latents: Tensor, handle: PoolHandle, progress: Progress, cramped: bool
) -> Tensor:
    """Returns what the VAE's `decode_tiled_3d` does for these `sizes`."""
    pool, cards, tiles = handle.pool, handle.cards(), collections.deque(_tiles(vae, latents, sizes))
    parallel = ParallelVae(vae, tiles[0].shape)
    if parallel.adapter.adds_noise(vae.first_stage_model):
        raise UnfitVaeError("draws noise for one tile after another")
    needs = parallel.needs(tiles[0].shape[2])
    room = {w: cards[w].memory - cards[w].overhead - needs.whole - needs.memory - needs.passing for w in pool.near}
    if not (workers := [worker for worker in pool.near if room[worker] >= 0]):
        raise UnfitVaeError("has tiles that fit on no card")
    if alone := len(tiles) == 1:  # which is then divided, as a whole decode is
        workers = list(parallel.divide(needs, cards, workers))
    handle.arrange([], {worker: 0 if cramped else room[worker] for worker in workers})
    parallel.load(handle, workers)
    pool.call(pool.everyone, Begin(trace=False, link_precision="exact"))
    progress.update(text=f"Decoding {len(tiles)} tiles on {len(workers)} workers", decoders=workers)
    sent: collections.deque[DecodeRequests] = collections.deque()
    work = dict.fromkeys(workers, 0.0)

    def next_tile(_: Tensor) -> Tensor:
        while tiles and len(sent) < _AHEAD * len(workers):
            tile = tiles.popleft()
            worker = min(workers, key=lambda each: work[each] + tile.numel() / cards[each].matmul_flops)
            work[worker] += tile.numel() / cards[worker].matmul_flops
            parts = ParallelVae(vae, tile.shape).divide(needs, cards, workers if alone else [worker])
            sent.append(DecodeRequests(pool, parallel.split(parts, handle), raw=True))
            sent[-1].send(tile, last=True)
        while not (answers := sent[0].answered()):
            pool.pump()
        sent.popleft()
        return torch.cat(answers[0], 2).movedim(-1, 1)

    frames = _with_decoder(vae, next_tile, vae.output_device).decode_tiled_3d(latents, **sizes)
    progress.update(workers=[{"device": pool.devices[worker].name, **pool.meters[worker]} for worker in workers])
    return frames
