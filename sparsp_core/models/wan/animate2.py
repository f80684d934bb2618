"""The adapter for Wan Animate 2, in which a pose video goes through the layers beside the video.

Each latent of the video attends to one of the pose. The pose has no latent for the reference picture. It is given an
idle one there, so that it is cut like the video.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsp_core.models.adapter import Args, Attend, Layer
from sparsp_core.models.argument_capture import CAPTURED
from sparsp_core.models.long_video import LongVideo
from sparsp_core.models.wan.network import Wan, WanForward
from sparsp_core.models.wan.pose_cache import CACHE, PoseCache, memo_settings
from sparsp_core.models.wan.side_layers import animated

_REFERENCE = "sparsp_reference_strength"  # under another name, since the model would apply it to the first rows


def _note_pose(captured: dict[str, list[Args]], method: Any, *args: Any, **kwargs: Any) -> tuple[Any, None, None]:
    given = dict(inspect.signature(method).bind(None, *args, **kwargs).arguments)
    captured.setdefault("pose", [given])
    return given["x"], None, None


class Animate2Forward(WanForward):
    attends = True

    def _like_video(self, pose: Tensor) -> Tensor:
        return self.rank.cut(torch.cat([pose[:, : self.rank.grid.area], pose], 1), 1)

    def enter(self, args: Args) -> list[Tensor]:
        hidden, self._pose = super().enter(args), None
        if self.inputs.get("pose_latents") is None:
            return hidden
        given = args[CAPTURED]["pose"][0]
        self._pose = {name: given[name] for name in ("e", "context", "context_img_len")}
        self._pose["freqs"] = self._like_video(given["freqs"])
        self._memo = PoseCache(self.rank, self.inputs)
        return hidden if self._memo.has_all else [*hidden, self._like_video(given["x"])]

    def _with_pose(self, attend: Attend, q: Tensor, k: Tensor, v: Tensor, *recalled: Tensor) -> Tensor:
        area, length = self.rank.grid.area, q.shape[2]
        if (strength := self.inputs.get(_REFERENCE, 1)) != 1:
            v[:, :, :area] *= strength
        if not self._pose:
            return attend(q, k, v)
        pose = [x[:, :, area:] for x in recalled] or self._gathered.pop(0)
        if (strength := self.inputs.get("pose_strength", 1)) != 1:
            pose[1] = pose[1] * strength
        both = [torch.cat([x.transpose(1, 2), x[:, :, :area].transpose(1, 2)], 1).transpose(1, 2) for x in (k, v)]
        outs = [attend(q[:, :, :area], k, v)]
        for start in range(area, length, area):
            for joint, of_pose in zip(both, pose, strict=True):
                joint[:, :, length:] = of_pose[:, :, start - area : start]
            outs.append(attend(q[:, :, start : start + area], *both))
        return torch.cat([out.transpose(1, 2) for out in outs], 1).transpose(1, 2)

    def _pose_attention(self, qkv: Sequence[Tensor], attend: Attend) -> Tensor:
        """Runs the pose's self-attention, and keeps its keys and values for the video's, which has the same heads."""

        def keeping(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._gathered.append([k, v])
            return attend(q, k, v)

        return self.among(slice(self.rank.grid.area, None), qkv, keeping)

    def _pose_layer(self, index: int, stream: list[Tensor], options: Args) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the pose's next state, unless it is cached, and this layer's keys and values, if they are."""
        assert self._pose
        block, pose = self.network.blocks[index], self._pose
        if stream:
            self._memo.keep(index, stream[0])
            self.attention = self._pose_attention
            stream = [type(block).forward_pose(block, stream[0], **pose, transformer_options=options)[0]]
        if (kept := self._memo.recall(index, pose["e"], have_exact=bool(stream))) is None:
            return stream, []
        self._gathered.clear()
        keys = block.kv_from_input(kept, pose["e"], pose["freqs"], transformer_options=options)
        return stream, [each.transpose(1, 2) for each in keys]

    def layer(self, index: int, hidden: list[Tensor], args: Args, block: Callable[[Args], Args]) -> list[Tensor]:
        self._gathered: list[list[Tensor]] = []
        stream, keys = self._pose_layer(index, hidden[1:], args["transformer_options"]) if self._pose else ([], [])

        def attention(qkv: Sequence[Tensor], attend: Attend) -> Tensor:
            return self.in_order([*qkv, *keys], functools.partial(self._with_pose, attend))

        self.attention = attention if self._pose or _REFERENCE in self.inputs else None
        return [*super().layer(index, hidden, args, block), *stream]


class Animate2(Wan):
    classes = ("WAN_Animate2",)
    forward = Animate2Forward
    dense_only = True

    def layers(self, network: Any) -> list[Layer]:
        layers = super().layers(network)
        return [dataclasses.replace(layer, methods=("forward_pose", "forward_gen")) for layer in layers]

    def references(self, values: Args) -> int:
        return 1

    def long_video(self, name: str) -> LongVideo:
        return dataclasses.replace(animated(super().long_video(name)), chain_latents=1)

    def sendable(self, inputs: Args) -> Args:
        return {_REFERENCE if name == "reference_strength" else name: value for name, value in inputs.items()}

    def host_options(self, inputs: Args, network: Any) -> Args:
        cached = inputs["transformer_options"].get(CACHE) is not None and inputs.get("pose_latents") is not None
        return memo_settings(inputs, self.grid(inputs).tokens * network.dim * len(network.blocks)) if cached else {}

    def adopt(self, network: Any, modules: Mapping[str, Any]) -> None:
        for block in network.blocks:
            block.forward_pose = functools.partial(_note_pose, network.captured, type(modules["blocks.0"]).forward_pose)
