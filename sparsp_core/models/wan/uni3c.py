"""Uni3C, the ControlNet for Wan: a narrow transformer whose layers each add to one of the model's first layers."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparsp_core.models.adapter import OVERRIDE, Args
from sparsp_core.models.controlnet import Block, ControlNetAdapter, ControlNetForward, is_a, with_patches
from sparsp_core.models.wan.network import Wan, WanForward

_SEEN_CHANNELS = 20  # of the model's input: the noisy latents, and the mask of an image-to-video model


class Uni3cForward(ControlNetForward):
    forward: WanForward

    def _placed(self, video: Tensor) -> Tensor:
        """Places the video's tokens in the model's sequence, with zeros elsewhere, and returns this rank's part."""
        whole = video.new_zeros(len(video), self.forward.length, *video.shape[2:])
        whole[:, self._span] = video
        return self.forward.rank.cut(whole, 1, self.forward.before)

    def enter(self, args: Args) -> None:
        forward, x = self.forward, self.forward.inputs["x"]
        sizes, start = (x.shape[2], *(-(-cells // 2) for cells in x.shape[3:])), forward.leading()
        self._span = slice(start, start + sizes[0] * sizes[1] * sizes[2])
        self._positions = self._placed(self.network.rope_encode(*sizes, device=x.device, dtype=x.dtype))
        self._inside = self._placed(x.new_ones(1, self._span.stop - start, 1))
        wan, times = importlib.import_module("comfy.ldm.wan.model"), forward.inputs["timestep"].reshape(len(x), -1)
        waves = wan.sinusoidal_embedding_1d(forward.network.freq_dim, times[:, 0])
        self._time = forward.network.time_embedding(waves.to(x.dtype))

    def _begin(self) -> Tensor:
        x, render = self.forward.inputs["x"], self.values["render"]
        x = importlib.import_module("comfy.ldm.common_dit").pad_to_patch_size(x[:, :_SEEN_CHANNELS], (1, 2, 2))
        x = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 0, 0, _SEEN_CHANNELS - x.shape[1]))
        return self._placed(
            self.network.process_input(torch.cat([x, render.to(x).expand(len(x), -1, -1, -1, -1)], 1))[0]
        )

    def _attend(self, stock: Any, *qkv: Tensor, heads: int, **kw: Any) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return stock(q, k, v, q.shape[1], skip_reshape=True, skip_output_reshape=True, **kw)

        by_head = [x.unflatten(2, (heads, -1)).transpose(1, 2) for x in qkv]
        return self.forward.among(self._span, by_head, attend).transpose(1, 2).flatten(2)

    def layer(self, index: int, block: Block, args: Args) -> Args:
        out = block(args)
        if index >= self.network.num_layers:
            self.stream = None
            return out
        steered = {"transformer_options": {OVERRIDE: self._attend}}
        attention = self.network.controlnet_blocks[index].self_attn
        with attention.register_forward_pre_hook(lambda _, given, __: (given, steered), with_kwargs=True):
            stream = self.stream if index else self._begin()
            self.stream, hint = self.network.forward_block(index, stream, self._time, self._positions)
        return {"img": torch.addcmul(out["img"], hint, self._inside, value=self.values["strength"])}


class Uni3c(ControlNetAdapter):
    name, title, node = "uni3c", "the Uni3C ControlNet", "WanUni3CControlnetApply"
    adapter = Wan
    forward = Uni3cForward

    def take(self, options: Mapping[str, Any]) -> tuple[Args, list[Any]]:
        between = options.get("patches", {}).get("double_block", [])
        ours = [patch for patch in between if is_a(patch, "WanUni3CCnetPatch")]
        others = [patch for patch in between if patch not in ours]
        return with_patches(options, "double_block", others) if ours else dict(options), ours

    def shape(self, network: Any) -> Args:
        first, embedding = network.controlnet_blocks[0], network.controlnet_patch_embedding
        masks = network.controlnet_mask_embedding.mask_proj[0]
        return {
            "in_channels": embedding.in_channels,
            "conv_out_dim": embedding.out_channels,
            "dim": first.self_attn.dim,
            "ffn_dim": first.ffn[0].out_features,
            "num_heads": first.self_attn.num_heads,
            "num_layers": network.num_layers,
            "time_embed_dim": first.norm1.linear.in_features,
            "out_proj_dim": network.proj_out[0].out_features,
            "add_channels": masks.in_channels,
            "mid_channels": masks.out_channels,
        }

    def build(self, shape: Args, **common: Any) -> Any:
        return importlib.import_module("comfy.ldm.wan.uni3c").WanUni3CControlnet(**shape, **common)

    def modules(self, network: Any, layer: int) -> tuple[list[str], list[str]]:
        return [f"{name}.{layer}" for name in ("controlnet_blocks", "proj_out") if layer < network.num_layers], []

    def values(self, patch: Any, inputs: Args) -> Args | None:
        if not patch.sigma_end <= float(inputs["transformer_options"]["sigmas"][0]) <= patch.sigma_start:
            return None
        latents, *cells = inputs["x"].shape[2:]
        size = (latents, *(count + count % 2 for count in cells))
        if patch.prepared_render is None or patch.prepared_render.shape[2:] != size:
            patch.prepared_render = patch.encode_render_video(size)
        return {"render": patch.prepared_render, "strength": patch.strength}

    def decisive(self, patch: Any) -> Any:
        return patch.render_video, patch.strength, patch.sigma_start, patch.sigma_end
