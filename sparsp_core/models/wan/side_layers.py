"""Adapters for the Wan variants with side layers between the main ones: VACE, S2V, Dancer and Animate.

A side layer has no hook. So the model calls an `ArgumentCapture`, and the adapter runs the real layer with the same
arguments. They are first captured after layer 0's hook, so the side layer that follows layer 0 belongs to layer 1.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from sparsp_core.models.adapter import Args, Layer
from sparsp_core.models.argument_capture import CAPTURED, capture
from sparsp_core.models.long_video import LongVideo, Timed
from sparsp_core.models.wan.network import Wan, WanForward, tokens_in, with_timed


class SideLayerForward(WanForward):
    def between(self, after: int, hidden: list[Tensor], args: Args) -> list[Tensor]:
        raise NotImplementedError

    def layer(self, index: int, hidden: list[Tensor], args: Args, block: Callable[[Args], Args]) -> list[Tensor]:
        if index == 1:
            hidden = self.between(0, hidden, args)
        hidden = [*super().layer(index, hidden, args, block), *hidden[1:]]
        return self.between(index, hidden, args) if index else hidden


class SideLayerAdapter(Wan):
    """The base of the adapters for models with side layers."""

    def side_layers(self, network: Any) -> dict[int, Layer]:
        """Returns the side layers, by the index of the layer that each follows."""
        raise NotImplementedError

    def layers(self, network: Any) -> list[Layer]:
        layers = super().layers(network)
        for after, side in self.side_layers(network).items():
            if after < len(layers):
                layers[max(1, after)] = layers[max(1, after)].joined(side.modules, side.self_attention)
        return layers


def _side(*modules: str, attention: tuple[str, ...] = ()) -> Layer:
    return Layer(("", 0), modules, attention)


class VaceForward(SideLayerForward):
    """Runs VACE's side layers, whose streams travel between stages behind the main one."""

    def enter(self, args: Args) -> list[Tensor]:
        (self._embedded,) = super().enter(args)
        return [self._embedded]

    def between(self, after: int, hidden: list[Tensor], args: Args) -> list[Tensor]:
        if (side := self.network.vace_layers_mapping.get(after)) is None:
            return hidden
        (x, *streams), calls = hidden, args[CAPTURED]["vace_blocks.0"]
        streams = streams or [self.rank.cut(call["c"], 1) for call in calls]
        own = {"x": self._embedded, "freqs": self.own["pe"], "transformer_options": args["transformer_options"]}
        for i, (call, strength) in enumerate(zip(calls, self.inputs["vace_strength"], strict=False)):
            hint, streams[i] = self.network.real[f"vace_blocks.{side}"](streams[i], **call["kwargs"] | own)
            x = x + hint * strength
        return [x, *streams]


class Vace(SideLayerAdapter):
    classes = ("WAN21_Vace",)
    forward = VaceForward

    def side_layers(self, network: Any) -> dict[int, Layer]:
        sides = network.vace_layers_mapping.items()
        return {after: _side(f"vace_blocks.{n}", attention=(f"vace_blocks.{n}.self_attn",)) for after, n in sides}

    def references(self, values: Args) -> int:
        """Counts the references: they are masked like given frames, but their channels for masked pixels are flat."""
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

    def adopt(self, network: Any, modules: Mapping[str, Any]) -> None:
        for side in network.vace_layers_mapping.values():
            capture(network, modules, f"vace_blocks.{side}", lambda given: (0, given["c"]))


