"""Divides a VAE's decoder among workers: spatially, by bands of the picture, or as a pipeline over its layers."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import comfy.ops
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsp_core.transport.link import Link


class Band:
    """One worker's band in a spatially parallel decode. `workers` go top to bottom, and all call in the same order."""

    def __init__(self, link: Link, workers: Sequence[int]) -> None:
        self._link, self._workers, own = link, workers, workers.index(link.mesh.me)
        sides = ((0, own - 1), (-1, own + 1))
        self._neighbours = {edge: workers[index] for edge, index in sides if 0 <= index < len(workers)}

    def install(self, network: Any) -> None:
        for module in network.modules():
            if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d) and module.kernel_size[-2] > 1:
                hook = functools.partial(self._convolve, copy.copy(module), _without_row_padding(module))
                vars(module)["_conv_forward"] = hook
                vars(module)["padding_mode"] = (
                    "neighbours"  # newer hosts hand a zero-padded one's weights to a fused kernel
                )
            elif isinstance(module, torch.nn.GroupNorm):
                vars(module)["forward"] = functools.partial(self._normalise, copy.copy(module))
            elif hasattr(module, "optimized_attention"):
                module.optimized_attention = self._attend

    def _gather(self, *tensors: Tensor) -> list[Sequence[Tensor]]:
        me = self._link.mesh.me
        self._link.send([worker for worker in self._workers if worker != me], "all", tensors)
        return [tensors if worker == me else self._link.receive(worker, "all") for worker in self._workers]

    def _convolve(self, plain: Any, unpadded: Any, x: Tensor, *weights: Any, **options: Any) -> Tensor:
        """Convolves the band while the edges travel, then its first and last rows again with the neighbours' edges."""
        own = x if plain.padding[-2] else x[..., 1:-1, :]  # some hosts pad before the convolution
        for edge, worker in self._neighbours.items():
            self._link.send([worker], "edge", [own.narrow(-2, edge, 1).clone()])
        result = plain._conv_forward(x, *weights, **options)
        strips = []
        for edge, worker in self._neighbours.items():
            (theirs,) = self._link.receive(worker, "edge")
            strips.append(torch.cat([own[..., -2:, :], theirs] if edge else [theirs, own[..., :2, :]], -2))
        rows = unpadded._conv_forward(torch.cat(strips) if len(strips) > 1 else strips[0], *weights, **options)
        for edge, row in zip(self._neighbours, rows.chunk(len(strips)), strict=True):
            result.narrow(-2, edge, 1).copy_(row)
        return result

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attends over all bands' keys, whose order does not matter. It has one head, on [batch, channels, ...]."""
        q, k, v = (tensor.flatten(2).transpose(1, 2)[:, None].contiguous() for tensor in (query, key, value))
        k, v = (torch.cat(parts, 2) for parts in zip(*self._gather(k, v), strict=True))
        return comfy.ops.scaled_dot_product_attention(q, k, v).transpose(2, 3).reshape(query.shape)

    def _normalise(self, norm: Any, x: Tensor) -> Tensor:
        """GroupNorm over all bands, for a batch of one. Sums are added in fp64, as a variance is their difference."""
        sums = x.sum(-1, dtype=torch.float32).double()
        squares = torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).double().square()
        count = sums.new_full((norm.num_groups,), math.prod(x.shape) / norm.num_groups)
        own = torch.stack([count, *(part.view(norm.num_groups, -1).sum(1) for part in (sums, squares))])
        count, total, squared = torch.stack([part for (part,) in self._gather(own)]).sum(0)
        moments = torch.stack([total / count, (squared / count - (total / count).square()).clamp(min=0)])
        mean, variance = moments.float().repeat_interleave(x.shape[1] // norm.num_groups, 1)
        return torch.nn.functional.batch_norm(x, mean, variance, norm.weight.float(), norm.bias.float(), eps=norm.eps)


def _without_row_padding(convolution: Any) -> Any:
    replica = copy.copy(convolution)
    replica.padding = (*convolution.padding[:-2], 0, convolution.padding[-1])
    replica._reversed_padding_repeated_twice = tuple(side for side in reversed(replica.padding) for _ in range(2))
    return replica


class WholeNoise(TorchFunctionMode):
    """Draws a decoder's own noise for the whole picture and cuts it, so it does not depend on the bands or the card."""

    def __init__(self, generator: torch.Generator, rows: range, height: int) -> None:
        super().__init__()
        self._generator, self._rows, self._height = generator, rows, height

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.randn, torch.randn_like):
            return result
        scale = result.shape[-2] // len(self._rows)
        whole = torch.randn(*result.shape[:-2], scale * self._height, result.shape[-1], generator=self._generator)
        return result.copy_(whole[..., scale * self._rows.start : scale * self._rows.stop, :])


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
