"""Adapters for HunyuanVideo 1.0 and 1.5. Attention is joint: [text, reference, video], or text last on older hosts."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.settings import AttentionDefaults
from sparsp_core.models.adapter import Args, Forward, Layer, ModelAdapter
from sparsp_core.models.long_video import LongVideo, Timed
from sparsp_core.models.vae import VaeAdapter

_TIMED = {"concat_latent_image": Timed(fits="any", fill=0), "concat_mask": Timed(fits="any", fill=1)}


class HunyuanForward(Forward):
    """Keeps the joint sequence as the hidden state, and gives it to the double layers in two pieces."""

    def _joined(self, picture: Tensor, text: Tensor) -> Tensor:
        return torch.cat([picture, text] if self.network.text_last else [text, picture], 1)

    def _spans(self, spans: Any, positions: Tensor) -> Any:
        """Returns the runs of tokens that share a timestep, among the tokens at these positions."""
        if spans is None or self.rank.uncut:
            return spans
        rows = torch.zeros_like(positions)
        for start, stop, row in spans:
            rows[(positions >= start) & (stop is None or positions < stop)] = row
        values, counts = rows.unique_consecutive(return_counts=True)
        return list(zip((counts.cumsum(0) - counts).tolist(), counts.cumsum(0).tolist(), values.tolist(), strict=True))

    def enter(self, args: Args) -> list[Tensor]:
        rank, picture, text = self.rank, args["img"], args["txt"]
        references, self._text = picture.shape[1] - rank.grid.tokens, text.shape[1]
        self.before = references + (0 if self.network.text_last else self._text)
        whole, spans, mask = self._joined(picture, text), args["modulation_dims_img"], args["attention_mask"]
        self.own = {
            "pe": rank.cut(args["pe"], 2, self.before),
            "attention_mask": None if mask is None else rank.cut(mask, 2, self.before),
            "modulation_dims_img": self._spans(spans, rank.positions(picture.shape[1], references)),
            "modulation_dims": self._spans(spans, rank.positions(whole.shape[1], self.before)),
        }
        return [rank.cut(whole, 1, self.before)]

    def layer(self, index: int, hidden: list[Tensor], args: Args, block: Callable[[Args], Args]) -> list[Tensor]:
        if "txt" not in args:
            return super().layer(index, hidden, args, block)
        if self.network.text_last:
            picture, text = hidden[0].tensor_split([-self._text], 1)
        else:
            text, picture = hidden[0].tensor_split([self._text], 1)
        out = block({**args, **self.own, "img": picture, "txt": text})
        return [self._joined(out["img"], out["txt"])]

    def leave(self, hidden: list[Tensor]) -> Any:
        whole = super().leave(hidden)
        if whole is None or len(self.network.single_blocks):
            return whole
        return whole[:, : -self._text] if self.network.text_last else whole[:, self._text :]


class Hunyuan(ModelAdapter):
    classes: tuple[str, ...] = ("HunyuanVideo", "HunyuanVideoI2V")
    forward = HunyuanForward
    prompt_side = r"txt_|mod"

    def layers(self, network: Any) -> list[Layer]:
        return [
            Layer((f"{kind}_block", i), (f"{kind}_blocks.{i}",), (f"{kind}_blocks.{i}",))
            for kind in ("double", "single")
            for i in range(len(getattr(network, f"{kind}_blocks")))
        ]

    def attention_shape(self, network: Any) -> tuple[int, int]:
        return network.num_heads, network.hidden_size // network.num_heads

    def published(self, experts: int) -> AttentionDefaults:
        return AttentionDefaults(patterns=("radial",), radial_decay=0.95, dense_layers=0)

    def long_video(self, name: str) -> LongVideo:
        return LongVideo(trained_latents=33, frames_per_latent=4, pixels_per_cell=8, fps=24, timed=_TIMED)

    def adopt(self, network: Any, modules: Mapping[str, Any]) -> None:
        network.text_last = getattr(modules["double_blocks.0"], "flipped_img_txt", False)


class Hunyuan15(Hunyuan):
    classes = ("HunyuanVideo15", "HunyuanVideo15_SR_Distilled")
    patch = 1

    def published(self, experts: int) -> AttentionDefaults:
        return AttentionDefaults()

    def long_video(self, name: str) -> LongVideo:
        """Refuses to cut the upscaler's conditioning, whose own noise would differ from window to window."""
        sizes: Args = {"trained_latents": 31, "frames_per_latent": 4, "pixels_per_cell": 16, "fps": 24}
        return LongVideo(**sizes, timed=_TIMED, refused=("noise_augmentation",))


class HunyuanVae(VaeAdapter):
    def owns(self, network: Any) -> bool:
        decoder: Any = getattr(network, "decoder", None)
        if type(decoder).__module__ == "comfy.ldm.modules.diffusionmodules.model":  # also that of many image VAEs
            return isinstance(getattr(decoder.conv_in, "conv", None), torch.nn.Conv3d)
        return type(decoder).__module__ == "comfy.ldm.hunyuan_video.vae_refiner" and decoder.refiner_vae

    def carries(self, network: Any) -> bool:
        return False
