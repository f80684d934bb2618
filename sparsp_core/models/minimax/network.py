"""The adapter for MiniMax H3. Attention is joint, with no batch axis: [text, references, audio, video]."""

import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from sparsp_core.models.adapter import Args, Forward, Layer, ModelAdapter
from sparsp_core.models.long_video import LongVideo, SoundStream
from sparsp_core.models.minimax import block_sparse


def _layout_class() -> Any:
    return importlib.import_module("comfy.ldm.minimax.model").PackedLayout


class MiniMaxForward(Forward):
    def _segments(self, segments: list[Any], length: int) -> list[Any]:
        """Returns the runs of this rank's tokens that share a timestep or have one each."""
        positions = self.rank.positions(length, self.before, on_cpu=True)
        stops = torch.tensor([stop for _, stop, _ in segments])
        which, counts = torch.bucketize(positions, stops, right=True).unique_consecutive(return_counts=True)
        found, at = [], 0
        for index, count in zip(which.tolist(), counts.tolist(), strict=True):
            start, _, row = segments[index]
            if isinstance(row, Tensor):
                row = row[self.rank.positions(length, self.before)[at : at + count] - start]
            found.append((at, at + count, row))
            at += count
        return found

    def enter(self, args: Args) -> list[Tensor]:
        rank, x = self.rank, args["img"]
        self.before = len(x) - rank.grid.tokens
        self._rope_freqs = args["rope_freqs"]
        self.own["rope_freqs"] = rank.cut(args["rope_freqs"], 1, self.before)
        if not rank.uncut:
            self.own["mod_segments"] = self._segments(args["mod_segments"], len(x))
        return [rank.cut(x, 0, self.before)]

    def patched(self, patch: Any, extra: Args) -> Callable[[Args], Args]:
        if not block_sparse.recognises(patch):
            return super().patched(patch, extra)
        if self.rank.memos is None:  # layers are validated with dense attention, and this patch apart from them
            return extra["original_block"]
        layer = block_sparse.SplitLayer(
            patch, self.rank.memos.setdefault(block_sparse, {}), self.rank.model_call.window
        )

        def block(args: Args) -> Args:
            if attention := layer.attention_for(args, self._rope_freqs):
                args = args | {"attention": layer.split(attention, self._rope_freqs, self.in_order)}
            return extra["original_block"](args)

        return block

    def leave(self, hidden: list[Tensor]) -> Any:
        return self.rank.gather(hidden[0], 0, self.before)


class MiniMax(ModelAdapter):
    classes = ("MiniMaxH3",)
    forward = MiniMaxForward
    prompt_side = r"adaln_proj"
    weighted_calls = ("preprocess_text_embeds",)

    def layers(self, network: Any) -> list[Layer]:
        count = len(network.blocks)
        return [Layer(("double_block", i), (f"blocks.{i}",), (f"blocks.{i}.attn",)) for i in range(count)]

    def attention_shape(self, network: Any) -> tuple[int, int]:
        return network.blocks[0].attn.heads, network.blocks[0].attn.head_dim

    def further_tokens(self, inputs: Args) -> int:
        payload = inputs.get("minimax_payload") or {}
        pictures = sum(math.prod(each.shape[2:]) // self.patch**2 for each in payload.get("cond_video_latents", ()))
        sounds = sum(math.prod(each.shape[2:]) for each in (inputs["x"][1], *payload.get("cond_audio_latents", ())))
        return inputs["context"].shape[1] + pictures + sounds

    def long_video(self, name: str) -> LongVideo:
        """Allows up to 15 s in one piece. Longer videos get windows of 10 s, which go on from 22 frames."""
        return LongVideo(
            trained_latents=107,
            window_latents=72,
            frames_per_latent=4,
            rhythm=(1, 4, 4, 4, 4),
            pixels_per_cell=16,
            fps=24,
            timed={},
            mode="chain",
            chain_latents=7,
            goes_on_from="guide",
            sound=SoundStream(axis=3, per_second=40, frame=(32, 2), picture_channels=24, normalised=True),
        )

    def sendable(self, inputs: Args) -> Args:
        payload = inputs.get("minimax_payload") or {}
        if (layout := payload.get("layout")) is None:
            return inputs
        if type(layout) is not _layout_class():
            raise TypeError(f"its layout is a {type(layout).__name__}")
        return inputs | {"minimax_payload": payload | {"layout": vars(layout)}}

    def received(self, inputs: Args) -> Args:
        payload = inputs.get("minimax_payload") or {}
        if payload.get("layout") is None:
            return inputs
        layout = object.__new__(_layout_class())
        vars(layout).update(_pytree.tree_map_only(Tensor, Tensor.cpu, payload["layout"]))
        return inputs | {"minimax_payload": payload | {"layout": layout}}