class InjectedForward(SideLayerForward):
    def between(self, after: int, hidden: list[Tensor], args: Args) -> list[Tensor]:
        ((path, injector),) = self.network.real.items()
        if self.inputs.get("audio_embed") is None or after not in injector.injected_block_id:
            return hidden
        given = args[CAPTURED][path][0]
        count = given["audio_emb"].shape[1]
        frames = self.frames(count, given["seq_len"] // count)
        sound = {name: frames.of(value) for name, value in given.items() if isinstance(value, Tensor)}
        own = given | sound | {"block_id": after, "seq_len": frames.count * frames.size}
        return [frames.through(lambda x: injector(x, **own), hidden[0])]


class Dancer(SideLayerAdapter):
    classes: tuple[str, ...] = ("WAN22_WanDancer",)
    forward: type[InjectedForward] = InjectedForward
    prompt_side = r"cross_attn\.[kv]|^[kv]$"
    injector = "music_injector"

    def side_layers(self, network: Any) -> dict[int, Layer]:
        injector = network.get_submodule(self.injector)
        lists = [f"{self.injector}.{name}" for name, _ in injector.named_children()]
        return {after: _side(*(f"{name}.{n}" for name in lists)) for after, n in injector.injected_block_id.items()}

    def long_video(self, name: str) -> Any:
        return None

    def adopt(self, network: Any, modules: Mapping[str, Any]) -> None:
        capture(network, modules, self.injector, lambda given: given["x"])


class SoundForward(InjectedForward):
    def layer(self, index: int, hidden: list[Tensor], args: Args, block: Callable[[Args], Args]) -> list[Tensor]:
        """Runs a layer with the options that hold the attention override, which ComfyUI 0.3.75 does not hand it."""
        self.network.options = args["transformer_options"]
        try:
            return super().layer(index, hidden, args, block)
        finally:
            vars(self.network).pop("options", None)  # a layer reads it only as it begins


class SoundToVideo(Dancer):
    """The adapter for Wan S2V, whose sequence is [video, reference, earlier motion]."""

    classes = ("WAN22_S2V",)
    forward = SoundForward
    prompt_side = r"cross_attn\.[kv]|^([kv]|linear)$"
    injector = "audio_injector"

    def further_tokens(self, inputs: Args) -> int:
        motion = inputs.get("reference_motion")  # it is packed into a latent and a half
        packed = 0 if motion is None else (motion.shape[3] // 2) * (motion.shape[4] // 2)
        return tokens_in(inputs.get("reference_latent")) + packed

    def long_video(self, name: str) -> LongVideo:
        sound = Timed(axis=3, each=4, fits="any", fill=0)
        video = with_timed(Wan().long_video(name), audio_embed=sound, control_video=Timed())
        return dataclasses.replace(video, mode="chain", chain_latents=1, goes_on_from="motion", can_cache=False)

    def adopt(self, network: Any, modules: Mapping[str, Any]) -> None:
        def with_options(_: Any, args: tuple[Any, ...], kwargs: Args) -> tuple[tuple[Any, ...], Args]:
            return args, {"transformer_options": network.options} | kwargs

        super().adopt(network, modules)
        for block in network.blocks:
            block.register_forward_pre_hook(with_options, with_kwargs=True)


class AnimateForward(SideLayerForward):
    def between(self, after: int, hidden: list[Tensor], args: Args) -> list[Tensor]:
        if after % 5 or self.inputs.get("face_pixel_values") is None:
            return hidden
        faces = args[CAPTURED]["face_adapter.fuser_blocks.0"][0]["motion_vec"]
        fuser = self.network.real[f"face_adapter.fuser_blocks.{after // 5}"]
        frames = self.frames(faces.shape[1], self.length // faces.shape[1])
        return [frames.through(lambda x: x + fuser(x, frames.of(faces)), hidden[0])]


def animated(video: LongVideo, **more: Timed) -> LongVideo:
    """Returns Animate's long-video settings: the first latent is the reference picture, and the pose follows it."""
    video = with_timed(video, pose_video_latent=Timed(fits="any", after_first=True), **more)
    return dataclasses.replace(video, trained_latents=22, chain_latents=2, can_cache=False)


class Animate(SideLayerAdapter):
    classes = ("WAN22_Animate",)
    forward = AnimateForward
    prompt_side = r"cross_attn\.[kv]|linear1_kv"

    def side_layers(self, network: Any) -> dict[int, Layer]:
        return {5 * n: _side(f"face_adapter.fuser_blocks.{n}") for n in range(len(network.face_adapter.fuser_blocks))}

    def references(self, values: Args) -> int:
        return 1

    def long_video(self, name: str) -> LongVideo:
        return animated(super().long_video(name), face_video_pixels=Timed(each=4, fits="any", after_first=True))

    def adopt(self, network: Any, modules: Mapping[str, Any]) -> None:
        for side in self.side_layers(network).values():
            capture(network, modules, side.modules[0], lambda _: 0)
