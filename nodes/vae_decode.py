from typing import Any

import torch
from comfy_api.latest import io

from sparsp_core import comfy_compat

from .sockets import CATEGORY, Pool


class SparSPVAEDecode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPVAEDecode",
            display_name="SparSP VAE Decode",
            category=CATEGORY,
            description="VAE Decode on all your GPUs, with the same frames.",
            inputs=[
                io.Latent.Input("samples", tooltip="The latents to decode."),
                io.Vae.Input("vae", tooltip="From a stock loader. One that cannot be divided runs as in VAE Decode."),
                Pool.Input(
                    "pool",
                    optional=True,
                    tooltip="Which devices to use. Unconnected: the workers that are running, or else every GPU.",
                ),
            ],
            outputs=[io.Image.Output(tooltip="The frames.")],
        )

    @classmethod
    def execute(cls, samples: Any, vae: Any, pool: Any = None) -> io.NodeOutput:
        comfy_compat.require()
        from sparsp_core.engine.decoding.whole import decode
        from sparsp_core.sampling.edit_list import EditList, shots_in

        if shots_in(samples) == 1:
            return io.NodeOutput(decode(vae, samples["samples"], pool))
        edit = EditList(samples)
        scenes = [decode(vae, own, pool).unflatten(0, (len(own), -1)) for own, *_ in edit.split(edit.streams)]
        return io.NodeOutput(torch.cat(scenes, 1).flatten(0, 1))
