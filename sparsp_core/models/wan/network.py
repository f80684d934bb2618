"""Adapters for Wan 2.1, 2.2 and the variants with the same layers. The sequence is [reference, video, references]."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.rank import Rank
from sparsp_core.attention.settings import AttentionDefaults
from sparsp_core.attention.tiles import Grid, starts_of
from sparsp_core.models.adapter import Args, Forward, Layer, ModelAdapter
from sparsp_core.models.long_video import LongVideo, Timed


class Frames:
    """Arranges a rank's tokens by frame, for a module that treats each token alone but needs frames of one length.

    The sequence has `length` tokens and begins with `count` frames of `size`, of which a rank has any parts. The module
    gets the frames that this rank has some of, each filled up with copies of its last token.
    """

    def __init__(self, rank: Rank, length: int, before: int, count: int, size: int) -> None:
        self._covered, self._uncut = count * size, rank.uncut
        self.count, self.size = count, size
        if self._uncut:
            return
        frame = rank.positions(length, before, on_cpu=True) // size
        order = frame.argsort(stable=True)[: int((frame < count).sum())]
        frames, counts = frame[order].unique_consecutive(return_counts=True)
        self.count, self.size = len(frames), max(counts.tolist(), default=0)
        columns = torch.arange(self.size)
        rows = order[starts_of(counts)[:, None] + columns.minimum(counts[:, None] - 1)].flatten()
        real = (columns < counts[:, None]).flatten().nonzero()[:, 0]
        self._frames, self._order, self._rows, self._real = (
            x.to(rank.link.device) for x in (frames, order, rows, real)
        )

    def of(self, by_frame: Tensor) -> Tensor:
        """Selects this rank's frames from [batch, all frames, ...]."""
        return by_frame if self._uncut else by_frame.index_select(1, self._frames)

    def arranged(self, tokens: Tensor) -> Tensor:
        """Rearranges [batch, this rank's tokens, ...] as [batch, count * size, ...]."""
        return tokens[:, : self._covered] if self._uncut else tokens.index_select(1, self._rows)

    def through(self, module: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Returns `x` with the tokens that lie in frames replaced by the module's output."""
        if not self.count:
            return x
        out = module(self.arranged(x))
        if self._uncut:
            return out if self._covered == x.shape[1] else torch.cat([out, x[:, self._covered :]], 1)
        return x.index_copy(1, self._order, out.index_select(1, self._real))


def tokens_in(latents: Tensor | None) -> int:
    return 0 if latents is None else latents.shape[2] * math.prod(math.ceil(cells / 2) for cells in latents.shape[3:])


def with_timed(video: LongVideo, **more: Timed) -> LongVideo:
    """Adds a variant's timed values, and turns off Stable Video Infinity, whose LoRAs fit only the plain model."""
    return dataclasses.replace(video, timed={**video.timed, **more}, infinity=False)


class WanForward(Forward):
    def leading(self) -> int:
        """Returns the number of tokens ahead of the video."""
        has_one = self.network.ref_conv is not None and self.inputs.get("reference_latent") is not None
        return self.rank.grid.area if has_one else 0

    def frames(self, count: int, size: int) -> Frames:
        if (count, size) not in self._frames:
            self._frames[count, size] = Frames(self.rank, self.length, self.before, count, size)
        return self._frames[count, size]

    def enter(self, args: Args) -> list[Tensor]:
        rank, x, times = self.rank, args["img"], args["vec"]
        self.length, self._frames = x.shape[1], dict[tuple[int, int], Frames]()
        if rank.grid == Wan().grid(self.inputs):  # a larger grid is for further tokens, and starts with the first
            self.before = self.leading()
        self.own["pe"] = rank.cut(args["pe"], 1, self.before)
        if times.ndim == 4 and times.shape[1] > 1 and not rank.uncut:  # a timestep for each latent
            tokens_each = -(-x.shape[1] // times.shape[1])
            self.own["vec"] = times[:, rank.positions(x.shape[1], self.before) // tokens_each]
        return [rank.cut(x, 1, self.before)]


class Wan(ModelAdapter):
    classes: tuple[str, ...] = ("WAN21", "WAN22")
    forward: type[Forward] = WanForward
    prompt_side = r"cross_attn\.[kv]"

    def layers(self, network: Any) -> list[Layer]:
        count = len(network.blocks)
        return [Layer(("double_block", i), (f"blocks.{i}",), (f"blocks.{i}.self_attn",)) for i in range(count)]

    def attention_shape(self, network: Any) -> tuple[int, int]:
        return network.num_heads, network.dim // network.num_heads

    def published(self, experts: int) -> AttentionDefaults:
        settings = AttentionDefaults(patterns=("radial", "sparge", "sol"), radial_sink=True)
        # A second expert is the only sign of Wan 2.2 A14B.
        return settings if experts == 1 else dataclasses.replace(settings, radial_decay=0.8, dense_steps=0.275)

    def long_video(self, name: str) -> LongVideo:
        small = name == "WAN22"  # the 5B model
        return LongVideo(
            trained_latents=31 if small else 21,
            frames_per_latent=4,
            pixels_per_cell=16 if small else 8,
            fps=24 if small else 16,
            timed={
                "concat_latent_image": Timed(fits="length"),  # ComfyUI scales these two, and pads a short mask
                "concat_mask": Timed(fits="length", fill=1),
                "vace_frames": Timed(),
                "vace_mask": Timed(),
            },
            refused=("context_latents", "time_dim_concat"),
            pins=small,
            can_cache=True,
            infinity=True,
        )

    def grid(self, inputs: Args) -> Grid:
        grid, extra = super().grid(inputs), inputs.get("time_dim_concat")
        return grid if extra is None else dataclasses.replace(grid, latents=grid.latents + extra.shape[2])

    def move_keys(self, network: Any, keys: Tensor, latents: int, options: Args) -> Tensor:
        shift = latents * (options.get("rope_options") or {}).get("scale_t", 1.0)
        turns = network.rope_encode(1, 2, 2, t_start=shift, device=keys.device, dtype=torch.float32)[0, 0, 0]
        pairs = keys.unflatten(-1, (-1, 2))
        return torch.addcmul(turns[..., 0] * pairs[..., :1], turns[..., 1], pairs[..., 1:]).flatten(-2).to(keys.dtype)


class ScailForward(WanForward):
    def leading(self) -> int:
        return tokens_in(self.inputs.get("reference_latent"))


class Scail(Wan):
    """The adapter for SCAIL, whose sequence is [references, video, pose at half the size]."""

    classes = ("WAN21_SCAIL", "WAN21_SCAIL2")
    forward = ScailForward

    def further_tokens(self, inputs: Args) -> int:
        return tokens_in(inputs.get("reference_latent")) + tokens_in(inputs.get("pose_latents"))

    def long_video(self, name: str) -> LongVideo:
        video = with_timed(
            super().long_video(name),
            pose_video_latent=Timed(fits="any"),
            driving_mask_28ch=Timed(axis=1, fits="any"),
            ref_mask_28ch=Timed(axis=1, fits="any", leading=True),
        )
        return dataclasses.replace(video, pins=name == "WAN21_SCAIL2", chain_latents=2, can_cache=False)
