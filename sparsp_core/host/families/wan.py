"""Wan 2.1 and 2.2, and VACE. The sequence is [reference picture, video, in-context references]."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.settings import Published
from sparsp_core.attention.tiles import Grid
from sparsp_core.host.families.base import Args, Family, Forward, Layer, LongVideo


class WanForward(Forward):
    def enter(self, args: Args) -> list[Tensor]:
        rank, x, times = self.rank, args["img"], args["vec"]
        if self.network.ref_conv is not None and self.inputs.get("reference_latent") is not None:
            self.before = rank.grid.area
        self.own["pe"] = rank.cut(args["pe"], 1, self.before)
        if times.ndim == 4 and times.shape[1] > 1 and not rank.uncut:  # a timestep for each latent
            tokens_each = -(-x.shape[1] // times.shape[1])
            self.own["vec"] = times[:, rank.positions(x.shape[1], self.before) // tokens_each]
        return [rank.cut(x, 1, self.before)]


class Wan(Family):
    classes: tuple[str, ...] = ("WAN21", "WAN22")
    forward: type[Forward] = WanForward
    prompt_side = r"cross_attn\.[kv]"

    def layers(self, network: Any) -> list[Layer]:
        count = len(network.blocks)
        return [Layer(("double_block", i), (f"blocks.{i}",), (f"blocks.{i}.self_attn",)) for i in range(count)]

    def attention_shape(self, network: Any) -> tuple[int, int]:
        return network.num_heads, network.dim // network.num_heads

    def published(self, experts: int) -> Published:
        settings = Published(patterns=("radial", "sparge", "sol"), radial_sink=True)
        # A second expert is the only sign of Wan 2.2 A14B.
        return settings if experts == 1 else dataclasses.replace(settings, radial_decay=0.8, dense_steps=0.275)

    def long_video(self, model: Any) -> LongVideo:
        small = type(model).__name__ == "WAN22"  # the 5B model
        return LongVideo(
            trained_latents=31 if small else 21,
            frames_per_latent=4,
            pixels_per_cell=16 if small else 8,
            fps=24 if small else 16,
            timed=dict.fromkeys(("concat_latent_image", "concat_mask", "vace_frames", "vace_mask"), 2),
            refused=("context_latents", "time_dim_concat"),
            pins=small,
            can_cache=True,
        )

    def grid(self, inputs: Args) -> Grid:
        grid, extra = super().grid(inputs), inputs.get("time_dim_concat")
        return grid if extra is None else dataclasses.replace(grid, latents=grid.latents + extra.shape[2])

    def move_keys(self, network: Any, keys: Tensor, latents: int, options: Args) -> Tensor:
        shift = latents * (options.get("rope_options") or {}).get("scale_t", 1.0)
        turns = network.rope_encode(1, 2, 2, t_start=shift, device=keys.device, dtype=torch.float32)[0, 0, 0]
        pairs = keys.unflatten(-1, (-1, 2))
        return torch.addcmul(turns[..., 0] * pairs[..., :1], turns[..., 1], pairs[..., 1:]).flatten(-2).to(keys.dtype)


class VaceForward(WanForward):
    """The side stream has no hook, so it is run here and travels between stages behind the main one."""

    def enter(self, args: Args) -> list[Tensor]:
        (x,) = super().enter(args)
        self._embedded, embed = x, self.network.vace_patch_embedding
        streams = [embed(each.float()).to(each.dtype).flatten(2).mT for each in self.inputs["vace_context"].unbind(1)]
        return [x, *(self.rank.cut(stream, 1) for stream in streams)]

    def layer(self, index: int, hidden: list[Tensor], args: Args, block: Callable[[Args], Args]) -> list[Tensor]:
        (x,), streams = super().layer(index, hidden, args, block), hidden[1:]
        if (side := self.network.side_layers.get(index)) is not None:
            shared = {"e": args["vec"], "freqs": self.own["pe"], "context": args["txt"]}
            for i, strength in enumerate(self.inputs["vace_strength"][: len(streams)]):
                hint, streams[i] = self.network.vace_blocks[side](
                    streams[i], x=self._embedded, transformer_options=args["transformer_options"], **shared
                )
                x = x + hint * strength
        return [x, *streams]


class Vace(Wan):
    classes = ("WAN21_Vace",)
    forward = VaceForward

    def layers(self, network: Any) -> list[Layer]:
        layers = super().layers(network)
        for index, side in network.vace_layers_mapping.items():
            modules = (f"blocks.{index}", f"vace_blocks.{side}")
            layers[index] = Layer(layers[index].hook, modules, tuple(f"{name}.self_attn" for name in modules))
        return layers

    def references(self, values: Args) -> int:
        """A reference is masked like a given frame, but the half of its channels for the masked pixels is flat."""
        found = 0
        for frames, mask in zip(values.get("vace_frames") or (), values.get("vace_mask") or (), strict=False):
            masked = frames[:, frames.shape[1] // 2 :]
            count = 0
            while count + 1 < min(mask.shape[2], masked.shape[2]) and not mask[:, :, count].any():
                if not (masked[:, :, count] == masked[:, :, 0, :1, :1]).all():
                    break
                count += 1
            found = max(found, count)
        return found

    def adopt(self, network: Any) -> None:
        network.side_layers, network.vace_layers_mapping = network.vace_layers_mapping, {}
