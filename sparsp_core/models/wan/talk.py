"""InfiniteTalk and MultiTalk: in each layer of Wan, every latent attends to its own part of the speech."""

import dataclasses
import importlib
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sparsp_core.errors import InputError
from sparsp_core.models.adapter import Args
from sparsp_core.models.controlnet import Block, ControlNetAdapter, ControlNetForward, is_a, with_patches
from sparsp_core.models.long_video import LongVideo, Timed
from sparsp_core.models.wan.network import Wan, WanForward

WRAPPER = "infinite_talk_outer_sample"
_SOURCE = "comfy.ldm.wan.model_multitalk"


class TalkForward(ControlNetForward):
    forward: WanForward

    def _find_speakers(self, given: Args) -> Tensor:
        """Records how much each token attends to each speaker's place in the first latent, and the extremes of that."""
        rank = self.forward.rank
        sizes, masks = dataclasses.astuple(rank.grid), self.values["masks"]
        looks = importlib.import_module(_SOURCE).get_attn_map_with_target
        self._looks = looks(given["q"], rank.everywhere(given["k"], 1), sizes, ref_target_masks=masks).T[None]
        self._extremes = torch.stack(rank.everywhere(self._looks, rank.grid.latents).aminmax(dim=1), 1)
        return given["x"]

    def _listen(self, layer: Any, given: Args) -> Tensor:
        grid, sound = self.forward.rank.grid, given["transformer_options"]["audio_embeds"]
        frames, two = self.forward.frames(grid.latents, grid.area), self.values["masks"] is not None

        def widened(rows: Tensor, more: Tensor | None = None) -> Tensor:
            """Adds two tokens to each frame, which carry the extremes by which the layer scales the speakers' maps."""
            rows = rows.unflatten(1, (frames.count, frames.size))
            more = rows[:, :, :1] if more is None else more[:, None]
            return torch.cat([rows, more.expand(-1, frames.count, 2, -1)], 2).flatten(1, 2)

        def add_speech(x: Tensor) -> Tensor:
            looks = widened(frames.arranged(self._looks), self._extremes)[0].T if two else None
            rows, shape = layer.norm_x(widened(x) if two else x), (frames.count, 1, frames.size + 2 * two)
            captured = layer.audio_cross_attn(rows, frames.of(sound).to(x.dtype), shape=shape, x_ref_attn_map=looks)
            captured = captured.unflatten(1, (frames.count, -1))[:, :, : frames.size].flatten(1, 2)
            return x + captured * self.values["scale"]

        return frames.through(add_speech, given["x"])

    def layer(self, index: int, block: Block, args: Args) -> Args:
        options = args["transformer_options"]
        own = {"attn2_patch": lambda given: self._listen(self.network[index], given)}
        if self.values["masks"] is not None:
            own["attn1_patch"] = self._find_speakers
        for kind, patch in own.items():
            options = with_patches(options, kind, [*options.get("patches", {}).get(kind, ()), patch])
        return block(args | {"transformer_options": options})


class Talk(ControlNetAdapter):
    name, title, node = "talk", "InfiniteTalk", "WanInfiniteTalkToVideo"
    adapter = Wan
    forward = TalkForward
    by_windows = True

    def take(self, options: Mapping[str, Any]) -> tuple[Args, list[Any]]:
        """Takes out InfiniteTalk's patch, if it is the last of its kind, which is where a worker puts it."""
        firsts, seconds = (options.get("patches", {}).get(kind, []) for kind in ("attn1_patch", "attn2_patch"))
        if [is_a(patch, "MultiTalkCrossAttnPatch") for patch in seconds] != [False] * (len(seconds) - 1) + [True]:
            return dict(options), []
        finders = [patch for patch in firsts if is_a(patch, "MultiTalkGetAttnMapPatch")]
        options = with_patches(options, "attn1_patch", [patch for patch in firsts if patch not in finders])
        masks, patch = finders[-1].ref_target_masks if finders else None, seconds[-1]
        both = SimpleNamespace(model_patch=patch.model_patch, values={"scale": patch.audio_scale, "masks": masks})
        return with_patches(options, "attn2_patch", seconds[:-1]), [both]

    def network(self, patch: Any, layers: int) -> Any:
        return patch.model_patch.model.blocks[:layers]

    def shape(self, network: Any) -> Args:
        attention = network[0].audio_cross_attn
        return {"layers": len(network), "in_dim": attention.dim, "out_dim": attention.encoder_hidden_states_dim}

    def build(self, shape: Args, **common: Any) -> Any:
        kind = importlib.import_module(_SOURCE).WanMultiTalkAttentionBlock
        return torch.nn.ModuleList(kind(shape["in_dim"], shape["out_dim"], **common) for _ in range(shape["layers"]))

    def modules(self, network: Any, layer: int) -> tuple[list[str], list[str]]:
        return [str(layer)], []

    def values(self, patch: Any, inputs: Args) -> Args:
        if (heard := inputs["transformer_options"]["audio_embeds"].shape[1]) != (latents := inputs["x"].shape[2]):
            raise InputError(
                f"InfiniteTalk has speech for {heard} latents, but the model was given {latents}. Use that node's own "
                "LATENT, and SparSP Sampler in the place of context windows."
            )
        return patch.values

    def decisive(self, patch: Any) -> Any:
        return patch.values

    def long_video(self, video: LongVideo, patch: Any, patcher: Any) -> LongVideo:
        """Chains windows as InfiniteTalk's node does: from nine clean frames, under the start image's conditioning."""
        wrappers = patcher.get_wrappers("outer_sample", WRAPPER)
        if any(wrapper.is_extend for wrapper in wrappers):
            raise InputError(
                "The InfiniteTalk node has previous_frames, but this sampler extends the video by itself. Disconnect "
                "previous_frames, and set that node's length to the whole video's."
            )
        return dataclasses.replace(
            video,
            fps=25,
            timed_options={"audio_embeds": Timed(axis=1, fits="length")},
            mode="chain",
            chain_latents=3,
            goes_on_from="clean",
            can_cache=False,
            first=wrappers[-1].motion_frames_latent.cpu() if wrappers else None,
        )
