"""Changes that a later ComfyUI has made, or might make, applied to the installed one.

Workers import this file by its own name, since ComfyUI has a `tests` package too.
"""

import importlib
import itertools
import os
import types

import pytest
import torch

CHANGES = "SPARSP_TEST_CHANGES"


def service(link, usual, **setup):
    """The service that the worker would have had, with the changes that its environment names."""
    module, name = usual.split(":")
    made = getattr(importlib.import_module(module), name)(link, **setup)
    for change in os.environ[CHANGES].split():
        globals()[change](pytest.MonkeyPatch(), link.mesh.me)
    return made


def _respell(patch, function, old, new):
    """In a function's attribute names and string constants."""

    def respelled(value):
        if isinstance(value, tuple):
            return tuple(map(respelled, value))
        if isinstance(value, type(function.__code__)):
            return value.replace(co_names=respelled(value.co_names), co_consts=respelled(value.co_consts))
        return new if isinstance(value, str) and value == old else value

    assert respelled(function.__code__) != function.__code__
    patch.setattr(function, "__code__", respelled(function.__code__))


def _rename(patch, kind, old, new):
    """An attribute, in all of a class's methods."""
    for method in vars(kind).values():
        if old in getattr(getattr(method, "__code__", None), "co_names", ()):
            _respell(patch, method, old, new)


def set_resizes(patch, _):
    import comfy.lora

    calculate = comfy.lora.calculate_weight

    def resizing(patches, weight, *args, **kwargs):
        for each in patches:
            if isinstance(each[1], tuple) and isinstance(each[1][0], str) and each[1][0] == "set":
                weight = weight.new_empty(each[1][1][0].shape)
            weight = calculate([each], weight, *args, **kwargs)
        return weight

    patch.setattr(comfy.lora, "calculate_weight", resizing)


def h3_blocks(patch, _):
    from comfy.ldm.minimax.vae import ViT3DDecoder

    _rename(patch, ViT3DDecoder, "transformer_blocks", "blocks")


def h3_still(patch, _):
    """A single latent is decoded as a chunk of copies, of which a slice of frames is asked for."""
    from comfy.ldm.minimax.vae import MiniMaxH3VideoVAE as Vae

    chunk, decode = Vae._adaptive_decode, Vae.decode

    def with_stills(self, z, output_buffer=None):
        if z.shape[2] > 1:
            return decode(self, z, output_buffer)
        still = self._finalize_pixels(self._adaptive_decode(z.expand(-1, -1, 5, -1, -1), slice(3, 4)))
        return still if output_buffer is None else output_buffer.copy_(still)

    patch.setattr(Vae, "_adaptive_decode", lambda self, z, frames=slice(None): chunk(self, z)[:, :, frames])
    patch.setattr(Vae, "decode", with_stills)


