"""MiniMax H3's Fun ControlNet: a few layers like the model's own, each of which adds to one of those.

Its node's wrapper stays on the host, where it encodes the control video and says whether a step is controlled.
"""

import importlib
from collections.abc import Mapping
from typing import Any

from sparsp_core.models.adapter import Args
from sparsp_core.models.controlnet import Block, ControlNetAdapter, ControlNetForward, is_a
from sparsp_core.models.minimax.network import MiniMax


class ControlForward(ControlNetForward):
    def enter(self, args: Args) -> None:
        self._embedded = args["img"].clone() if self.forward.rank.stage == 0 else None  # layers work in place
        x = args["img"]
        sound = x.new_zeros(len(x), 1).index_fill_(0, args["layout"].audio_pos.to(x.device), 1)
        self._sound = self.forward.rank.cut(sound, 0, self.forward.before).bool()

    def layer(self, index: int, block: Block, args: Args) -> Args:
        out, network, forward = block(args), self.network, self.forward
        if index not in network.injection_layers:
            return out
        if index == 0:
            whole = network.init_stream(self._embedded, self.values["latent"], args["layout"], args["t_emb"])
            self.stream, self._embedded = forward.rank.cut(whole, 0, forward.before), None
        given = [args[name] for name in ("t_emb", "mod_segments", "rope_freqs", "transformer_options")]
        stream, hint = network.step(network.injection_layers.index(index), self.stream, *given)
        self.stream = stream if index < network.injection_layers[-1] else None
        return {"img": out["img"].add_(hint.masked_fill_(self._sound, 0), alpha=self.values["strength"])}


class MiniMaxControl(ControlNetAdapter):
    name, title, node = "control", "the Fun ControlNet", "MiniMaxH3FunControlNetApply"
    adapter = MiniMax
    forward = ControlForward

    def take(self, options: Mapping[str, Any]) -> tuple[Args, list[Any]]:
        """Takes out the Fun ControlNet's patches, unless one of them is nested inside another node's."""
        replaced = options.get("patches_replace", {})
        layers, found = dict(replaced.get("dit", {})), dict[Any, set[int]]()
        for hook in sorted(layers):
            nested = []
            while is_a(layers[hook], "MiniMaxH3FunControlBlockPatch"):
                nested.append(layers[hook].control_patch)
                layers[hook] = layers[hook].previous
            for patch in reversed(nested):
                found.setdefault(patch, set()).add(hook[1])
        if not found or any(at != set(patch.model_patch.model.injection_layers) for patch, at in found.items()):
            return dict(options), []
        rest = {hook: patch for hook, patch in layers.items() if patch is not None}
        return {**options, "patches_replace": {**replaced, "dit": rest}}, list(found)

    def shape(self, network: Any) -> Args:
        first = network.control_blocks[0]
        return {
            "control_in_dim": network.control_in_dim,
            "injection_layers": network.injection_layers,
            "hidden_size": first.after_proj.out_features,
            "num_attention_heads": first.attn.heads,
            "attention_head_dim": first.attn.head_dim,
            "ffn_hidden_size": first.mlp.fc2.in_features,
            "time_embed_dim": first.adaln_proj.linear.in_features,
            "patch_size": network.patch_size,
            "norm_eps": first.norm1.eps,
            "qk_norm_eps": first.attn.q_norm.eps,
            "use_adaln_curves": not first.adaln_proj.apply_silu,
        }

    def build(self, shape: Args, **common: Any) -> Any:
        return importlib.import_module("comfy.ldm.minimax.controlnet").MiniMaxH3FunControl(**shape, **common)

    def modules(self, network: Any, layer: int) -> tuple[list[str], list[str]]:
        names = [f"control_blocks.{n}" for n, at in enumerate(network.injection_layers) if at == layer]
        return names, [f"{name}.attn" for name in names]

    def decisive(self, patch: Any) -> Any:
        given = ("control_video", "mask", "source_video", "strength", "sigma_start", "sigma_end")
        return [getattr(patch, name, None) for name in given]

    def values(self, patch: Any, inputs: Args) -> Args | None:
        return {"latent": patch.control_latent, "strength": patch.strength} if patch.active else None
