"""Makes a transformer's layers run on several workers in turn, so that its tiles pass through them as on a line.

ComfyUI may batch the tiles by each card's free memory, so they travel singly, and each worker makes its own batches.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsp_core.worker.link import Link

_AHEAD = 4  # tiles that may wait on the next worker's card; ComfyUI's largest batch


class _Receive(torch.nn.Module):
    def __init__(self, link: Link, worker: int) -> None:
        super().__init__()
        self._link, self._worker = link, worker

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        tiles: list[Tensor] = []
        while len(tiles) < len(hidden):
            tiles += self._link.receive(self._worker, "tile")
            self._link.send([self._worker], "taken", [])
        return torch.cat(tiles)


class _Send(torch.nn.Module):
    def __init__(self, link: Link, worker: int) -> None:
        super().__init__()
        self._link, self._worker, self._request, self._sent = link, worker, -1, 0

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        if self._request != self._link.request:
            self._request, self._sent = self._link.request, 0
        for tile in hidden.split(1):
            self._sent += 1
            if self._sent > _AHEAD:
                self._link.receive(self._worker, "taken")
            self._link.send([self._worker], "tile", [tile])
        return hidden


def install(layers: Any, own: range, link: Link, workers: Sequence[int]) -> None:
    """Keep only this worker's layers. What the last worker then computes is the result."""
    index = workers.index(link.mesh.me)
    del layers[own.stop :], layers[: own.start]
    if index:
        layers.insert(0, _Receive(link, workers[index - 1]))
    if index + 1 < len(workers):
        layers.append(_Send(link, workers[index + 1]))