def h3_batches(patch, worker):
    """Each process decodes another number of tiles at once, as if it had another amount of free memory."""
    from comfy.ldm.minimax.vae import MiniMaxH3VideoVAE as Vae

    tiled, size = Vae.tiled_decode, {0: 3, 1: 2}.get(worker, 1)

    def in_batches(self, z):
        spans = [zip(*self.split_tiles(16 * cells)[:2], strict=True) for cells in z.shape[3:]]
        corners = itertools.product(*([slice(at // 16, (at + n) // 16) for at, n in each] for each in spans))
        tiles = torch.cat([z[..., rows, columns] for rows, columns in corners])
        decoded = (tile for batch in tiles.split(size) for tile in Vae._decode_pixels(self, batch).split(1))
        with pytest.MonkeyPatch.context() as inner:
            inner.setitem(vars(self), "_decode_pixels", lambda _: next(decoded))
            return tiled(self, z)

    patch.setattr(Vae, "tiled_decode", in_batches)


def fused_upsampling(patch, _):
    """A kernel that takes a zero-padded convolution's weights, for pictures larger than the trial's."""
    from comfy.ldm.wan.vae2_2 import Resample

    def forward(self, x):
        if len(self) != 2 or getattr(self[1], "padding_mode", "") != "zeros" or x.shape[-1] % 3:
            return sequential(self, x)
        return torch.nn.functional.conv2d(self[0](x), self[1].weight, self[1].bias, self[1].stride, self[1].padding)

    def fusing(self, *args, **kwargs):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(torch.nn.Sequential, "forward", forward)
            return resample(self, *args, **kwargs)

    sequential, resample = torch.nn.Sequential.forward, Resample.forward
    patch.setattr(Resample, "forward", fusing)


def wan_layers(patch, _):
    from comfy.ldm.wan.model import WanModel

    _rename(patch, WanModel, "blocks", "layers")


def wan_hook(patch, _):
    """A layer's hook is given its positions under another key."""
    from comfy.ldm.wan.model import WanModel

    _respell(patch, WanModel.forward_orig, "pe", "positions")


def wan_prompt(patch, _):
    """The model class has the network embed the prompt once, ahead of the forward."""
    import comfy.model_base

    def extra_conds(self, _stock=comfy.model_base.WAN21.extra_conds, **given):
        embedded = self.diffusion_model.embed(given["cross_attn"].to(given["device"])).cpu()
        return _stock(self, **given | {"cross_attn": given["cross_attn"] * embedded.std()})

    inside = types.FunctionType(extra_conds.__code__, vars(comfy.model_base), argdefs=extra_conds.__defaults__)
    patch.setattr(comfy.model_base.WAN21, "extra_conds", inside)
    patch.setattr("comfy.ldm.wan.model.WanModel.embed", lambda self, x: self.text_embedding(x), raising=False)


def uni3c_constructor(patch, _):
    from comfy.ldm.wan.uni3c import WanUni3CControlnet

    patch.setattr(WanUni3CControlnet, "__init__", lambda self, config: None)


def wan_vae_late(patch, worker):
    """On a worker, the decoder's cache takes another form after more latents than a trial has."""
    from comfy.ldm.wan.vae import Decoder3d

    forward = Decoder3d.forward

    def counting(self, x, *args, **kwargs):
        self.latents = getattr(self, "latents", 0) + x.shape[2]
        return self.new_cache if self.latents > 4 else forward(self, x, *args, **kwargs)

    if worker is not None:
        patch.setattr(Decoder3d, "forward", counting)


def h3_takes_an_attention(patch, _):
    """A layer's patch may hand it a function to use in its attention module's place."""
    from comfy.ldm.minimax.model import Attention, MiniMaxH3Model

    attend, forward = Attention.forward, MiniMaxH3Model._forward

    def passing_it_on(replace):
        def hook(args, extra):
            def block(args):
                options = args["transformer_options"] | {"attention": args.get("attention")}
                return extra["original_block"](args | {"transformer_options": options})

            return replace(args, {"original_block": block})

        return hook

    def with_hooks(self, x, timestep, context, transformer_options, **kwargs):
        hooks = transformer_options.get("patches_replace", {}).get("dit", {})
        replaced = {"patches_replace": {"dit": {key: passing_it_on(each) for key, each in hooks.items()}}}
        return forward(self, x, timestep, context, transformer_options | replaced, **kwargs)

    def given_or_own(self, x, rope_freqs=None, transformer_options=None):
        if given := transformer_options.get("attention"):
            return given(x, rope_freqs=rope_freqs, transformer_options=transformer_options)
        return attend(self, x, rope_freqs, transformer_options)

    patch.setattr(MiniMaxH3Model, "_forward", with_hooks)
    patch.setattr(Attention, "forward", given_or_own)
    # A quarter of the values serve as the gate, for which these files have no weights.
    patch.setattr(Attention, "to_gate_compress", lambda self, x: self.qkv_proj(x).chunk(3, 1)[2] / 4, raising=False)
