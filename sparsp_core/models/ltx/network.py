"""Adapters for LTX-Video and LTX-2. The sequence is [video, guide frames]; LTX-2 has an audio stream beside it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.tiles import Grid
from sparsp_core.models.adapter import Args, Forward, Layer, ModelAdapter
from sparsp_core.models.long_video import LongVideo, SoundStream


class LtxForward(Forward):
    def _cut_positions(self, pe: Any) -> Any:
        if isinstance(pe[1], bool):  # one table of rotations, and how it is applied
            return self.rank.cut(pe[0], 1), pe[1]
        return self.rank.cut(pe, 2)

    def _take_guide_mask(self, args: Args) -> None:
        if (mask := args.get("self_attention_mask")) is not None and not self.rank.stock:
            self.own["self_attention_mask"] = None
            self.guide_bias = mask.noisy_mask[0, 0, 0, self.rank.grid.tokens :]

    def enter(self, args: Args) -> list[Tensor]:
        pe = args["pe"]
        self.own["pe"] = self.rank.cut(pe, 2) if isinstance(pe, Tensor) else self._cut_positions(pe)
        self.own["vec"] = self.rank.cut(args["vec"], 1)
        self._take_guide_mask(args)
        return [self.rank.cut(args["img"], 1)]


class Ltx(ModelAdapter):
    classes: tuple[str, ...] = ("LTXV",)
    forward: type[Forward] = LtxForward
    patch = 1
    prompt_side = r"attn2\.to_[kv]"

    def layers(self, network: Any) -> list[Layer]:
        names = [f"transformer_blocks.{i}" for i in range(len(network.transformer_blocks))]
        return [Layer(("double_block", i), (name,), (f"{name}.attn1",)) for i, name in enumerate(names)]

    def attention_shape(self, network: Any) -> tuple[int, int]:
        attention = network.transformer_blocks[0].attn1
        return attention.heads, attention.dim_head

    def long_video(self, name: str) -> LongVideo:
        return LongVideo(
            trained_latents=16,
            frames_per_latent=8,
            pixels_per_cell=32,
            fps=25,
            timed={},
            refused=("generated_keyframes",),
            pins=True,
        )

    def grid(self, inputs: Args) -> Grid:
        grid, guides = super().grid(inputs), inputs.get("keyframe_idxs")
        return (
            grid if guides is None else dataclasses.replace(grid, latents=grid.latents - guides.shape[2] // grid.area)
        )


class LtxWithAudioForward(LtxForward):
    shared_streams = (1,)

    def _cut_times(self, times: Any, length: int) -> Any:
        if isinstance(times, Tensor):
            return self.rank.cut(times, 1)
        if self.rank.uncut:
            return times
        if times.num_frames == 1:
            return times.data
        return times.data[:, torch.div(self.rank.positions(length, 0), times.patches_per_frame, rounding_mode="floor")]

    def enter(self, args: Args) -> list[Tensor]:
        video, audio = args["img"]
        for name in ("v_timestep", "v_cross_scale_shift_timestep", "v_cross_gate_timestep"):
            self.own[name] = self._cut_times(args[name], video.shape[1])
        for name in ("v_pe", "v_cross_pe"):
            self.own[name] = self._cut_positions(args[name])
        self._take_guide_mask(args)
        return [self.rank.cut(video, 1), audio]

    def layer(self, index: int, hidden: list[Tensor], args: Args, block: Callable[[Args], Args]) -> list[Tensor]:
        return list(block({**args, **self.own, "img": tuple(hidden)})["img"])

    def leave(self, hidden: list[Tensor]) -> Any:
        video = super().leave(hidden)
        return None if video is None else (video, hidden[1])


class LtxWithAudio(Ltx):
    classes = ("LTXAV",)
    forward = LtxWithAudioForward
    prompt_side = r"attn2\.to_[kv]|audio_(attn|ff)|audio_to_video_attn\.to_[kv]|video_to_audio_attn\.to_(q|out)"
    weighted_calls = ("preprocess_text_embeds",)

    def layers(self, network: Any) -> list[Layer]:
        return [
            dataclasses.replace(layer, from_shared=(f"{layer.modules[0]}.video_to_audio_attn",))
            for layer in super().layers(network)
        ]

    def long_video(self, name: str) -> LongVideo:
        """Allows up to 20 s in one piece. Longer videos get the windows of ComfyUI's LTXV Context Windows."""
        sound = SoundStream(axis=2, per_second=25, frame=(8, 16), picture_channels=128, optional=True)
        return dataclasses.replace(super().long_video(name), trained_latents=64, window_latents=19, sound=sound)
